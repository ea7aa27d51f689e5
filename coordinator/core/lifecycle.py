"""Begin, Transact, Commit and Abort: the requests that start and end transactions."""

from collections.abc import Sequence
from functools import partial
from itertools import count

from coordinator.core import methods
from coordinator.core.access import scoped, unscoped
from coordinator.core.clock import Clock
from coordinator.core.deciding import Transactions, reported
from coordinator.core.effects import Caller, Effects
from coordinator.core.externals import Externals
from coordinator.core.history import History
from coordinator.core.operations import Operations, begin_fingerprint, fingerprint
from coordinator.core.outcomes import Outcomes, in_use
from coordinator.core.roster import Attachment, Member, Roster
from coordinator.core.settings import MAX_WAITERS_PER_TRANSACTION, Settings
from coordinator.core.transaction import Branch, Invocation, Phase, Rider, Transaction
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1.participant_pb2 import Method, ToParticipant
from txcoord.wire import limits
from txcoord.wire.failures import Refused, fail, reasons


class Lifecycle:
    def __init__(
        self,
        settings: Settings,
        effects: Effects,
        history: History,
        roster: Roster,
        transactions: Transactions,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._effects = effects
        self._history = history
        self._roster = roster
        self._transactions = transactions
        self.operations = Operations(effects, transactions, self._start)
        self.outcomes = Outcomes(effects, history, transactions, self.operations)
        self.externals = Externals(
            settings, clock, effects, history, transactions, self.rerun_in_two_rounds
        )
        self.invocation_numbers = count(1)
        transactions.rerun_in_two_rounds = self.rerun_in_two_rounds

    def on_begin(self, caller: Caller, request: wire.BeginRequest) -> None:
        digest = None
        if operation_id := request.operation_id:
            limits.check_name(operation_id, "operation id")
            limits.check_size(len(request.request_json.encode()), "The request")
            limits.check_json(request.request_json or "null", "The request")
            digest = begin_fingerprint(request)
        options = request.options if request.HasField("options") else None
        if transaction := self._open(caller, request.transaction_id, options, 0, None):
            transaction.owner = caller.peer
            transaction.fingerprint = digest
            self._claim(transaction, operation_id)

    def on_transact(self, caller: Caller, request: wire.TransactRequest) -> None:
        calls, operation_id = list(request.calls), request.operation_id
        transaction = self._transactions.open.get(request.transaction_id)
        options = request.options if request.HasField("options") else None
        try:
            size_bytes = self._check(request, calls)
            # Only an id from the stream's prefix is sure not to come twice.
            repeatable = transaction or (
                request.transaction_id and not self._history.may_start(request.transaction_id)
            )
            digest = fingerprint(calls) if operation_id or repeatable else None
        except Refused:
            # A refusal is definite, which it cannot be for an id that may commit.
            if transaction is None or not (transaction.listed or transaction.phase > Phase.ACTIVE):
                raise
            self._effects.fail(caller, in_use(transaction.id))
            return
        if transaction is None:
            transaction = self._open(caller, request.transaction_id, options, size_bytes, digest)
            if transaction is None:
                return
            transaction.one_round = not request.separate_prepare
        elif not self._take_over(caller, transaction, options, digest):
            return
        transaction.fingerprint = digest
        self.run_listed(transaction, calls, size_bytes, operation_id)

    def _check(self, request: wire.TransactRequest, calls: list[wire.MethodCall]) -> int:
        if not 0 < len(calls) <= limits.MAX_CALLS:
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
        if transaction.listed and transaction.fingerprint == digest:
            self._wait(caller, transaction)
            return False
        if (
            transaction.phase is not Phase.ACTIVE
            or transaction.listed
            or transaction.call_count
            or transaction.operation_id is not None
        ):
            self._effects.fail(caller, in_use(transaction.id))
            return False
        if options is not None:
            methods.check_context(options.context)
            self._transactions.configure(transaction, options)
        transaction.enter(Phase.STARTING)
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
    ) -> Transaction | None:
        """Admits a transaction. Returns None if its id cannot start; the caller is then told."""
        if transaction_id:
            limits.check_transaction_id(transaction_id)
            if transaction_id in self._transactions.open:
                self._effects.fail(caller, in_use(transaction_id))
                return None
            if not self._history.may_start(transaction_id):
                self.outcomes.answer_unstartable(caller, transaction_id, digest)
                return None
        if options is not None:
            methods.check_context(options.context)
        self._transactions.check_room(size_bytes, options)
        transaction = self._transactions.add(transaction_id or self._history.new_id(), options)
        transaction.anonymous = not transaction_id
        transaction.identity = caller.who.identity
        transaction.waiters.append(caller)
        return transaction

    def run_alone(
        self,
        caller: Caller,
        transaction_id: str,
        call: wire.MethodCall,
        options: wire.TransactionOptions,
        method: Method,
    ) -> None:
        """Gives one call a transaction of its own. Such methods tend to make nested calls."""
        size_bytes = call.ByteSize()
        is_asked = options.context.read_only or method.read_only
        options.context.read_only = is_asked or method.only_reads_alone
        options.context.exclusive |= method.exclusive
        if transaction := self._open(caller, transaction_id, options, size_bytes, None):
            transaction.write_needs_caller = method.only_reads_alone and not is_asked
            self.run_listed(transaction, [call], size_bytes, "")

    def run_step(
        self,
        caller: Caller,
        rider: Rider,
        call: wire.MethodCall,
        options: wire.TransactionOptions,
        operation_id: str,
        *,
        one_round: bool,
    ) -> None:
        """`Transact` for a saga, whose call is already checked."""
        size_bytes = call.ByteSize() + rider.step.ByteSize()
        self._transactions.check_room(size_bytes, options)
        transaction = self._transactions.add(self._history.new_id(), options)
        transaction.waiters.append(caller)
        transaction.identity = caller.who.identity
        transaction.one_round = one_round
        # No request of a client's has this one, so none can pass for the step.
        transaction.fingerprint = "saga"
        transaction.rider, rider.transaction_id = rider, transaction.id
        self.run_listed(transaction, [call], size_bytes, operation_id)

    def run_listed(
        self,
        transaction: Transaction,
        calls: Sequence[wire.MethodCall],
        size_bytes: int,
        operation_id: str,
    ) -> None:
        transaction.listed = calls
        self._transactions.hold(transaction, size_bytes)
        self._claim(transaction, operation_id)

    def _claim(self, transaction: Transaction, operation_id: str) -> None:
        if operation_id:
            self.operations.claim(transaction, scoped(transaction.identity, operation_id))
        else:
            self._start(transaction)

    def _start(self, transaction: Transaction, is_logged: bool = False) -> None:
        if is_logged and transaction.phase is not Phase.STARTING:
            return
        transaction.parked_on = None
        if transaction.listed:
            try:
                self._dispatch(transaction, is_logged)
            except Refused as refusal:
                self._transactions.abort(transaction, refusal.failure)
            return
        transaction.enter(Phase.ACTIVE)
        transaction.turn = transaction.age
        caller = transaction.waiters.pop()
        reply = wire.Reply(number=caller.number)
        reply.begin.transaction_id = transaction.id
        self._effects.replies[caller.peer].append(reply)

    def _dispatch(self, transaction: Transaction, is_logged: bool) -> None:
        """Sends all listed calls at one instant, so every participant sees the same order."""
        calls = transaction.listed
        slots: dict[Member, list[int]] = {}
        for slot, call in enumerate(calls):
            slots.setdefault(self._roster.known(call.participant), []).append(slot)
        plan: list[tuple[Attachment, list[int]]] = []
        absent, external = None, False
        for member, own in slots.items():
            self._roster.check_room(member)
            if (attachment := member.pick()) is None:
                absent = member
                continue
            plan.append((attachment, own))
            if member.prepare_frees_locks and len(slots) > 1:
                # It must not let go of a lock before the others have taken theirs (rule 23).
                transaction.one_round = False
            for slot in own:
                method = methods.find_method(attachment, calls[slot].method)
                if method.option not in methods.LISTABLE:
                    raise methods.not_allowed(attachment, method)
                external = external or method.external
        if absent is not None:
            transaction.parked_on = absent
            absent.parked[transaction] = partial(self._start, transaction)
            return
        if external and not is_logged:
            # A nested call would end a one-round attempt, and this one cannot be run again.
            transaction.one_round = False
            self.externals.log_listed(transaction, partial(self._start, transaction, True))
            return
        transaction.results_json = [""] * len(calls)
        transaction.turn = self._clock.next_age()
        for attachment, own in plan:
            self._invoke(transaction, attachment, own)
        if transaction.one_round:
            wait_s = max(self._settings.prepare_timeout_s, transaction.timeout_s)
            self._transactions.await_votes(transaction, wait_s)
        else:
            transaction.enter(Phase.ACTIVE)

    def _invoke(self, transaction: Transaction, attachment: Attachment, slots: list[int]) -> None:
        member = attachment.member
        transaction.branches[member.name] = Branch(attachment, len(slots), slots=slots)
        member.load += 1
        message = ToParticipant()
        invoke = message.invoke
        invoke.transaction_id = transaction.id
        invoke.turn = transaction.turn
        for slot in slots:
            invoke.calls.append(transaction.listed[slot])
        if transaction.context is not None:
            invoke.context.CopyFrom(transaction.context)
        if transaction.rider is not None:
            invoke.step.CopyFrom(transaction.rider.step)
        if transaction.one_round:
            invoke.prepare = True
            invoke.may_follow = transaction.may_follow
        else:
            invoke.number = next(self.invocation_numbers)
            transaction.invocations[invoke.number] = Invocation(member, None, attachment)
        self._effects.messages[attachment.peer].append(message)

    def rerun_in_two_rounds(self, transaction: Transaction) -> None:
        """Gives up a one-round attempt in which a method made a nested call."""
        failure = fail(
            reasons.REASON_NEEDS_SEPARATE_PREPARE,
            "A listed method made a nested call, so the votes need a round of their own.",
        )
        if transaction.external or not transaction.anonymous:
            self._transactions.abort(transaction, failure)
            return
        waiters, transaction.waiters = transaction.waiters, []
        self._transactions.abort(transaction, failure)
        options = wire.TransactionOptions(
            timeout_ms=round(transaction.timeout_s * 1000),
            context=transaction.context,
            age=transaction.age,
            no_wait=not transaction.waits_for_duplicate,
        )
        rerun = self._transactions.add(self._history.new_id(), options)
        rerun.waiters, rerun.fingerprint = waiters, transaction.fingerprint
        rerun.identity = transaction.identity
        rerun.began_s, rerun.deadline_s = transaction.began_s, transaction.deadline_s
        operation_id = unscoped(transaction.operation_id or "")
        self.run_listed(rerun, transaction.listed, transaction.size_bytes, operation_id)

    def on_commit(self, caller: Caller, request: wire.CommitRequest) -> None:
        transaction = self._transactions.open.get(request.transaction_id)
        if transaction is None:
            self.outcomes.answer_late(caller, request.transaction_id)
            return
        if transaction.phase is Phase.STARTING and not transaction.listed:
            message = "Commit was requested before Begin had answered."
            self._transactions.abort(transaction, fail(reasons.REASON_ORPHAN_CALL, message))
            self.outcomes.answer_late(caller, transaction.id)
            return
        self._wait(caller, transaction)
        if transaction.phase is not Phase.ACTIVE or transaction.listed:
            return
        if result_json := request.result_json:
            transaction.results_json = [""]
            if not self._transactions.collect(transaction, [0], [result_json]):
                return
        self._transactions.prepare(transaction)

    def on_abort(self, caller: Caller, request: wire.AbortRequest) -> None:
        transaction = self._transactions.open.get(request.transaction_id)
        if transaction is None:
            self.outcomes.answer_late(caller, request.transaction_id)
            return
        if request.HasField("cause"):
            failure = reported(request.cause, "the caller")
        else:
            failure = fail(reasons.REASON_REQUESTED, "The caller asked to abort.")
        self._transactions.abort(transaction, failure)
        if transaction.phase is Phase.ABORTED:
            self.outcomes.answer_late(caller, transaction.id)
        else:
            self._wait(caller, transaction)

    def _wait(self, caller: Caller, transaction: Transaction) -> None:
        if len(transaction.waiters) < MAX_WAITERS_PER_TRANSACTION:
            transaction.waiters.append(caller)
        else:
            self._effects.fail(caller, in_use(transaction.id))
