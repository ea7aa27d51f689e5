"""Begin, Transact, Commit and Abort: the requests that start and end transactions."""

from dataclasses import dataclass

from coordinator.core.base.effects import Caller, Unfenced
from coordinator.core.participants import methods
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.external_effects import ExternalEffects
from coordinator.core.transactions.local_branches import LocalBranches
from coordinator.core.transactions.one_shots import OneShots
from coordinator.core.transactions.operations import (
    Operations,
    begin_fingerprint,
    transact_fingerprint,
)
from coordinator.core.transactions.outcomes import Outcomes, in_use
from coordinator.core.transactions.replies import tell_aborted
from coordinator.core.transactions.transaction import OneShot, Phase, Transaction
from coordinator.core.transactions.voting import Voting
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1.participant_pb2 import Method
from txcoord.wire import limits
from txcoord.wire.failures import Refused, fail, is_not_undone, reasons


@dataclass
class Lifecycle(TransactionPart):
    operations: Operations
    outcomes: Outcomes
    one_shots: OneShots
    voting: Voting
    local_branches: LocalBranches
    external_effects: ExternalEffects

    def on_begin(self, caller: Caller, request: wire.BeginRequest) -> None:
        digest = None
        if operation_id := request.operation_id:
            limits.check_name(operation_id, "operation id")
            limits.check_size(len(request.request_json.encode()), "The request")
            limits.check_json(request.request_json or "null", "The request")
            digest = begin_fingerprint(request)
        if transaction := self.open_block(caller, request.transaction_id, request):
            self.operations.claim(transaction, operation_id, digest, self._begin)

    def open_block(
        self, caller: Caller, transaction_id: str, request: wire.BeginRequest
    ) -> Transaction | None:
        if request.process_id:
            limits.check_name(request.process_id, "process id")
        options = request.options if request.HasField("options") else None
        is_under_way = request.may_have_local and not request.operation_id
        if transaction := self._open(caller, transaction_id, options, 0, None, is_under_way):
            transaction.owner, transaction.process_id = caller.peer, request.process_id
            transaction.may_have_local = request.may_have_local
        return transaction

    def _begin(self, transaction: Transaction) -> None:
        self.transactions.activate(transaction)
        transaction.turn = transaction.age
        caller = transaction.waiters.pop()
        if caller.is_quiet:
            return
        reply = wire.Reply(number=caller.number)
        reply.begin.transaction_id = transaction.id
        self.effects.reply(caller, reply, Unfenced.PROVISIONAL)

    def on_transact(self, caller: Caller, request: wire.TransactRequest) -> None:
        calls, operation_id = list(request.calls), request.operation_id
        transaction = self.transactions.open.get(request.transaction_id)
        options = request.options if request.HasField("options") else None
        try:
            size_bytes = self._check(request, calls)
            # Only an id from the stream's prefix is sure not to come twice.
            repeatable = transaction or (
                request.transaction_id and not self.history.may_start(request.transaction_id)
            )
            digest = transact_fingerprint(request) if operation_id or repeatable else None
        except Refused as refusal:
            self.outcomes.refuse(caller, transaction, refusal)
            return
        one_shot = OneShot(calls, operation_id, digest, can_rerun=not request.transaction_id)
        one_shot.in_order = request.in_order
        if request.HasField("follow_ups"):
            one_shot.follow_ups = (request.follow_ups, caller.who)
        if transaction is None:
            transaction = self._open(caller, request.transaction_id, options, size_bytes, digest)
            if transaction is None:
                return
            one_shot.one_round = not request.separate_prepare
        elif not self._take_over(caller, transaction, options, digest):
            return
        self.one_shots.run(transaction, one_shot, size_bytes)

    def _check(self, request: wire.TransactRequest, calls: list[wire.MethodCall]) -> int:
        if len(calls) > limits.MAX_CALLS or not (calls or request.HasField("follow_ups")):
            raise limits.invalid(f"List from 1 to {limits.MAX_CALLS:,} calls, not {len(calls):,}.")
        size_bytes = request.ByteSize()
        limits.check_size(size_bytes, "The request")
        if request.operation_id:
            limits.check_name(request.operation_id, "operation id")
        if request.transaction_id:
            limits.check_transaction_id(request.transaction_id)
        for call in calls:
            methods.check_arguments(call.arguments_json)
        return size_bytes

    def _take_over(
        self,
        caller: Caller,
        transaction: Transaction,
        options: wire.TransactionOptions | None,
        digest: str | None,
    ) -> bool:
        """Whether `Transact` may use an id that is open. If not, the caller is dealt with."""
        if transaction.one_shot and transaction.one_shot.fingerprint == digest:
            self.outcomes.answer(caller, transaction.id)
            return False
        if (
            transaction.phase is not Phase.ACTIVE
            or transaction.one_shot
            or transaction.call_count
            or transaction.hooks
            or transaction.may_have_local
            or transaction.is_snapshot
        ):
            self.effects.fail(caller, in_use(transaction.id))
            return False
        if options is not None:
            methods.check_context(options.context)
            self.transactions.configure(transaction, options)
        self.transactions.restart(transaction)
        transaction.owner = None
        transaction.waiters.append(caller)
        return True

    def _open(
        self,
        caller: Caller,
        transaction_id: str,
        options: wire.TransactionOptions | None,
        size_bytes: int,
        digest: str | None,
        is_under_way: bool = False,
    ) -> Transaction | None:
        """Admits a transaction. Returns None if its id cannot start; the caller is then told."""
        if transaction_id and not self.outcomes.may_open(caller, transaction_id, digest):
            return None
        # The check would give it an empty context, which every call would then carry.
        if options is not None and options.HasField("context"):
            methods.check_context(options.context)
        self.transactions.check_room(size_bytes, options, is_under_way)
        if self.stats.disk.is_full and not (options and _needs_no_new_room(options.context)):
            self.stats.disk.check_new_work()
        transaction_id = transaction_id or self.history.new_id()
        transaction = self.transactions.add(transaction_id, options, caller.who.identity)
        transaction.waiters.append(caller)
        return transaction

    def run_alone(
        self, caller: Caller, request: wire.CallRequest, call: wire.MethodCall, method: Method
    ) -> None:
        """Gives one call a transaction of its own. Such methods tend to make nested calls."""
        options, size_bytes = request.options, call.ByteSize()
        is_asked = options.context.read_only or method.read_only
        options.context.read_only = is_asked or method.only_reads_alone
        options.context.exclusive |= method.exclusive
        if transaction := self._open(caller, request.new_transaction_id, options, size_bytes, None):
            one_shot = OneShot([call], only_reads_alone=method.only_reads_alone and not is_asked)
            self.one_shots.run(transaction, one_shot, size_bytes)

    def on_commit(self, caller: Caller, request: wire.CommitRequest) -> None:
        transaction = self.transactions.open.get(request.transaction_id)
        if transaction is None and request.HasField("begin"):
            transaction = self._begin_at_commit(caller, request)
        if transaction and transaction.may_name_branches:
            try:
                self.local_branches.take(transaction, caller.who, request)
            except Refused as refusal:
                self.transactions.abort(transaction, refusal.failure)
                tell_aborted(self.effects, caller, refusal.failure)
                return
        if transaction and transaction.phase is Phase.STARTING and not transaction.one_shot:
            message = "Commit was requested before Begin had answered."
            self.transactions.abort(transaction, fail(reasons.REASON_ORPHAN_CALL, message))
        self.outcomes.answer(caller, request.transaction_id)
        if transaction is None or transaction.phase is not Phase.ACTIVE or transaction.one_shot:
            return
        if result_json := request.result_json:
            transaction.results_json = [""]
            if not self.voting.collect(transaction, [0], [result_json]):
                return
        if request.HasField("follow_ups"):
            self.transactions.add_follow_ups(transaction, "", request.follow_ups, caller.who)
        self.voting.prepare(transaction)

    def _begin_at_commit(self, caller: Caller, request: wire.CommitRequest) -> Transaction | None:
        def admit() -> Transaction | None:
            if request.begin.operation_id or not request.begin.may_have_local:
                raise limits.invalid("This transaction needs a Begin of its own.")
            return self.open_block(caller, request.transaction_id, request.begin)

        transaction = self.outcomes.open_at_commit(caller, request.transaction_id, admit)
        if transaction is not None:
            transaction.waiters.clear()
            self.transactions.activate(transaction)
        return transaction

    def on_abort(self, caller: Caller, request: wire.AbortRequest) -> None:
        if transaction := self.transactions.open.get(request.transaction_id):
            if request.HasField("cause"):
                failure = methods.reported(request.cause, "the caller")
                if is_not_undone(failure):
                    # It has overtaken the report of a local branch.
                    self.external_effects.note_effect(transaction.id)
            else:
                failure = fail(reasons.REASON_REQUESTED, "The caller asked to abort.")
            self.transactions.abort(transaction, failure)
        self.outcomes.answer(caller, request.transaction_id)


def _needs_no_new_room(context: wire.CallContext) -> bool:
    """Reading needs no record, and nested work belongs to something that is already admitted."""
    return bool(context.read_only or context.depth or context.parent_id)
