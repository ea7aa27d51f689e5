"""The undecided transactions. Every change of phase, and so every decision, is made here."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from coordinator.core.base.effects import BrokenInvariant, Caller
from coordinator.core.base.part import Base, Part
from coordinator.core.base.principals import Principal
from coordinator.core.base.records import Decision
from coordinator.core.base.stats import Trace, is_sampled
from coordinator.core.participants.methods import lone_write, narrow
from coordinator.core.participants.registry import Attachment, ParticipantRecord, Participants
from coordinator.core.transactions.confirmations import Confirmations
from coordinator.core.transactions.early_release import EarlyRelease
from coordinator.core.transactions.holds import Holds
from coordinator.core.transactions.replies import tell_aborted, tell_committed
from coordinator.core.transactions.shares import Shares
from coordinator.core.transactions.transaction import OneShot, Phase, Transaction
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.coordinator_pb2 import TransactionOptions
from txcoord.v1.saga_pb2 import FollowUps
from txcoord.wire import limits
from txcoord.wire.failures import (
    Failure,
    Refused,
    as_abort,
    fail,
    note_external,
    reason_name,
    reasons,
)

_NEXT = {
    Phase.STARTING: {Phase.ACTIVE, Phase.ONE_ROUND, Phase.ABORTED},
    # Back to STARTING when `Transact` takes over an id from `Begin`.
    Phase.ACTIVE: {Phase.STARTING, Phase.PREPARING, Phase.ABORTED},
    Phase.ONE_ROUND: {Phase.VOTED, Phase.FAILING, Phase.DECIDING, Phase.ABORTED},
    Phase.PREPARING: {Phase.DECIDING, Phase.ABORTED},
    Phase.VOTED: {Phase.FAILING, Phase.DECIDING, Phase.ABORTED},
    Phase.FAILING: {Phase.ABORTED},
    Phase.DECIDING: {Phase.COMMITTED},
    Phase.COMMITTED: set(),
    Phase.ABORTED: set(),
}
# About what a commit takes in the log, beside its results.
_RECORD_BYTES = 256
_COMMITS_KEPT = 10_000
# The transaction never ran, so it is no abort in the metrics.
_DUPLICATES = (
    reasons.REASON_ALREADY_COMMITTED,
    reasons.REASON_OPERATION_ID_CONFLICT,
    reasons.REASON_OPERATION_IN_PROGRESS,
)


def _enter(transaction: Transaction, phase: Phase) -> None:
    if phase not in _NEXT[transaction.phase]:
        raise BrokenInvariant(f"{transaction.id} cannot go from {transaction.phase!r} to {phase!r}")
    transaction.phase = phase


class Transactions(Part):
    def __init__(
        self, base: Base, participants: Participants, confirmations: Confirmations
    ) -> None:
        super().__init__(base)
        self.participants = participants
        self.confirmations = confirmations
        self.open: dict[str, Transaction] = {}
        self.open_bytes = 0
        self.shares = Shares(self.settings.bytes)
        self._small_bytes = self.settings.bytes.small
        self.standalone_calls = 0
        # Unanimous, and waiting for room in a write of the log. They can still abort.
        self.queued: set[Transaction] = set()
        self.holds = Holds(self.clock)
        # When the latest commits were announced.
        self.commits_s: deque[float] = deque(maxlen=_COMMITS_KEPT)
        self.draining = False
        self.early_release = EarlyRelease(self.history, self.open)
        # Attempts that gave up their one round, each with the callers who go on waiting.
        self.to_rerun: deque[tuple[Transaction, OneShot, list[Caller]]] = deque()
        # Unanimous, with follow-ups that are still to be checked.
        self.to_vet: deque[Transaction] = deque()

    # Starting

    def check_room(
        self, size_bytes: int, options: TransactionOptions | None, is_under_way: bool = False
    ) -> None:
        if self.draining and not is_under_way:
            # Nested work belongs to something that is already admitted.
            is_nested = options and (options.context.depth or options.context.parent_id)
            if not is_nested:
                raise Refused(reasons.REASON_NOT_SERVING, "The coordinator is stopping.")
        limit = self.settings.max_open
        if len(self.open) + len(self.confirmations.pending) + self.standalone_calls >= limit:
            raise Refused(
                reasons.REASON_OVERLOADED,
                f"The coordinator is at its limit of {limit:,} open transactions (--max-open).",
            )
        if size_bytes > self._small_bytes:
            self.check_bytes(size_bytes)

    def check_bytes(self, size_bytes: int, held_bytes: int = 0) -> None:
        """For more bytes of a transaction that may hold some already."""
        limit = self.settings.bytes.open
        if self.open_bytes + size_bytes > limit and held_bytes + size_bytes > self._small_bytes:
            raise Refused(
                reasons.REASON_OVERLOADED,
                f"Open requests and their results are at the limit of {limit >> 20} MiB in all.",
            )

    def may_wait(self, transaction: Transaction) -> bool:
        """Call when it has grown, or waits for others than before. Aborts it if it has no room."""
        if transaction.size_bytes > self._small_bytes:
            try:
                if self.shares.charge(transaction):
                    self.check_bytes(0, transaction.size_bytes)
            except Refused as refusal:
                self.abort(transaction, refusal.failure)
                return False
        return True

    def timeout_s(self, options: TransactionOptions | None) -> float:
        if options is None or not options.timeout_ms:
            return self.settings.transaction_timeout_s
        return min(options.timeout_ms / 1000, limits.MAX_TIMEOUT_S)

    def add(
        self, transaction_id: str, options: TransactionOptions | None, identity: str
    ) -> Transaction:
        now_s = self.clock.now_s
        deadline_s = now_s + self.settings.transaction_timeout_s
        transaction = Transaction(transaction_id, self.clock.next_age(), now_s, deadline_s)
        transaction.identity = identity
        if options is not None:
            self.configure(transaction, options)
        self.open[transaction_id] = transaction
        self.clock.wake_at(transaction.deadline_s)
        return transaction

    def configure(self, transaction: Transaction, options: TransactionOptions) -> None:
        transaction.age = options.age or transaction.age
        transaction.waits_for_duplicate = not options.no_wait
        if options.timeout_ms:
            transaction.timeout_s = self.timeout_s(options)
            transaction.deadline_s = self.clock.now_s + transaction.timeout_s
            self.clock.wake_at(transaction.deadline_s)
        if options.HasField("context"):
            transaction.context = narrow(transaction.context, options.context)

    def hold(self, transaction: Transaction, size_bytes: int) -> None:
        transaction.size_bytes += size_bytes
        self.open_bytes += size_bytes

    def add_follow_ups(
        self, transaction: Transaction, source: str, follow_ups: FollowUps, who: Principal
    ) -> None:
        transaction.follow_ups = (transaction.follow_ups or {}) | {source: (follow_ups, who)}
        self.hold(transaction, follow_ups.ByteSize())

    def activate(self, transaction: Transaction) -> None:
        _enter(transaction, Phase.ACTIVE)

    def restart(self, transaction: Transaction) -> None:
        _enter(transaction, Phase.STARTING)

    # Voting

    def await_votes(self, transaction: Transaction, one_round: bool) -> None:
        _enter(transaction, Phase.ONE_ROUND if one_round else Phase.PREPARING)
        transaction.votes_missing = 0 if transaction.caller_applies else len(transaction.branches)
        transaction.prepare_began_s = self.clock.now_s
        wait_s = max(self.settings.prepare_timeout_s, transaction.timeout_s if one_round else 0)
        deadline_s = self.clock.now_s + wait_s
        # With one round the calls are still to run, so the transaction timeout may come first.
        if not one_round or deadline_s < transaction.deadline_s:
            transaction.deadline_s = deadline_s
            transaction.awaits_votes_only = True
            self.clock.wake_at(deadline_s)
        if not transaction.votes_missing:
            self.on_unanimous(transaction)

    def await_local_votes(self, transaction: Transaction) -> None:
        if not transaction.awaits_votes_only:
            transaction.deadline_s = self.clock.now_s + self.settings.prepare_timeout_s
            transaction.awaits_votes_only = True
            self.clock.wake_at(transaction.deadline_s)

    def give_up_one_round(self, transaction: Transaction) -> None:
        message = "A listed method made a nested call, so the votes need a round of their own."
        self.abort_to_rerun(transaction, fail(reasons.REASON_NEEDS_SEPARATE_PREPARE, message))

    def abort_to_rerun(self, transaction: Transaction, failure: Failure) -> None:
        """Aborts a one-shot's attempt, and queues another in two rounds, if it can."""
        one_shot = transaction.one_shot
        if one_shot and one_shot.can_rerun and not transaction.external:
            self.to_rerun.append((transaction, one_shot, transaction.waiters))
            transaction.waiters = []
            transaction.hooks = tuple(h for h in transaction.hooks if h not in one_shot.hooks)
        self.abort(transaction, failure)

    def on_unanimous(self, transaction: Transaction) -> None:
        if transaction.follow_ups:
            self.to_vet.append(transaction)
        elif lost_id := self.early_release.of(transaction).lost_id:
            # It was lost while the follow-ups were checked, and `recheck` has yet to run.
            self.cascade(transaction, lost_id)
        elif self.early_release.of(transaction).predecessors:
            _enter(transaction, Phase.VOTED)
        else:
            self._commit_in_turn(transaction)

    def on_branch_failed(self, transaction: Transaction, failure: Failure) -> None:
        """Aborts for what a branch did. The caller hears of it once the data behind it is real."""
        if self.early_release.hold_back(transaction, failure):
            _enter(transaction, Phase.FAILING)
            self._undo(transaction, fail(as_abort(failure).reason, "A branch has failed."))
        else:
            self.abort(transaction, failure)

    def cascade(self, transaction: Transaction, lost_id: str) -> None:
        message = f"It used the writes of {lost_id}, which then aborted."
        self.abort(transaction, fail(reasons.REASON_CASCADE, message))

    def recheck(self) -> None:
        """Moves on the dependents of those that were decided."""
        to_recheck = self.early_release.to_recheck
        while to_recheck:
            dependent = to_recheck.popleft()
            links = self.early_release.of(dependent)
            if links.lost_id:
                self.cascade(dependent, links.lost_id)
            elif links.predecessors:
                continue
            elif links.held_failure is not None:
                self.effects.after_write(partial(self.abort, dependent, links.held_failure))
            elif dependent.phase is Phase.VOTED:
                self._commit_in_turn(dependent)

    # Deciding

    def _commit_in_turn(self, transaction: Transaction) -> None:
        if self.effects.has_room_for(transaction.size_bytes):
            self._commit(transaction)
        elif transaction not in self.queued:
            self.queued.add(transaction)
            self.effects.await_room(transaction.size_bytes, partial(self._on_turn, transaction))

    def _on_turn(self, transaction: Transaction) -> None:
        self.queued.discard(transaction)
        if transaction.phase < Phase.FAILING:
            self._commit(transaction)

    def end_hold(self, names: Collection[str], began_s: float) -> None:
        for transaction in self.holds.end(names, began_s):
            if transaction.phase < Phase.FAILING:
                self._commit_in_turn(transaction)

    def _commit(self, transaction: Transaction) -> None:
        writers = [
            name
            for name, branch in transaction.branches.items()
            if branch.ballot == wire.BALLOT_PREPARED
        ]
        if self.holds.names and self.holds.holds_back(transaction, writers):
            return
        transaction.voted_s = self.clock.now_s
        self.stats.prepare_s.observe(self.clock.now_s - transaction.prepare_began_s)
        decision = Decision(
            transaction.id,
            writers,
            transaction.results_json,
            fingerprint=transaction.one_shot.fingerprint if transaction.one_shot else None,
            identity=transaction.identity,
        )
        write_bytes = self.effects.write_bytes + transaction.size_bytes + _RECORD_BYTES
        try:
            if writers or transaction.hooks:
                self.stats.disk.check_write(write_bytes)
            for hook in transaction.hooks:
                hook.check_commit(decision)
        except Refused as refusal:
            self._refuse_commit(transaction, refusal.failure)
            return
        _enter(transaction, Phase.DECIDING)
        announce = partial(self._announce, transaction, decision)
        if writers or transaction.hooks:
            self.effects.write_bytes = write_bytes
            for hook in transaction.hooks:
                hook.on_commit(decision)
            if not writers:
                retention_ms = round(self.confirmations.retention_s(decision) * 1000)
                decision.expires_ms = self.clock.elapsed_ms + retention_ms
            self.effects.write.decisions.append(decision)
            self.effects.after_write(announce)
            self.early_release.on_commit(transaction)
            return
        self.early_release.on_commit(transaction)
        if self.early_release.of(transaction).has_depended:
            self.effects.after_write(announce)
        else:
            # A deposed coordinator may have read from a process that was replaced too.
            self.effects.after_fence(announce)

    def _refuse_commit(self, transaction: Transaction, failure: Failure) -> None:
        if failure.retryable or self.early_release.of(transaction).has_depended:
            self.on_branch_failed(transaction, failure)
        else:
            # It may rest on a saga's state, which is sure only once a write has landed (rule 3).
            self.effects.after_write(partial(self.abort, transaction, failure))

    def _announce(self, transaction: Transaction, decision: Decision) -> None:
        """Tells callers and branches of a commit that is durable, or that changed nothing."""
        _enter(transaction, Phase.COMMITTED)
        self.stats.committed += 1
        self.commits_s.append(self.clock.now_s)
        writers: dict[ParticipantRecord, Attachment | None] = {}
        shared = False
        for branch in transaction.branches.values():
            attachment = branch.attachment
            attachment.participant.committed_s = self.clock.now_s
            if branch.ballot == wire.BALLOT_PREPARED:
                writers[attachment.participant] = attachment
                shared = shared or attachment.hello.shared
            elif attachment.accepted and not transaction.caller_applies:
                self.confirmations.send_commit(attachment, transaction.id)
        if writers:
            confirmation = self.confirmations.add(decision, writers, transaction.caller_applies)
            confirmation.began_s = transaction.began_s
            confirmation.prepare_began_s = transaction.prepare_began_s
        if shared and not transaction.caller_applies:
            tell = partial(self._tell_committed, transaction)
            self.confirmations.hold_until_visible(transaction.id, transaction, tell)
        else:
            self._tell_committed(transaction)
        self._remove(transaction, None, None)

    def _tell_committed(self, transaction: Transaction) -> None:
        self.stats.commit_s.observe(self.clock.now_s - transaction.prepare_began_s)
        for caller in transaction.waiters:
            tell_committed(self.effects, caller, transaction.id, transaction.results_json)

    def abort(self, transaction: Transaction, failure: Failure) -> None:
        """Aborts, unless the commit record is already on its way (rule 2)."""
        if transaction.phase >= Phase.DECIDING:
            return
        _enter(transaction, Phase.ABORTED)
        if one_shot := transaction.one_shot:
            one_shot.cancel()
            if one_shot.only_reads_alone and failure.reason == reasons.REASON_READ_ONLY_VIOLATED:
                failure = lone_write(one_shot.calls[0])
        failure.transaction_id = transaction.id
        failure.age = transaction.age
        if transaction.external:
            note_external(failure)
        cause = as_abort(failure)
        if failure.reason not in _DUPLICATES:
            self.stats.aborts[cause.reason] += 1
        # A participant's limit is met only once the transaction is open.
        if failure.reason == reasons.REASON_OVERLOADED:
            self.stats.refusals[failure.reason] += 1
            failure.nested = bool(transaction.branches)
        # A refusal says that nothing changed, and so invites the caller to try again.
        is_misleading = failure.external and failure.reason == reasons.REASON_OVERLOADED
        told = cause if is_misleading else failure
        for invocation in transaction.invocations.values():
            invocation.cancel()
            if invocation.caller is not None:
                tell_aborted(self.effects, invocation.caller, told)
        for caller in transaction.waiters:
            tell_aborted(self.effects, caller, cause if caller.kind == "commit" else told)
        self._undo(transaction, cause)
        self._remove(transaction, failure, cause)

    def _undo(self, transaction: Transaction, cause: Failure) -> None:
        self.early_release.on_undo(transaction)
        decide = wire.Decide(transaction_ids=[transaction.id], cause=cause)
        for branch in transaction.branches.values():
            if attachment := branch.attachment.participant.route(branch.attachment):
                self.effects.send(attachment.peer, wire.ToParticipant(decide=decide))
                if attachment.hello.shared:
                    attachment.last_aborts.append(transaction.id)

    def _remove(
        self, transaction: Transaction, failure: Failure | None, cause: Failure | None
    ) -> None:
        """`cause` is the failure as an abort. Both are None for a commit."""
        del self.open[transaction.id]
        self.early_release.links.pop(transaction, None)
        self.open_bytes -= transaction.size_bytes
        if transaction.size_bytes > self._small_bytes:
            self.shares.release(transaction)
        for branch in transaction.branches.values():
            branch.attachment.participant.load -= 1
        self.history.remember(transaction.id, cause, transaction.identity)
        # Hooks refer to their transaction, and a cycle would wait for the garbage collector.
        hooks, transaction.hooks = transaction.hooks, ()
        for hook in hooks:
            hook.on_end(failure)
        if (context := transaction.context) is not None and is_sampled(context.traceparent):
            times_s = (transaction.began_s, transaction.prepare_began_s, transaction.voted_s)
            reason = "" if cause is None else reason_name(cause.reason)
            subject = (context.traceparent, transaction.id, len(transaction.branches))
            self.stats.traces.append(Trace(*subject, *times_s, self.clock.now_s, reason))

    # What ends transactions from outside

    def abort_branches_on(self, attachment: Attachment) -> None:
        name = attachment.participant.name
        message = f'The stream of participant "{name}" ended before the decision.'
        for transaction in list(self.open.values()):
            branch = transaction.branches.get(name)
            if branch is not None and branch.attachment is attachment:
                self.abort(transaction, fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, message))
        # A caller on the same host may have been missed first. A replica can free those locks.
        replica = attachment.participant.route(None)
        if replica and attachment.last_aborts and not attachment.leaving:
            decide = wire.Decide(transaction_ids=attachment.last_aborts)
            self.effects.send(replica.peer, wire.ToParticipant(decide=decide))

    def abort_owned_by(self, peer: int) -> None:
        message = "The caller's stream ended before it asked to commit."
        for transaction in list(self.open.values()):
            if transaction.owner == peer and transaction.phase <= Phase.ACTIVE:
                self.abort(transaction, fail(reasons.REASON_INTERRUPTED, message))


@dataclass
class TransactionPart(Part):
    """A part that acts on transactions, and so on their participants and confirmations."""

    base: Base = field(init=False)
    transactions: Transactions

    def __post_init__(self) -> None:
        self.base = self.transactions.base
        self.participants = self.transactions.participants
        self.confirmations = self.transactions.confirmations
        super().__post_init__()
