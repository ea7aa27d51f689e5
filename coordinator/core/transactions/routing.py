"""The way of every call to its participant, whether it is one-shot, relayed or standalone.

A call is *parked* while its participant is away, and one to an external method waits until it is
logged. After either wait its sender routes it again, since anything may have changed meanwhile.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from coordinator.core.base.part import Part
from coordinator.core.participants.methods import awaited_by
from coordinator.core.participants.registry import Attachment, ParticipantRecord, in_processes
from coordinator.core.transactions.external_effects import ExternalEffects
from coordinator.core.transactions.transaction import OneShot, Routed, Transaction
from txcoord.v1.coordinator_pb2 import CallContext
from txcoord.v1.participant_pb2 import Invoke, ToParticipant
from txcoord.wire import limits
from txcoord.wire.failures import Refused


@dataclass
class Router(Part):
    external_effects: ExternalEffects
    # For invocations. Each is used once in an epoch.
    numbers: "count[int]" = field(default_factory=lambda: count(1))

    def hold(
        self,
        call: Routed,
        absent: ParticipantRecord | None,
        transaction_id: str,
        context: CallContext | None,
        again: Callable[[], None],
    ) -> None:
        """Parks the call on the absent participant. With none, logs it as external instead.

        `transaction_id` is of the transaction that it runs in or is made from. Raises Refused.
        """
        resume = partial(_resume, call, again)
        if absent is None:
            self.external_effects.log(transaction_id, context, isinstance(call, OneShot))
            self.effects.after_write(resume)
        else:
            absent.parked[call] = resume
        call.parked_on, call.is_logged = absent, absent is None

    def send(
        self, attachment: Attachment, context: CallContext | None, transaction: Transaction | None
    ) -> Invoke:
        """Returns the queued message, for the sender to add its calls to."""
        message = ToParticipant()
        invoke = message.invoke
        if transaction is not None:
            invoke.transaction_id, invoke.turn = transaction.id, transaction.turn
        if context is not None:
            invoke.context.CopyFrom(context)
        self.effects.send(attachment.peer, message)
        return invoke


def rank_of(transaction: Transaction, undecided: Mapping[str, Transaction]) -> int:
    """How much it holds already. Participants serve such work before new work (rule 27)."""
    rank, context = len(transaction.branches), transaction.context
    if context is not None and (parent_id := awaited_by(context)):
        # Above its parent's, or parents could take every place that it may have.
        parent = undecided.get(parent_id)
        rank += max(1, len(parent.branches) + bool(awaited_by(parent.context))) if parent else 1
    return rank


def processes_of(transaction: Transaction) -> list[str]:
    """Where its next branch had best be. Code there may use any participant of its own process."""
    branches = transaction.branches.values()
    return [*(branch.attachment.hello.process_id for branch in branches), transaction.process_id]


def home_of(transaction: Transaction, asker: Attachment, kind: str) -> Attachment:
    """The replica that should serve a request of this kind, which has reached `asker`."""
    if branch := transaction.branches.get(asker.participant.name):
        return branch.attachment if kind in branch.attachment.kinds else asker
    able = [a for a in asker.participant.attachments if kind in a.kinds]
    beside = in_processes(able, processes_of(transaction))
    return asker if asker in beside or not beside else beside[0]


def on_another_replica(name: str) -> Refused:
    return limits.invalid(
        f'The transaction already has a branch on another replica of "{name}", '
        "and this work cannot be relayed there. Give every replica the same middleware or "
        "interceptor, or call through the coordinator."
    )


def _resume(call: Routed, again: Callable[[], None]) -> None:
    call.parked_on = None
    if not call.is_cancelled:
        again()
