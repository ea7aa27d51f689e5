"""Work inside an open transaction: relayed calls, tickets and joins (rules 8 and 9)."""

from dataclasses import dataclass
from functools import partial

from coordinator.core.base.effects import Caller, ProtocolViolation, Unfenced
from coordinator.core.base.principals import not_yours
from coordinator.core.base.settings import MAX_CALLS_PER_TRANSACTION
from coordinator.core.participants import methods
from coordinator.core.participants.registry import Attachment
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.outcomes import Outcomes, too_late
from coordinator.core.transactions.replies import tell_aborted
from coordinator.core.transactions.routing import (
    Router,
    home_of,
    on_another_replica,
    processes_of,
    rank_of,
)
from coordinator.core.transactions.standalone import StandaloneCalls
from coordinator.core.transactions.tickets import Tickets
from coordinator.core.transactions.transaction import (
    IN_ONE_ROUND,
    Branch,
    Invocation,
    Phase,
    Transaction,
)
from coordinator.core.transactions.voting import Voting
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1 import participant_pb2 as attach
from txcoord.wire import ids, limits
from txcoord.wire.failures import Failure, Refused, fail, reasons
from txcoord.wire.partitions import covers


@dataclass
class Relay(TransactionPart):
    outcomes: Outcomes
    router: Router
    voting: Voting
    standalone: StandaloneCalls

    def on_call(self, caller: Caller, request: wire.CallRequest) -> None:
        if not (transaction_id := request.transaction_id):
            self.standalone.on_call(caller, request)
            return
        transaction = self.transactions.open.get(transaction_id)
        if transaction is None:
            self.outcomes.answer(caller, transaction_id)
            return
        try:
            limits.check_size(request.ByteSize(), "The request")
            methods.check_arguments(request.arguments_json)
            if request.call_id:
                self._note_call_id(transaction, request.call_id)
            participant = self.participants.known(request.participant)
        except Refused as refusal:
            tell_aborted(self.effects, caller, self.outcomes.doom(transaction, refusal.failure))
            return
        invocation = Invocation(participant, caller)
        self._route(caller, transaction, next(self.router.numbers), invocation, request)

    def _note_call_id(self, transaction: Transaction, call_id: str) -> None:
        limits.check_name(call_id, "call id")
        seen = transaction.call_ids = transaction.call_ids or set()
        if call_id in seen:
            raise Refused(reasons.REASON_ORPHAN_CALL, f'Call "{call_id}" arrived twice.')
        seen.add(call_id)
        self._count(transaction, len(call_id))

    def _route(
        self,
        caller: Caller,
        transaction: Transaction,
        number: int,
        invocation: Invocation,
        request: wire.CallRequest,
    ) -> None:
        participant, name = invocation.participant, request.method
        transaction.invocations.pop(number, None)
        branch = transaction.branches.get(participant.name)
        try:
            if branch is None:
                near = processes_of(transaction) if len(participant.attachments) > 1 else ()
                attachment = participant.pick([name], near, True)
            else:
                attachment = branch.attachment
                methods.check_not_outdated(attachment, name)
            if attachment is not None:
                method = methods.find_method(attachment, name)
                if method.option == attach.TRANSACTION_OPTION_NOT_ALLOWED:
                    raise methods.not_allowed(attachment, method)
                if method.option not in methods.JOINING:
                    self._leave(caller, transaction, request)
                    return
            self._check_active(transaction)
            transaction.check_may_reach(participant.name)
            context = transaction.context
            if request.HasField("options"):
                context = methods.narrow(context, request.options.context)
                methods.check_context(context)
            if attachment is None or (method.external and not invocation.is_logged):
                if absent := None if attachment else participant:
                    self.participants.check_room(absent)
                self._count(transaction, request.ByteSize())
                again = partial(self._route, caller, transaction, number, invocation, request)
                self.router.hold(invocation, absent, transaction.id, context, again)
            else:
                rank = rank_of(transaction, self.transactions.open)
                self._add_call(transaction, attachment)
                invocation.attachment = attachment
                invoke = self.router.send(attachment, context, transaction)
                invoke.number, invoke.rank = number, rank
                call = invoke.calls.add()
                call.method, call.arguments_json = name, request.arguments_json
        except Refused as refusal:
            tell_aborted(self.effects, caller, self.outcomes.doom(transaction, refusal.failure))
            return
        transaction.invocations[number] = invocation
        self.transactions.may_wait(transaction)

    def _leave(self, caller: Caller, transaction: Transaction, request: wire.CallRequest) -> None:
        """Runs a CREATE or SUPPRESS method, whose failure is not the caller's transaction's."""
        if request.join_only:
            failure = fail(reasons.REASON_DOES_NOT_JOIN, "It does not join.")
            self.effects.fail(caller, failure, Unfenced.NOT_DONE)
            return
        alone = wire.CallRequest()
        alone.CopyFrom(request)
        alone.transaction_id = ""
        alone.options.context.parent_id = transaction.id
        try:
            self.standalone.on_call(caller, alone)
        except Refused as refusal:
            self.effects.fail(caller, refusal.failure, Unfenced.NOT_DONE)

    def _check_active(self, transaction: Transaction) -> None:
        if transaction.phase is Phase.ACTIVE:
            return
        if transaction.phase in IN_ONE_ROUND:
            self.transactions.give_up_one_round(transaction)
        raise Refused(
            reasons.REASON_ORPHAN_CALL, "Work arrived when the transaction was not open to it."
        )

    def _count(self, transaction: Transaction, size_bytes: int) -> None:
        transaction.call_count += 1
        if transaction.call_count > MAX_CALLS_PER_TRANSACTION:
            raise limits.invalid(f"Over the limit of {MAX_CALLS_PER_TRANSACTION:,} calls.")
        if size_bytes:
            self.transactions.check_bytes(size_bytes, transaction.size_bytes)
            self.transactions.hold(transaction, size_bytes)

    def _add_call(self, transaction: Transaction, attachment: Attachment) -> None:
        self._count(transaction, 0)
        participant = attachment.participant
        branch = transaction.branches.get(participant.name)
        if branch is None:
            self.participants.check_room(participant)
            branch = transaction.branches[participant.name] = Branch(attachment)
            participant.load += 1
        elif branch.attachment is not attachment:
            raise on_another_replica(participant.name)
        branch.calls += 1

    def on_result(self, attachment: Attachment, result: attach.Result) -> None:
        if not (transaction_id := result.transaction_id):
            self.standalone.on_result(attachment, result)
            return
        transaction = self.transactions.open.get(transaction_id)
        if transaction is None:
            return
        invocation = transaction.invocations.get(number := result.number)
        branch = transaction.branches.get(name := attachment.participant.name)
        if branch is not None and branch.attachment is attachment and result.HasField("failure"):
            self.transactions.abort(transaction, methods.reported(result.failure, name))
        elif invocation is None or branch is None or invocation.attachment is not attachment:
            raise ProtocolViolation(f"A result that nobody asked for, in {transaction.id}.")
        elif invocation.caller is not None:
            try:
                reply = methods.call_reply(invocation.caller, result)
                self.effects.reply(invocation.caller, reply, Unfenced.PROVISIONAL)
            except Refused as refusal:
                self.transactions.abort(transaction, refusal.failure)
            del transaction.invocations[number]
        elif self.voting.collect(transaction, branch.slots, result.results_json):
            del transaction.invocations[number]
            if transaction.one_shot and transaction.one_shot.unsent:
                transaction.one_shot.unsent.pop()()
            if all(i.caller is not None for i in transaction.invocations.values()):
                self.voting.prepare(transaction)
            else:
                self.transactions.may_wait(transaction)

    def on_issue_ticket(self, caller: Caller, request: wire.IssueTicketRequest) -> None:
        transaction = self.transactions.open.get(request.transaction_id)
        if transaction is None:
            self.outcomes.answer(caller, request.transaction_id)
            return
        ticket = request.ticket or ids.new_ticket(self.random)
        tickets = transaction.tickets = transaction.tickets or Tickets()
        try:
            if not ids.is_ticket(ticket) or ticket in tickets:
                raise limits.invalid("A ticket is 32 lower-case hex digits, never used before.")
            methods.check_context(request.context)
            self._check_active(transaction)
            self._count(transaction, 256)
        except Refused as refusal:
            tell_aborted(self.effects, caller, self.outcomes.doom(transaction, refusal.failure))
            return
        tickets.issue(ticket, methods.narrow(transaction.context, request.context), caller.who)
        reply = wire.Reply(number=caller.number)
        reply.issue_ticket.header = ids.format_header(transaction.id, ticket)
        self.effects.reply(caller, reply, Unfenced.PROVISIONAL)

    def on_join(self, attachment: Attachment, join: attach.Join) -> None:
        name, joined = attachment.participant.name, attach.Joined(number=join.number)
        transaction = self.transactions.open.get(join.transaction_id)
        if transaction is None or (join.ticket and join.ticket not in (transaction.tickets or ())):
            # A forged ticket must not disturb the transaction that it names.
            joined.failure.CopyFrom(self._unknown_ticket(name, join.transaction_id, transaction))
        elif not join.ticket and not _takes_part(name, transaction):
            # Knowing an id is no invitation.
            joined.failure.CopyFrom(not_yours(transaction.id).failure)
        else:
            try:
                self._grant(transaction, attachment, join, joined)
            except Refused as refusal:
                joined.failure.CopyFrom(self.outcomes.doom(transaction, refusal.failure))
        self.effects.send(attachment.peer, attach.ToParticipant(joined=joined))

    def _grant(
        self,
        transaction: Transaction,
        attachment: Attachment,
        join: attach.Join,
        joined: attach.Joined,
    ) -> None:
        joined.turn, context = transaction.turn, transaction.context
        joined.rank = rank_of(transaction, self.transactions.open)
        transaction.check_may_reach(attachment.participant.name)
        if join.ticket and (tickets := transaction.tickets):
            if join.kind and home_of(transaction, attachment, join.kind) is not attachment:
                tickets.check(join.ticket, attachment.participant.name)
                self._check_active(transaction)
                left_s = transaction.deadline_s - self.clock.now_s
                joined.relay_within_ms = max(1, round(left_s * 1000))
                return
            context = tickets.use(join.ticket, attachment.participant.name)
        self._check_active(transaction)
        self._add_call(transaction, attachment)
        if context:
            joined.context.CopyFrom(context)

    def _unknown_ticket(
        self, name: str, transaction_id: str, transaction: Transaction | None
    ) -> Failure:
        if transaction is not None or (
            ids.is_transaction_id(transaction_id) and self.history.may_start(transaction_id)
        ):
            return fail(reasons.REASON_UNKNOWN_TICKET, "Nobody issued this txcoord-context header.")
        return self.history.abort_as_told_to(name, transaction_id) or too_late(transaction_id)


def _takes_part(name: str, transaction: Transaction) -> bool:
    identity = transaction.identity
    return not identity or name in transaction.branches or covers(identity, name)
