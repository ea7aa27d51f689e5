"""The table of undecided transactions. Every decision is made here (rules 1, 2, 9 and 18)."""

from collections.abc import Callable, Sequence
from functools import partial

from coordinator.core.access import unscoped
from coordinator.core.clock import Clock
from coordinator.core.confirmations import Confirmations
from coordinator.core.effects import Effects, ProtocolViolation
from coordinator.core.following import Following
from coordinator.core.history import History
from coordinator.core.methods import lone_write, narrow
from coordinator.core.records import Decision
from coordinator.core.replies import tell_aborted, tell_committed
from coordinator.core.roster import Attachment, Member
from coordinator.core.settings import MAX_OPEN_BYTES, Settings
from coordinator.core.stats import Stats
from coordinator.core.traces import trace_of
from coordinator.core.transaction import Phase, Transaction
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.coordinator_pb2 import TransactionOptions
from txcoord.wire import limits
from txcoord.wire.failures import Failure, Refused, as_abort, fail, note_external, reasons

# The transaction never ran, so it is no abort in the metrics.
_DUPLICATES = (
    reasons.REASON_ALREADY_COMMITTED,
    reasons.REASON_OPERATION_ID_CONFLICT,
    reasons.REASON_OPERATION_IN_PROGRESS,
)


class Transactions:
    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        effects: Effects,
        stats: Stats,
        history: History,
        confirmations: Confirmations,
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._effects = effects
        self._stats = stats
        self._history = history
        self._confirmations = confirmations
        self.open: dict[str, Transaction] = {}
        self.open_bytes = 0
        self.outside_calls = 0
        self.draining = False
        # Called when a transaction with an operation id leaves the table.
        self.on_release: Callable[[Transaction], None] = lambda _: None
        self.rerun_in_two_rounds: Callable[[Transaction], None] = lambda _: None
        self.following = Following(history, self.open)

    # Starting

    def check_room(self, size_bytes: int, options: TransactionOptions | None) -> None:
        # Nested work belongs to something that is already admitted.
        if self.draining and not (options and (options.context.depth or options.context.parent_id)):
            raise Refused(reasons.REASON_NOT_SERVING, "The coordinator is stopping.")
        limit = self._settings.max_open
        if len(self.open) + len(self._confirmations.pending) + self.outside_calls >= limit:
            raise Refused(
                reasons.REASON_OVERLOADED,
                f"The coordinator is at its limit of {limit:,} open transactions (--max-open).",
            )
        self.check_bytes(size_bytes)

    def check_bytes(self, size_bytes: int) -> None:
        if self.open_bytes + size_bytes > MAX_OPEN_BYTES:
            raise Refused(
                reasons.REASON_OVERLOADED,
                f"Open requests are at the limit of {MAX_OPEN_BYTES >> 20} MiB in all.",
            )

    def timeout_s(self, options: TransactionOptions | None) -> float:
        if options is None or not options.timeout_ms:
            return self._settings.transaction_timeout_s
        return min(options.timeout_ms / 1000, limits.MAX_TIMEOUT_S)

    def add(self, transaction_id: str, options: TransactionOptions | None) -> Transaction:
        now_s = self._clock.now_s
        deadline_s = now_s + self._settings.transaction_timeout_s
        transaction = Transaction(transaction_id, self._clock.next_age(), now_s, deadline_s)
        if options is not None:
            self.configure(transaction, options)
        self.open[transaction_id] = transaction
        self._clock.wake_at(transaction.deadline_s)
        return transaction

    def configure(self, transaction: Transaction, options: TransactionOptions) -> None:
        transaction.age = options.age or transaction.age
        transaction.waits_for_duplicate = not options.no_wait
        if options.timeout_ms:
            transaction.timeout_s = self.timeout_s(options)
            transaction.deadline_s = self._clock.now_s + transaction.timeout_s
            self._clock.wake_at(transaction.deadline_s)
        if options.HasField("context"):
            transaction.context = narrow(transaction.context, options.context)

    def hold(self, transaction: Transaction, size_bytes: int) -> None:
        transaction.size_bytes += size_bytes
        self.open_bytes += size_bytes

    # Voting

    def prepare(self, transaction: Transaction) -> None:
        """Closes the transaction to new work, and asks for votes."""
        if transaction.invocations:
            names = ", ".join(sorted({i.member.name for i in transaction.invocations.values()}))
            return self._orphan(transaction, f"a call to {names} was still running")
        if transaction.tickets and any(c is not None for c in transaction.tickets.values()):
            return self._orphan(
                transaction,
                "a txcoord-context header had reached no participant. If its request was served, "
                "that service lacks the middleware or interceptor, and what it did is not undone",
            )
        self.await_votes(transaction, self._settings.prepare_timeout_s)
        message = wire.ToParticipant(prepare=wire.Prepare(transaction_id=transaction.id))
        for branch in transaction.branches.values():
            self._effects.messages[branch.attachment.peer].append(message)
        if not transaction.branches:
            self._commit(transaction)
        return None

    def _orphan(self, transaction: Transaction, cause: str) -> None:
        message = f"Commit was requested while {cause}."
        self.abort(transaction, fail(reasons.REASON_ORPHAN_CALL, message))

    def await_votes(self, transaction: Transaction, wait_s: float) -> None:
        transaction.enter(Phase.PREPARING)
        transaction.votes_missing = len(transaction.branches)
        transaction.prepare_began_s = self._clock.now_s
        deadline_s = self._clock.now_s + wait_s
        # With one round the calls are still to run, so the transaction timeout may come first.
        if not transaction.one_round or deadline_s < transaction.deadline_s:
            transaction.deadline_s = deadline_s
            transaction.awaits_votes_only = True
            self._clock.wake_at(deadline_s)

    def on_vote(self, attachment: Attachment, vote: wire.Vote) -> None:
        # A late vote needs no answer: every branch is sent the abort.
        transaction = self.open.get(vote.transaction_id)
        if transaction is None or transaction.refusal is not None:
            return
        name, ballot = attachment.member.name, vote.ballot
        branch = transaction.branches.get(name)
        if branch is None or branch.attachment is not attachment or branch.ballot:
            raise ProtocolViolation(f"A second vote, or no branch, in {transaction.id}.")
        if vote.uses or vote.follows:
            self.following.link(transaction, name, vote)
        is_yes = ballot in (wire.BALLOT_PREPARED, wire.BALLOT_READ_ONLY)
        if (
            not is_yes
            and transaction.one_round
            and vote.failure.reason == reasons.REASON_NEEDS_SEPARATE_PREPARE
        ):
            self.rerun_in_two_rounds(transaction)
        elif transaction.lost_leader_id:
            self._cascade(transaction)
        elif not is_yes:
            self._refuse(transaction, reported(vote.failure, name))
        elif transaction.phase is not Phase.PREPARING:
            raise ProtocolViolation(f"A vote that nobody asked for, in {transaction.id}.")
        elif vote.calls != branch.calls:
            message = f'"{name}" voted on {vote.calls} calls, but was sent {branch.calls}.'
            self.abort(transaction, fail(reasons.REASON_ORPHAN_CALL, message))
        elif ballot == wire.BALLOT_PREPARED and (c := transaction.context) and c.read_only:
            message = f'"{name}" wrote in a read-only transaction.'
            self._refuse(transaction, fail(reasons.REASON_READ_ONLY_VIOLATED, message))
        elif not transaction.one_round or self.collect(
            transaction, branch.slots, vote.results_json
        ):
            branch.ballot = ballot
            transaction.votes_missing -= 1
            if not (transaction.votes_missing or transaction.leaders):
                self._commit(transaction)

    def collect(
        self, transaction: Transaction, slots: Sequence[int], results_json: Sequence[str]
    ) -> bool:
        """Files the results of listed calls, or aborts if the reply could not carry them."""
        if len(results_json) != len(slots):
            raise ProtocolViolation(f"The wrong number of results in {transaction.id}.")
        results = transaction.results_json
        try:
            for slot, result in zip(slots, results_json, strict=True):
                limits.check_json(result, "The result")
                results[slot] = result
                self.hold(transaction, len(result))
            limits.check_size(len("".join(results).encode()), "The results")
        except Refused as refusal:
            self._refuse(transaction, refusal.failure)
            return False
        return True

    # Following

    def _refuse(self, transaction: Transaction, failure: Failure) -> None:
        """Aborts for what a branch did. The caller hears of it once the data behind it is real."""
        rests_on_data = not failure.retryable or failure.reason == reasons.REASON_APPLICATION_ERROR
        if not (rests_on_data and transaction.has_followed):
            self.abort(transaction, failure)
            return
        transaction.refusal = failure
        self._undo(transaction, fail(as_abort(failure).reason, "A branch has failed."))
        self.following.stirred.append(transaction)

    def _cascade(self, transaction: Transaction) -> None:
        message = f"It used the writes of {transaction.lost_leader_id}, which then aborted."
        self.abort(transaction, fail(reasons.REASON_CASCADE, message))

    def flush(self) -> None:
        """Moves on the followers of those that were decided."""
        stirred = self.following.stirred
        while stirred:
            follower = stirred.popleft()
            if follower.lost_leader_id:
                self._cascade(follower)
            elif follower.phase is not Phase.PREPARING or follower.leaders:
                continue
            elif follower.refusal is not None:
                self._effects.when_durable(partial(self.abort, follower, follower.refusal))
            elif not follower.votes_missing:
                self._commit(follower)

    # Deciding

    def _commit(self, transaction: Transaction) -> None:
        transaction.voted_s = self._clock.now_s
        self._stats.prepare_s.observe(self._clock.now_s - transaction.prepare_began_s)
        writers = [
            name
            for name, branch in transaction.branches.items()
            if branch.ballot == wire.BALLOT_PREPARED
        ]
        decision = Decision(
            transaction.id,
            writers,
            transaction.results_json,
            transaction.operation_id,
            transaction.fingerprint,
            identity=transaction.identity,
        )
        if not writers and transaction.operation_id is None:
            transaction.enter(Phase.DECIDING)
            if transaction.has_followed:
                self._effects.when_durable(partial(self.announce, decision))
            else:
                # A deposed coordinator may have read from a process that was replaced too.
                self._effects.when_leading(partial(self.announce, decision))
            self.following.on_commit(transaction)
            return
        if transaction.rider is not None:
            try:
                transaction.rider.before_commit(transaction.results_json[0])
            except Refused as refusal:
                self.abort(transaction, refusal.failure)
                return
        if not writers:
            retention_ms = round(self._confirmations.retention_s(decision) * 1000)
            decision.expires_ms = self._clock.elapsed_ms + retention_ms
        transaction.enter(Phase.DECIDING)
        self._effects.write.decisions.append(decision)
        self._effects.write_is_due = True
        if transaction.followers:
            self.following.on_commit(transaction)

    def announce(self, decision: Decision) -> None:
        """Tells callers and branches of a commit that is durable, or that changed nothing."""
        transaction = self.open[decision.transaction_id]
        transaction.enter(Phase.COMMITTED)
        self._stats.committed += 1
        writers: dict[Member, Attachment | None] = {}
        shared = False
        for branch in transaction.branches.values():
            attachment = branch.attachment
            if branch.ballot == wire.BALLOT_PREPARED:
                writers[attachment.member] = attachment
                shared = shared or attachment.hello.shared
            elif attachment.accepted:
                self._confirmations.send_commit(attachment, transaction.id)
        if writers:
            reply = partial(self._tell_committed, transaction) if shared else None
            self._confirmations.add(
                decision, writers, reply, transaction.began_s, transaction.prepare_began_s
            )
        if not shared:
            self._tell_committed(transaction)
        self._remove(transaction, None)

    def _tell_committed(self, transaction: Transaction) -> None:
        self._stats.commit_s.observe(self._clock.now_s - transaction.prepare_began_s)
        for caller in transaction.waiters:
            tell_committed(self._effects, caller, transaction.id, transaction.results_json)

    def abort(self, transaction: Transaction, failure: Failure) -> None:
        """Aborts, unless the commit record is already on its way."""
        if transaction.phase >= Phase.DECIDING:
            return
        transaction.enter(Phase.ABORTED)
        if transaction.write_needs_caller and failure.reason == reasons.REASON_READ_ONLY_VIOLATED:
            failure = lone_write(transaction.listed[0])
        failure.transaction_id = transaction.id
        failure.age = transaction.age
        if transaction.external:
            note_external(failure)
        cause = as_abort(failure)
        if failure.reason not in _DUPLICATES:
            self._stats.aborts[cause.reason] += 1
        # A participant's limit is met only once the transaction is open.
        if failure.reason == reasons.REASON_OVERLOADED:
            self._stats.refusals[failure.reason] += 1
            failure.nested = bool(transaction.branches)
        if transaction.parked_on is not None:
            del transaction.parked_on.parked[transaction]
        callers = []
        for invocation in transaction.invocations.values():
            invocation.member.parked.pop(invocation, None)
            if invocation.caller is not None:
                callers.append(invocation.caller)
        for caller in (*callers, *transaction.waiters):
            told = cause if caller.kind == "commit" else failure
            if failure.reason == reasons.REASON_APPLICATION_ERROR:
                # "Insufficient funds" is as much a reading of the data as a result is.
                self._effects.when_leading(partial(tell_aborted, self._effects, caller, told))
            else:
                tell_aborted(self._effects, caller, told)
        self._undo(transaction, cause)
        self._remove(transaction, cause)

    def _undo(self, transaction: Transaction, cause: Failure) -> None:
        self.following.on_abort(transaction)
        decide = wire.Decide(transaction_ids=[transaction.id], cause=cause)
        for branch in transaction.branches.values():
            if attachment := branch.attachment.member.route(branch.attachment):
                self._effects.messages[attachment.peer].append(wire.ToParticipant(decide=decide))

    def _remove(self, transaction: Transaction, abort: Failure | None) -> None:
        del self.open[transaction.id]
        self.open_bytes -= transaction.size_bytes
        for branch in transaction.branches.values():
            branch.attachment.member.load -= 1
        self._history.remember(transaction.id, abort, transaction.identity)
        if transaction.operation_id is not None:
            self.on_release(transaction)
        if (context := transaction.context) is not None and context.traceparent:
            self._stats.traces.append(trace_of(transaction, abort, self._clock.now_s))

    # What ends transactions from outside

    def abort_branches_on(self, attachment: Attachment) -> None:
        name = attachment.member.name
        message = f'The stream of participant "{name}" ended before the decision.'
        for transaction in list(self.open.values()):
            branch = transaction.branches.get(name)
            if branch is not None and branch.attachment is attachment:
                self.abort(transaction, fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, message))

    def abort_owned_by(self, peer: int) -> None:
        message = "The caller's stream ended before it asked to commit."
        for transaction in list(self.open.values()):
            if transaction.owner == peer and transaction.phase <= Phase.ACTIVE:
                self.abort(transaction, fail(reasons.REASON_INTERRUPTED, message))

    def sweep(self) -> None:
        for transaction in list(self.open.values()):
            if transaction.phase < Phase.DECIDING and self._clock.is_due(transaction.deadline_s):
                self.abort(transaction, self._timeout(transaction))

    def _timeout(self, transaction: Transaction) -> Failure:
        waited = f"{self._clock.now_s - transaction.began_s:.1f} s"
        if transaction.parked_on is not None:
            return fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, transaction.parked_on.absence())
        if transaction.phase is Phase.STARTING and transaction.operation_id is not None:
            return in_progress(transaction.operation_id)
        for invocation in transaction.invocations.values():
            if invocation.attachment is None:
                return fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, invocation.member.absence())
        if transaction.has_followed and (transaction.refusal or not transaction.votes_missing):
            leader = next((leader.id for leader in transaction.leaders or ()), "a leader")
            message = f"After {waited} it still waited for the decision on {leader}."
            if transaction.awaits_votes_only:
                return fail(reasons.REASON_PREPARE_TIMEOUT, message)
            return fail(reasons.REASON_TRANSACTION_TIMEOUT, message)
        if transaction.awaits_votes_only:
            silent = ", ".join(f'"{n}"' for n, b in transaction.branches.items() if not b.ballot)
            return fail(reasons.REASON_PREPARE_TIMEOUT, f"No vote from {silent} after {waited}.")
        return fail(reasons.REASON_TRANSACTION_TIMEOUT, f"Still unfinished after {waited}.")


def in_progress(operation_id: str) -> Failure:
    operation_id = unscoped(operation_id)
    message = f'Another attempt at operation "{operation_id}" may be running. Ask again later.'
    return fail(reasons.REASON_OPERATION_IN_PROGRESS, message)


_REPORTABLE_REFUSALS = (
    reasons.REASON_INVALID_REQUEST,
    reasons.REASON_UNKNOWN_PARTICIPANT,
    reasons.REASON_UNKNOWN_METHOD,
    reasons.REASON_TRANSACTION_REQUIRED,
    reasons.REASON_TRANSACTION_NOT_ALLOWED,
    reasons.REASON_OVERLOADED,
)


def reported(failure: Failure, source: str) -> Failure:
    """A peer's failure, made safe to pass on: bounded, and never a claim about a decision."""
    reason = failure.reason
    if reason == reasons.REASON_NEEDS_SEPARATE_PREPARE or (
        reason >= reasons.REASON_INVALID_REQUEST and reason not in _REPORTABLE_REFUSALS
    ):
        reason = reasons.REASON_APPLICATION_ERROR
    safe = fail(
        reason,
        failure.message or f"No reason was given by {source}.",
        retryable=failure.retryable,
        error_type=failure.error_type,
    )
    safe.declined = failure.declined
    safe.nested = reason == reasons.REASON_OVERLOADED
    return safe
