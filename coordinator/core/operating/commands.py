"""Every request of an operator's comes in here, and passes the fence before it is looked at."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from coordinator.core.access.audit import UNKNOWN_ACTOR, Actor
from coordinator.core.access.keyring import Token
from coordinator.core.base.effects import BrokenInvariant, Done
from coordinator.core.base.principals import ANONYMOUS, Principal, Role, denied
from coordinator.core.operating.explaining import explain
from coordinator.core.operating.listing import list_transactions
from coordinator.core.operating.operator import Operator
from coordinator.core.operating.reconciling import Reconciling
from coordinator.core.operating.search import Search
from coordinator.core.operating.status import status
from coordinator.core.parts import Parts
from txcoord.v1 import access_pb2, monitor_pb2, saga_pb2
from txcoord.v1 import operator_pb2 as wire
from txcoord.wire.failures import Refused


class Command(NamedTuple):
    # One of the wire's requests, a `Token` to add, or `GetOverview`.
    request: object
    who: Principal = ANONYMOUS
    actor: Actor = UNKNOWN_ACTOR


class GetOverview(NamedTuple):
    rows: int


class Overview(NamedTuple):
    """The same for every viewer, so it holds only what a monitor may see."""

    status: monitor_pb2.GetStatusResponse
    participants: wire.ListParticipantsResponse
    participant_count: int
    listing: monitor_pb2.ListTransactionsResponse
    sagas: list[saga_pb2.Saga]


class Commands:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._searches: set[Search] = set()
        self.operator = operator = Operator(parts.transactions, parts)
        self._actions: dict[type, Callable[[Any, Done, Actor], None]] = {
            wire.AcceptParticipantRequest: operator.accept,
            wire.RetireParticipantRequest: operator.retire,
            wire.AbortTransactionRequest: operator.abort,
            wire.ResolveRequest: operator.resolve,
            wire.ClearHeuristicRequest: operator.clear_heuristic,
            saga_pb2.RetrySagaRequest: parts.sagas.operator.retry,
            saga_pb2.ResumeSagasRequest: parts.sagas.operator.resume,
            saga_pb2.CancelSagaRequest: parts.sagas.operator.cancel,
            saga_pb2.MarkStepDoneRequest: parts.sagas.operator.mark_done,
            saga_pb2.DiscardCallRequest: parts.sagas.operator.discard,
        }

    def on_command(self, number: int, command: Command) -> None:
        def done(answer: object) -> None:
            self._parts.effects.out.answers[number] = answer

        def run() -> None:
            try:
                self._run(command, done)
            except Refused as refusal:
                done(refusal.failure)

        self._parts.effects.after_fence(run)

    def _run(self, command: Command, done: Done) -> None:
        parts, operator, sagas = self._parts, self.operator, self._parts.sagas
        request, who, actor = command
        match request:
            case _ if action := self._actions.get(type(request)):
                action(request, done, actor)
            case monitor_pb2.GetStatusRequest():
                done(status(parts))
            case monitor_pb2.ListTransactionsRequest():
                done(list_transactions(parts, request))
            case monitor_pb2.GetTransactionRequest():
                explain(parts, request, who, done)
            case monitor_pb2.SearchRequest():
                Search(parts, request, who, done, self._searches).begin()
            case GetOverview(rows):
                listing = list_transactions(parts, monitor_pb2.ListTransactionsRequest(limit=rows))
                count, brief = len(parts.participants.records), sagas.reports.in_brief(rows)
                done(Overview(status(parts), operator.list_participants(), count, listing, brief))
            case wire.ListParticipantsRequest():
                done(operator.list_participants(request.after_name, request.with_methods))
            case wire.ReconcileRequest():
                Reconciling(parts.transactions, parts, request, done, actor).begin()
            case wire.BackupRequest():
                if who.role is Role.ANONYMOUS and parts.keyring.tokens:
                    raise denied(
                        "The log holds every identity's results, so give a backup or admin token."
                    )
                parts.audit.record(actor, "backup", parts.history.log_id)
                parts.effects.after_write(partial(done, None))
            case saga_pb2.ListSagasRequest():
                sagas.reports.on_list(request, done, who)
            case Token():
                parts.keyring.add(request, actor)
                parts.effects.after_write(partial(done, request))
            case access_pb2.RevokeTokenRequest():
                parts.effects.after_write(partial(done, parts.keyring.revoke(request.id, actor)))
            case access_pb2.ListTokensRequest():
                done(parts.keyring.copy())
            case access_pb2.ListAuditRecordsRequest():
                done(parts.audit.newest(request.limit, request.before))
            case _:
                raise BrokenInvariant(f"{type(request).__name__} is no command.")
