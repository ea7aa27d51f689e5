"""Cuts snapshots: opens their branches, holds, drains, has each taken, and releases (rule 26).

Once it is cut, a snapshot is a read-only transaction like any other, but that it gets no further
branch. `flush` moves each one on, by looking at what has changed.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import partial

from coordinator.core.base.effects import Caller, ProtocolViolation, Unfenced
from coordinator.core.base.settings import MAX_UNCUT_SNAPSHOTS, SNAPSHOT_GATHER_S
from coordinator.core.participants.registry import Attachment, ParticipantRecord, in_processes
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.lifecycle import Lifecycle
from coordinator.core.transactions.routing import processes_of, rank_of
from coordinator.core.transactions.transaction import Branch, Phase, Transaction
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.coordinator_pb2 import Reply, SnapshotRequest
from txcoord.wire import limits
from txcoord.wire.failures import Refused, reasons


class Stage(IntEnum):
    # Its branches get their connections, one after another.
    OPENING = auto()
    # It waits for a hold.
    READY = auto()
    # Under the hold, it waits until the commits that were decided before are applied.
    DRAINING = auto()
    TAKING = auto()


@dataclass(eq=False, slots=True)
class Hold:
    """Shared by the snapshots that were ready together."""

    began_s: float
    snapshots: int
    # By participant: the commits that it has yet to acknowledge.
    undrained: dict[ParticipantRecord, list[str]]


@dataclass(eq=False, slots=True)
class Snapshot:
    transaction: Transaction
    # By name, in order. Since all open in this order, none waits for another's connection in turn.
    listed: dict[str, ParticipantRecord]
    by_caller: bool
    # For getting as far as the hold.
    deadline_s: float
    stage: Stage = Stage.OPENING
    # Those whose answer is still to come.
    asked: dict[str, None] = field(default_factory=dict)
    ready_s: float = 0.0
    hold: Hold | None = None


@dataclass
class Snapshots(TransactionPart):
    lifecycle: Lifecycle
    # Oldest first.
    uncut: dict[str, Snapshot] = field(default_factory=dict)

    def on_snapshot(self, caller: Caller, request: SnapshotRequest) -> None:
        listed = self._check(request)
        begin = request.begin
        begin.options.context.read_only = True
        transaction = self.lifecycle.open_block(caller, begin.transaction_id, begin)
        if transaction is None:
            return
        transaction.is_snapshot, transaction.turn = True, transaction.age
        usual_s = self.clock.now_s + self.settings.transaction_timeout_s
        deadline_s = min(transaction.deadline_s, usual_s)
        snapshot = Snapshot(transaction, listed, request.by_caller, deadline_s)
        self.uncut[transaction.id] = snapshot
        try:
            self._check_history(request.prepared, "A listed database")
            self._check_settled(snapshot)
        except Refused as refusal:
            self.transactions.abort(transaction, refusal.failure)

    def _check(self, request: SnapshotRequest) -> dict[str, ParticipantRecord]:
        if not 1 <= len(request.participants) <= limits.MAX_SNAPSHOT_PARTICIPANTS:
            raise limits.invalid(
                f"A snapshot lists from 1 to {limits.MAX_SNAPSHOT_PARTICIPANTS} participants."
            )
        if request.begin.operation_id:
            raise limits.invalid("A snapshot changes nothing, so it takes no operation id.")
        listed = {name: self.participants.known(name) for name in sorted(request.participants)}
        for participant in listed.values():
            self.participants.check_room(participant)
            if not request.by_caller:
                _able(participant)
        if len(self.uncut) >= MAX_UNCUT_SNAPSHOTS:
            message = f"{MAX_UNCUT_SNAPSHOTS} snapshots are waiting to be taken already."
            raise Refused(reasons.REASON_OVERLOADED, message)
        return listed

    # What no hold can mend

    def _check_history(self, prepared: Iterable[str], where: str) -> None:
        """Such a branch may have committed elsewhere, and nothing would wait for it (rule 4)."""
        for transaction_id in prepared:
            limits.check_transaction_id(transaction_id)
            is_known = transaction_id in self.confirmations.pending
            if not (is_known or self.history.holds_whole(transaction_id)):
                raise _in_doubt(f"{where} has a branch whose history is missing", transaction_id)

    def _check_settled(self, snapshot: Snapshot) -> None:
        for name, participant in snapshot.listed.items():
            if in_doubt := participant.all_in_doubt():
                raise _in_doubt(f'"{name}" has a branch whose history is missing', in_doubt[0])
        for heuristic in self.confirmations.heuristics:
            if heuristic.participant in snapshot.listed:
                cause = f'"{heuristic.participant}" has a heuristic outcome that is not cleared'
                raise _in_doubt(cause, heuristic.transaction_id)

    # The participants' answers

    def on_opened(self, attachment: Attachment, opened: wire.SnapshotOpened) -> None:
        if snapshot := self._answered(attachment, opened.transaction_id, Stage.OPENING):
            try:
                self._check_history(opened.prepared, f'"{attachment.participant.name}"')
            except Refused as refusal:
                self.transactions.abort(snapshot.transaction, refusal.failure)

    def on_taken(self, attachment: Attachment, taken: wire.SnapshotTaken) -> None:
        self._answered(attachment, taken.transaction_id, Stage.TAKING)

    def _answered(
        self, attachment: Attachment, transaction_id: str, stage: Stage
    ) -> Snapshot | None:
        snapshot = self.uncut.get(transaction_id)
        if snapshot is None:
            return None
        name = attachment.participant.name
        is_asked = snapshot.stage is stage and name in snapshot.asked
        if not is_asked or snapshot.transaction.branches[name].attachment is not attachment:
            raise ProtocolViolation(f"An answer that nobody asked for, in {transaction_id}.")
        del snapshot.asked[name]
        return snapshot

    # Moving on

    def flush(self) -> None:
        for snapshot in list(self.uncut.values()):
            self._advance(snapshot)
        for snapshot in self._begin_hold():
            self._advance(snapshot)

    def _advance(self, snapshot: Snapshot) -> None:
        transaction = snapshot.transaction
        try:
            if transaction.phase <= Phase.ACTIVE:
                self._step(snapshot)
        except Refused as refusal:
            self.transactions.abort(transaction, refusal.failure)
        is_taken = snapshot.stage is Stage.TAKING and not (snapshot.asked or snapshot.by_caller)
        if is_taken or transaction.phase > Phase.ACTIVE:
            self._finish(snapshot)

    def _step(self, snapshot: Snapshot) -> None:
        if snapshot.stage is Stage.OPENING and not snapshot.asked:
            self._open_next(snapshot)
        if (hold := snapshot.hold) is None:
            if self.clock.is_due(snapshot.deadline_s):
                raise self._why_unheld(snapshot)
        elif self.clock.is_due(hold.began_s + self.settings.snapshot_hold_s):
            raise self._why_late(snapshot, hold)
        elif snapshot.stage is Stage.DRAINING and not self._undrained(snapshot, hold):
            self._take(snapshot)

    def _open_next(self, snapshot: Snapshot) -> None:
        transaction = snapshot.transaction
        unopened = [p for name, p in snapshot.listed.items() if name not in transaction.branches]
        if snapshot.by_caller or not unopened:
            snapshot.stage, snapshot.ready_s = Stage.READY, self.clock.now_s
        elif attachment := _pick(participant := unopened[0], transaction):
            self.participants.check_room(participant)
            message = wire.OpenSnapshot(
                transaction_id=transaction.id,
                turn=transaction.turn,
                rank=rank_of(transaction, self.transactions.open),
            )
            transaction.branches[participant.name] = Branch(attachment)
            participant.load += 1
            snapshot.asked[participant.name] = None
            self.effects.send(attachment.peer, wire.ToParticipant(open_snapshot=message))

    def _begin_hold(self) -> list[Snapshot]:
        """For all that are ready and free, but that none passes an older one that it overlaps."""
        ready = [s for s in self.uncut.values() if s.stage is Stage.READY]
        if not ready:
            return []
        holds, behind = self.transactions.holds, self._behind()
        opening = {n for s in self.uncut.values() if s.stage is Stage.OPENING for n in s.listed}
        claimed: set[str] = set()
        joined: set[str] = set()
        sharing = []
        for snapshot in ready:
            names = snapshot.listed.keys()
            if not names.isdisjoint(behind):
                continue
            awaits_company = names.isdisjoint(joined) and not (
                names.isdisjoint(opening) or self.clock.is_due(snapshot.ready_s + SNAPSHOT_GATHER_S)
            )
            if awaits_company or not (names.isdisjoint(claimed) and holds.is_free(names)):
                claimed.update(names)
            else:
                joined.update(names)
                sharing.append(snapshot)
        if sharing:
            hold = Hold(self.clock.now_s, len(sharing), self._start_drain(joined))
            for snapshot in sharing:
                snapshot.stage, snapshot.hold = Stage.DRAINING, hold
                holds.begin(snapshot.listed.keys())
        return sharing

    def _behind(self) -> dict[str, str]:
        """Those that are so late with a commit that a hold for them would be in vain."""
        late: dict[str, str] = {}
        for confirmation in self.confirmations.pending.values():
            if confirmation.decided_s > self.clock.now_s - self.settings.snapshot_hold_s:
                break
            for participant in confirmation.unacknowledged:
                late.setdefault(participant.name, confirmation.transaction_id)
        return late

    def _start_drain(self, names: set[str]) -> dict[ParticipantRecord, list[str]]:
        """Finds the commits that are decided and not acknowledged, durable or not."""
        undrained: defaultdict[ParticipantRecord, list[str]] = defaultdict(list)
        for confirmation in self.confirmations.pending.values():
            for participant in confirmation.unacknowledged:
                if participant.name in names:
                    undrained[participant].append(confirmation.transaction_id)
        for transaction in self.transactions.open.values():
            if transaction.phase is Phase.DECIDING:
                for name, branch in transaction.branches.items():
                    if name in names and branch.ballot == wire.BALLOT_PREPARED:
                        undrained[branch.attachment.participant].append(transaction.id)
        for participant, transaction_ids in undrained.items():
            hurry = wire.Hurry(transaction_ids=transaction_ids[-limits.MAX_IDS_PER_MESSAGE :])
            for attachment in participant.attachments:
                self.effects.send(attachment.peer, wire.ToParticipant(hurry=hurry))
        return undrained

    def _undrained(self, snapshot: Snapshot, hold: Hold) -> tuple[str, str] | None:
        """A participant, and a commit that it has yet to acknowledge."""
        for name, participant in snapshot.listed.items():
            awaited = hold.undrained.get(participant)
            while awaited:
                confirmation = self.confirmations.pending.get(awaited[-1])
                is_unapplied = confirmation and participant in confirmation.unacknowledged
                if is_unapplied or awaited[-1] in self.transactions.open:
                    return name, awaited[-1]
                awaited.pop()
        return None

    def _take(self, snapshot: Snapshot) -> None:
        # An acknowledgement may have said that its branch had vanished.
        self._check_settled(snapshot)
        snapshot.stage, transaction = Stage.TAKING, snapshot.transaction
        take = wire.ToParticipant(take_snapshot=wire.TakeSnapshot(transaction_id=transaction.id))
        for name, branch in transaction.branches.items():
            snapshot.asked[name] = None
            self.effects.send(branch.attachment.peer, take)
        if snapshot.by_caller:
            # Its Commit passes the fence.
            self._answer(transaction)

    def _finish(self, snapshot: Snapshot) -> None:
        transaction = snapshot.transaction
        del self.uncut[transaction.id]
        if hold := snapshot.hold:
            self.transactions.end_hold(snapshot.listed.keys(), hold.began_s)
            hold.snapshots -= 1
            if not hold.snapshots:
                self.stats.hold_s.observe(self.clock.now_s - hold.began_s)
        if transaction.phase is Phase.ABORTED:
            cause = self.history.recent_abort(transaction.id)
            self.stats.snapshot_failures[cause.reason if cause else reasons.REASON_INTERRUPTED] += 1
            return
        self.stats.snapshots += 1
        # A successor would have held nothing.
        self.effects.after_fence(partial(self._answer, transaction))

    def _answer(self, transaction: Transaction) -> None:
        if transaction.phase is Phase.STARTING:
            self.transactions.activate(transaction)
            caller = transaction.waiters.pop(0)
            reply = Reply(number=caller.number)
            reply.snapshot.transaction_id = transaction.id
            self.effects.reply(caller, reply, Unfenced.PROVISIONAL)

    # Why it timed out

    def _why_unheld(self, snapshot: Snapshot) -> Refused:
        behind = self._behind()
        if snapshot.stage is Stage.READY:
            if late := next((name for name in snapshot.listed if name in behind), None):
                cause = f'"{late}" has yet to apply commit {behind[late]}.'
                return _absent(snapshot.listed[late], cause) or _too_slow(cause)
            return _too_slow("The snapshot timed out while it waited behind others.")
        if snapshot.asked:
            return _too_slow(f"{_quoted(snapshot.asked)} got no connection for it in time.")
        name = next(n for n in snapshot.listed if n not in snapshot.transaction.branches)
        return Refused(reasons.REASON_PARTICIPANT_UNAVAILABLE, snapshot.listed[name].absence())

    def _why_late(self, snapshot: Snapshot, hold: Hold) -> Refused:
        cause = f"{_quoted(snapshot.asked) or 'the caller'} had yet to take the snapshot"
        if snapshot.stage is Stage.DRAINING:
            cause = "the coordinator had yet to ask for the snapshot"
            if undrained := self._undrained(snapshot, hold):
                name, transaction_id = undrained
                cause = f'"{name}" had yet to apply commit {transaction_id}'
                if transaction_id in self.transactions.open:
                    cause = f"the log had yet to store commit {transaction_id}"
        held_ms = round(self.settings.snapshot_hold_s * 1000)
        return _too_slow(f"Commits were held for {held_ms} ms (--snapshot-hold), and {cause}.")


def _able(participant: ParticipantRecord) -> list[Attachment]:
    """The replicas that take snapshots. Raises Refused if some are attached, and none does."""
    able = [attachment for attachment in participant.attachments if attachment.hello.snapshots]
    if participant.attachments and not able:
        way_out = (
            "Upgrade its SDK, or give its resource open_snapshot and take_snapshot."
            if participant.may_be_sql
            else "A state store needs none: read it in client.transaction(read_only=True), which "
            "sees one moment of any number of state stores. A resource of your own needs "
            "open_snapshot and take_snapshot."
        )
        raise limits.invalid(f'Participant "{participant.name}" cannot take snapshots. {way_out}')
    return able


def _pick(participant: ParticipantRecord, transaction: Transaction) -> Attachment | None:
    """The replica on which work is most likely to land, or which can be sent the most."""
    able = [attachment for attachment in _able(participant) if not attachment.leaving]
    able = in_processes(able, [transaction.process_id, *processes_of(transaction)]) or able
    best = min(able, key=lambda a: (not a.kinds, -len(a.methods), a.last_turn), default=None)
    if best is not None:
        participant.pass_turn(best)
    return best


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _absent(participant: ParticipantRecord, cause: str) -> Refused | None:
    if participant.attachments:
        return None
    return Refused(reasons.REASON_PARTICIPANT_UNAVAILABLE, f"{cause} {participant.absence()}")


def _too_slow(message: str) -> Refused:
    return Refused(reasons.REASON_SNAPSHOT_TIMEOUT, message)


def _in_doubt(cause: str, transaction_id: str) -> Refused:
    message = f"{cause}, so no snapshot would be whole. See `txcoord show {transaction_id}`."
    return Refused(reasons.REASON_PARTICIPANT_IN_DOUBT, message)
