"""Explains one transaction: its timeline, its branches, who it waits for and what to do next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from coordinator.core.base.effects import Done
from coordinator.core.base.history import Verdict
from coordinator.core.base.principals import Principal, Role, scoped, unscoped
from coordinator.core.base.records import Decision, Findings, Heuristic
from coordinator.core.operating.evidence import (
    MAX_NAMED,
    Evidence,
    evidence_of,
    names,
    predecessors_of,
    unproven_predecessor,
)
from coordinator.core.operating.listing import awaited, state_of_commit, state_of_open
from coordinator.core.operating.status import counted, retire_command
from coordinator.core.parts import Parts
from coordinator.core.sagas.attempt import Attempt
from coordinator.core.transactions.confirmations import Confirmation
from coordinator.core.transactions.operations import operation_id_of
from coordinator.core.transactions.transaction import Phase, Transaction
from txcoord.v1 import monitor_pb2 as wire
from txcoord.v1.participant_pb2 import BALLOT_PREPARED, BALLOT_READ_ONLY
from txcoord.wire import ids, limits
from txcoord.wire.failures import reason_name

_Told = Callable[[wire.GetTransactionResponse], None]

_MAX_ITEMS = 1_000
_BALLOTS: dict[int, str] = {BALLOT_PREPARED: "prepared", BALLOT_READ_ONLY: "read_only"}


def explain(parts: Parts, request: wire.GetTransactionRequest, who: Principal, done: Done) -> None:
    if bool(request.transaction_id) == bool(request.operation_id):
        raise limits.invalid("Give either a transaction id or an operation id.")
    parts.effects.check_room_for_question()
    if request.transaction_id:
        limits.check_transaction_id(request.transaction_id)
        explain_transaction(parts, request.transaction_id, who, done)
        return
    limits.check_name(request.operation_id, "operation id")
    if request.identity:
        limits.check_name(request.identity, "identity")
    operation_id = scoped(request.identity, request.operation_id)

    def found(findings: Findings) -> None:
        if transaction_id := transaction_of(parts, operation_id, findings):
            explain_transaction(parts, transaction_id, who, done)
        else:
            message = (
                f"No commit is on record for the operation id {request.operation_id!r} of the "
                f"identity {request.identity!r}. Monitor.Search looks under every identity."
            )
            done(limits.invalid(message).failure)

    parts.effects.find(found, operation_ids=[operation_id])


def transaction_of(parts: Parts, operation_id: str, findings: Findings) -> str | None:
    """The one that committed it, or else the attempt that holds it."""
    if decision := findings.by_operation.get(operation_id):
        return decision.transaction_id
    return next((c.transaction.id for c in parts.operations.attempts.get(operation_id, ())), None)


def explain_transaction(parts: Parts, transaction_id: str, who: Principal, done: _Told) -> None:
    _Explanation(parts, transaction_id, who, done).begin()


@dataclass
class _Explanation:
    _parts: Parts
    _id: str
    _who: Principal
    _done: _Told

    def __post_init__(self) -> None:
        self._report = wire.GetTransactionResponse(transaction_id=self._id)
        # By participant. A later word on a branch replaces an earlier one.
        self._branches: dict[str, str] = {}

    def begin(self) -> None:
        if transaction := self._parts.transactions.open.get(self._id):
            self._undecided(transaction)
            self._finish()
        elif self._parts.history.has_not_begun(self._id):
            self._conclude(wire.TRANSACTION_STATE_UNKNOWN, "It has not begun. Check the id.")
            self._finish()
        else:
            predecessors = predecessors_of(self._parts.participants, self._id)
            found = partial(self._found, predecessors)
            self._parts.effects.find(found, transaction_ids=[self._id, *predecessors])

    def _found(self, predecessors: list[str], findings: Findings) -> None:
        verdict = self._parts.history.verdict(self._id, findings)
        decision = findings.by_transaction.get(self._id)
        evidence = evidence_of(self._parts, self._id)
        self._report.version = evidence.version
        if decision is not None and decision.committed:
            self._committed(decision)
        elif verdict is Verdict.MISSING:
            self._missing(evidence, unproven_predecessor(self._parts, predecessors, findings))
        elif verdict is Verdict.ABORTED or self._parts.history.recent_abort(self._id):
            self._aborted(by_operator=decision is not None)
        else:
            self._pruned(evidence)
        self._heuristics(evidence.heuristics)
        self._finish()

    def _finish(self) -> None:
        records = self._parts.participants.records
        for name, state in islice(self._branches.items(), _MAX_ITEMS):
            attached = name in records and bool(records[name].attachments)
            self._report.branches.add(participant=name, state=state, attached=attached)
        del self._report.waits[_MAX_ITEMS:]
        self._done(self._report)

    def _conclude(self, state: wire.TransactionState.ValueType, advice: str, *todo: str) -> None:
        self._report.state, self._report.advice = state, advice
        self._report.commands[:] = todo

    def _note(self, time_s: float | None, text: str) -> None:
        ago_s = None if time_s is None else self._parts.clock.now_s - time_s
        self._report.timeline.add(ago_s=ago_s, text=text)

    def _note_stamp(self) -> None:
        """The stamp counts only the time that a coordinator ran, so it dates this epoch alone."""
        clock = self._parts.clock
        if ids.epoch_of(self._id) == self._parts.history.epoch.epoch_id:
            ago_s = (clock.elapsed_ms - ids.stamp_of(self._id)) / 1000
            self._note(clock.now_s - ago_s, "began, going by the stamp in its id")
        else:
            self._note(None, "began, before this coordinator started")

    # Before the decision

    def _undecided(self, transaction: Transaction) -> None:
        report, phase = self._report, transaction.phase.shown
        report.operation_id = unscoped(operation_id_of(transaction))
        report.identity = transaction.identity
        self._note(transaction.began_s, "began")
        if phase >= Phase.PREPARING:
            one_round = transaction.one_shot and transaction.one_shot.one_round
            what = "calls were sent, and votes" if one_round else "votes were"
            self._note(transaction.prepare_began_s, f"{what} requested")
        if phase is Phase.DECIDING:
            self._note(transaction.voted_s, "every branch had voted to commit")
        self._branches = dict.fromkeys(awaited(transaction), "awaited")
        for name, branch in transaction.branches.items():
            busy = "voting" if phase is Phase.PREPARING else "working"
            self._branches[name] = _BALLOTS.get(branch.ballot, busy)
        report.waits.extend(islice(self._waits(transaction), _MAX_ITEMS))
        if phase is Phase.DECIDING:
            advice = "It can no longer be aborted. If this lasts, look at the log's disk."
            self._conclude(state_of_open(transaction), advice)
        else:
            self._note(transaction.deadline_s, "aborts, unless it gets further")
            advice = "It ends by itself, at its timeout at the latest. To end it now, abort it."
            if transaction.is_snapshot:
                advice += " It is a snapshot, which holds no lock and may last."
            for saga_id in (h.saga.id for h in transaction.hooks if isinstance(h, Attempt)):
                advice += f" It belongs to {saga_id}, which takes an abort as its step's failure."
            self._conclude(state_of_open(transaction), advice, f"txcoord abort {self._id}")

    def _waits(self, transaction: Transaction) -> Iterator[str]:
        if transaction in self._parts.transactions.holds.waiting:
            yield "a snapshot to be taken"
        silent = awaited(transaction)
        for name in silent:
            if not self._parts.participants.records[name].attachments:
                yield f'"{name}" to attach'
            elif transaction.phase.shown is Phase.PREPARING:
                yield f'the vote of "{name}"'
            else:
                yield f'a call to "{name}" to return'
        for attachment, report in self._parts.deadlocks.reports.items():
            for wait in report.waits:
                if wait.transaction_id == self._id:
                    holders = ", ".join(b[:64] for b in wait.blockers[:MAX_NAMED])
                    key = limits.abridged(wait.key)
                    lock = f'the lock on {key!r} at "{attachment.participant.name}"'
                    yield f"{lock}, behind {holders}" if holders else lock
        for predecessor in self._parts.transactions.early_release.of(transaction).predecessors:
            yield f"the decision on {predecessor.id}, which it follows"
        for child in self._parts.transactions.open.values():
            if child.context and child.context.parent_id == self._id:
                yield f"its child {child.id}"
        if transaction.phase is Phase.DECIDING:
            yield "the log to make its commit durable"
        elif transaction.phase is Phase.ACTIVE and not silent:
            yield "its caller to go on, or to commit"
        elif transaction.phase is Phase.STARTING and not silent:
            yield "the log, or another attempt with its operation id"

    # After it

    def _committed(self, decision: Decision) -> None:
        report = self._report
        report.decision, report.identity = "commit", decision.identity
        report.operation_id = unscoped(decision.operation_id or "")
        records = self._parts.participants.records
        for name in decision.participants:
            self._branches[name] = "retired" if records[name].is_retired else "applied"
        confirmation = self._parts.confirmations.pending.get(self._id)
        if confirmation is None or confirmation.began_s is None:
            self._note_stamp()
            self._note(None, "committed")
        else:
            self._note(confirmation.began_s, "began")
            self._note(confirmation.prepare_began_s, "votes were requested")
            self._note(confirmation.decided_s, "committed")
        if confirmation is not None and confirmation.unacknowledged:
            self._unconfirmed(confirmation)
        else:
            self._conclude(wire.TRANSACTION_STATE_COMMITTED, "Nothing is left to do.")

    def _unconfirmed(self, confirmation: Confirmation) -> None:
        if confirmation.began_s is None:
            self._note(confirmation.decided_s, "was found unconfirmed when the coordinator started")
        if confirmation.failures:
            self._note(None, f"confirmation failed {counted(confirmation.failures, 'time')}")
        self._note(confirmation.retry_s, "confirmation is tried again")
        for participant in confirmation.unacknowledged:
            self._branches[participant.name] = "unconfirmed"
            how = "" if participant.attachments else "attach, and "
            self._report.waits.append(f'"{participant.name}" to {how}apply the commit')
        absent = [m for m in confirmation.unacknowledged if not m.attachments][:MAX_NAMED]
        advice = "It has committed, and cannot be aborted. "
        if quarantined := [m for m in absent if m.quarantined]:
            advice += quarantined[0].absence()
            absent = []
        elif absent:
            advice += (
                f"Start {names([m.name for m in absent])} again, and it ends by itself. For a SQL "
                "participant, `txcoord recover URL` does the same. Only if the store is gone for "
                "good, retire the participant."
            )
        else:
            advice += "If this lasts, look at the participant's log and at its store."
        commands = [retire_command(participant.name) for participant in absent]
        self._conclude(state_of_commit(self._parts, confirmation), advice, *commands)

    def _aborted(self, by_operator: bool) -> None:
        report, history = self._report, self._parts.history
        report.decision = "abort"
        self._note_stamp()
        advice = "It changed nothing. A branch that is still prepared is undone when it asks."
        if failure := history.recent_abort(self._id):
            if failure.external:
                advice = "It has aborted, but may have had an effect that no abort undoes."
            report.identity = history.identity_of_abort(self._id)
            report.abort_reason = reason_name(failure.reason)
            if self._who.role is Role.ADMIN or (
                self._who.role is Role.ANONYMOUS and not report.identity
            ):
                report.abort_message = ": ".join(
                    filter(None, (failure.error_type, failure.message))
                )
            self._note(None, "aborted")
        elif by_operator:
            self._note(None, "an operator resolved it as an abort")
        else:
            self._note(None, "ended with no commit in the log: it aborted, or only read")
        self._conclude(wire.TRANSACTION_STATE_ABORTED, advice)

    def _older_copies(self, evidence: Evidence) -> list[str]:
        doubters = self._parts.participants.doubters(self._id, Verdict.PRUNED)
        return [name for name in evidence.prepared if name in doubters]

    def _pruned(self, evidence: Evidence) -> None:
        self._note_stamp()
        advice = "It has ended, and its retention is over, so the log no longer says how."
        if not (prepared := self._older_copies(evidence)):
            self._conclude(wire.TRANSACTION_STATE_UNKNOWN, advice)
            return
        self._branches = dict.fromkeys(prepared, "in_doubt")
        self._report.waits.append("an operator's decision")
        advice += f" {_older_copy(prepared)}"
        commands = (f"txcoord resolve {self._id} {word}" for word in ("commit", "abort"))
        self._conclude(wire.TRANSACTION_STATE_IN_DOUBT, advice, *commands)

    def _missing(self, evidence: Evidence, unproven: str) -> None:
        self._note(None, "began, in an epoch that this log does not hold whole")
        self._branches = dict.fromkeys(evidence.applied, "applied")
        self._branches |= dict.fromkeys(evidence.prepared, "in_doubt")
        commit, abort = (f"txcoord resolve {self._id} {word}" for word in ("commit", "abort"))
        state = wire.TRANSACTION_STATE_UNKNOWN
        if evidence.prepared:
            state = wire.TRANSACTION_STATE_IN_DOUBT
            self._report.waits.append("an operator's decision")
        self._report.risk_of_commit = evidence.risk(commit=True, unproven=unproven)
        commit += " --force" * bool(self._report.risk_of_commit and unproven)
        risk = self._report.risk_of_abort = evidence.risk(commit=False)
        if evidence.applied or evidence.dependent:
            self._conclude(state, risk, commit)
        elif risk and risk != evidence.blind_spot:
            self._conclude(state, risk)
        elif copies := self._older_copies(evidence):
            # It may have committed so long ago that the others have dropped their evidence.
            advice = f"{risk} {_older_copy(copies)}".lstrip()
            self._conclude(state, advice, commit, abort + " --force" * bool(risk))
        else:
            caution = f"{risk} Then" if risk else "If none is missing from `txcoord participants`,"
            advice = (
                f"No participant that this log knows reports having applied it. {caution} abort "
                "keeps the data consistent. Commit only if its caller was told so, or if every "
                "branch that it wrote is listed here."
            )
            self._conclude(state, advice, abort + " --force" * bool(risk), commit)

    def _heuristics(self, found: list[Heuristic]) -> None:
        if not found:
            return
        self._branches |= {heuristic.participant: "heuristic" for heuristic in found}
        self._report.decision = "commit" if found[0].committed else "abort"
        deeds = [
            f'"{h.participant}" could not undo all of its work ({h.left_behind})'
            for h in found
            if h.left_behind
        ][:MAX_NAMED]
        if others := [h.participant for h in found if not h.left_behind]:
            deed = "is not known to have applied it" if found[0].committed else "applied it"
            deeds.append(f"{names(others)} {deed}")
        advice = f"The decision was to {self._report.decision}, but {', and '.join(deeds)}. "
        if found[0].committed and not self._parts.history.holds_whole(self._id):
            advice += "It may have done so after the backup of this log was made. "
        advice += "Check its data and put that right, then clear the record."
        self._conclude(wire.TRANSACTION_STATE_HEURISTIC, advice, f"txcoord clear {self._id}")


def _older_copy(participants: list[str]) -> str:
    return (
        f"An older copy of the store of {names(participants)} still has it prepared. Commit it "
        "if the other participants' data or its caller's records show it, and else abort it."
    )
