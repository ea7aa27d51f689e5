"""What an operator can do. Each check is made in the step that acts (rule 24)."""

from collections import Counter
from collections.abc import Callable

from coordinator.core.access.audit import UNKNOWN_ACTOR, Actor
from coordinator.core.base.history import Verdict
from coordinator.core.base.part import Part
from coordinator.core.base.records import NEVER_MS, Decision, Findings
from coordinator.core.base.versions import is_outdated
from coordinator.core.operating.evidence import (
    evidence_of,
    objection_to_commit,
    predecessors_of,
    verdict_on,
)
from coordinator.core.participants.registry import ParticipantRecord
from coordinator.core.parts import Parts
from coordinator.core.transactions.transaction import Phase
from txcoord.v1 import operator_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Failure, fail, reasons

# Called once, with None when the change is durable.
Done = Callable[[Failure | None], None]

_MAX_LISTED_IDS = 1_000


class Operator(Part):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts.base)
        self.parts = parts
        self._audit = parts.audit
        self._transactions = parts.transactions
        self._resolving: set[str] = set()

    def participants(self, after_name: str = "") -> wire.ListParticipantsResponse:
        pending = self.parts.confirmations.pending.values()
        unconfirmed = Counter(participant for c in pending for participant in c.unacknowledged)
        heuristics = self.parts.confirmations.heuristics_by_participant()
        response, size_bytes = wire.ListParticipantsResponse(), 0
        for name in sorted(name for name in self.parts.participants.records if name > after_name):
            if size_bytes > limits.BATCH_BYTES:
                response.more = True
                break
            participant = self.parts.participants.records[name]
            in_doubt, heuristic = participant.all_in_doubt(), heuristics.get(name, [])
            size_bytes += response.participants.add(
                name=name,
                attachments=len(participant.attachments),
                store_id=participant.registration.store_id if participant.registration else "",
                quarantine=participant.absence() if participant.quarantined else "",
                in_doubt=in_doubt[:_MAX_LISTED_IDS],
                in_doubt_count=len(in_doubt),
                unconfirmed=unconfirmed[participant],
                heuristic=heuristic[:_MAX_LISTED_IDS],
                heuristic_count=len(heuristic),
                retired=participant.is_retired,
                version=participant.version(unconfirmed[participant]),
            ).ByteSize()
        return response

    def abort(self, transaction_id: str, done: Done, actor: Actor = UNKNOWN_ACTOR) -> None:
        limits.check_transaction_id(transaction_id)
        transaction = self._transactions.open.get(transaction_id)
        if transaction is None or transaction.phase >= Phase.DECIDING:
            raise limits.invalid(
                f"It is too late to abort, or not open here. See: txcoord show {transaction_id}"
            )
        self._audit.record(actor, "abort", transaction_id, transaction.phase.shown.name.lower())
        failure = fail(reasons.REASON_REQUESTED, "An operator aborted the transaction.")
        self._transactions.abort(transaction, failure)
        self.effects.after_write(lambda: done(None))

    def retire(
        self,
        name: str,
        done: Callable[[wire.RetireParticipantResponse], None],
        actor: Actor = UNKNOWN_ACTOR,
        *,
        seen_version: str = "",
    ) -> None:
        participant = self.parts.participants.known(name)
        if any(a.participant is participant for a in self.parts.participants.attachments.values()):
            raise limits.invalid(f'A process of "{name}" is connected. Stop it first.')
        if any(name in t.branches for t in self._transactions.open.values()):
            raise limits.invalid(f'A commit with a branch at "{name}" is being logged. Try again.')
        self._check_unchanged(participant, seen_version)
        self.parts.identities.retire(participant)
        count = self.parts.confirmations.give_up_on(participant)
        self._audit.record(actor, "participants retire", name, f"commits not applied: {count}")
        self.effects.after_write(lambda: done(wire.RetireParticipantResponse(heuristic=count)))

    def accept(
        self, name: str, done: Done, actor: Actor = UNKNOWN_ACTOR, *, seen_version: str = ""
    ) -> None:
        participant = self.parts.participants.known(name)
        if not participant.quarantined or name in self.parts.attaching.accepting:
            raise limits.invalid(f'Participant "{name}" is not quarantined.')
        if participant.attachments:
            raise limits.invalid(f'The holder of the name "{name}" is attached. Stop it first.')
        if len({a.hello.store_id for a in participant.quarantined}) > 1:
            raise limits.invalid(f'Several stores ask for the name "{name}". Stop all but one.')
        self._check_unchanged(participant, seen_version)
        store_id = participant.quarantined[-1].hello.store_id
        self.parts.attaching.accept(participant)
        self._audit.record(actor, "participants accept", name, f"store {store_id}")
        self.effects.after_write(lambda: done(None))

    def _check_unchanged(self, participant: ParticipantRecord, seen_version: str) -> None:
        unconfirmed = sum(
            participant in c.unacknowledged for c in self.parts.confirmations.pending.values()
        )
        if is_outdated(seen_version, participant.version(unconfirmed)):
            raise limits.invalid(
                f'Participant "{participant.name}" has changed since it was shown to you, so '
                "nothing was done. Look again with: txcoord participants"
            )

    def resolve(
        self,
        transaction_id: str,
        commit: bool,
        done: Done,
        actor: Actor = UNKNOWN_ACTOR,
        *,
        force: bool = False,
        seen_version: str = "",
    ) -> None:
        limits.check_transaction_id(transaction_id)
        if transaction_id in self._transactions.open or self.history.has_not_begun(transaction_id):
            raise limits.invalid(
                f"Transaction {transaction_id} has not ended, so it is not in doubt."
            )
        if transaction_id in self._resolving:
            raise limits.invalid(f"Transaction {transaction_id} is being resolved.")
        self._resolving.add(transaction_id)
        predecessors = predecessors_of(self.parts.participants, transaction_id) if commit else []

        def found(findings: Findings) -> None:
            verdict = verdict_on(self.parts, transaction_id, findings)
            if verdict is (Verdict.COMMITTED if commit else Verdict.ABORTED):
                resolved()
            elif verdict is not Verdict.MISSING:
                refuse(f"The log has transaction {transaction_id} as {verdict.name.lower()}.")
            elif objection := objection_to_commit(self.parts, predecessors, findings):
                refuse(f"Transaction {transaction_id} {objection}")
            else:
                decide()

        def decide() -> None:
            evidence = evidence_of(self.parts, transaction_id)
            word = "commit" if commit else "abort"
            risk = evidence.risk(commit)
            if risk and not force:
                refuse(needs_force(word, risk))
            elif is_outdated(seen_version, evidence.version):
                refuse(_changed(transaction_id))
            else:
                # Kept for good, since a branch may turn up at any later time.
                decision = Decision(transaction_id, expires_ms=NEVER_MS, committed=commit)
                self.effects.write.decisions.append(decision)
                self._audit.record(actor, "resolve", transaction_id, word + ", forced" * bool(risk))
                self.effects.after_write(resolved)

        def refuse(message: str) -> None:
            self._resolving.discard(transaction_id)
            done(limits.invalid(message).failure)

        def resolved() -> None:
            self._resolving.discard(transaction_id)
            for participant in self.parts.participants.records.values():
                participant.in_doubt.pop(transaction_id, None)
                participant.applied_unlogged.pop(transaction_id, None)
                for attachment in participant.attachments:
                    if transaction_id in attachment.in_doubt:
                        del attachment.in_doubt[transaction_id]
                        self.parts.recovery.answer(attachment, transaction_id)
            done(None)

        self.effects.find(found, transaction_ids=[transaction_id, *predecessors])

    def clear_heuristic(
        self,
        transaction_id: str,
        done: Done,
        actor: Actor = UNKNOWN_ACTOR,
        *,
        seen_version: str = "",
    ) -> None:
        heuristics = self.parts.confirmations.heuristics
        found = [h for h in heuristics if h.transaction_id == transaction_id]
        if not found:
            raise limits.invalid(f"{transaction_id[:64]!r} has no heuristic outcome.")
        if is_outdated(seen_version, evidence_of(self.parts, transaction_id).version):
            raise limits.invalid(_changed(transaction_id))
        for heuristic in found:
            del heuristics[heuristic]
        self.effects.write.cleared_heuristics.append(transaction_id)
        self._audit.record(actor, "clear", transaction_id, ", ".join(h.participant for h in found))
        self.effects.after_write(lambda: done(None))


def needs_force(decision: str, risk: str) -> str:
    return (
        f"It is not known to be safe to {decision} it. {risk} To go on all the same, and put any "
        "data right by hand, pass --force."
    )


def _changed(transaction_id: str) -> str:
    return (
        "What participants report of it has changed since it was shown to you, so nothing was "
        f"done. Look again with: txcoord show {transaction_id}"
    )
