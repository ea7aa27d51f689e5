"""What an operator can do. Each check is made in the step that acts (rule 24)."""

from collections import Counter
from dataclasses import dataclass, field

from coordinator.core.access.audit import Actor
from coordinator.core.base.effects import Done
from coordinator.core.base.history import Verdict
from coordinator.core.base.records import NEVER_MS, Decision, Findings
from coordinator.core.operating import evidence
from coordinator.core.participants.registry import ParticipantRecord, spell
from coordinator.core.parts import Parts
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.transaction import Phase
from txcoord.v1 import operator_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import fail, reasons

_MAX_LISTED_IDS = 1_000


@dataclass
class Operator(TransactionPart):
    parts: Parts
    _resolving: set[str] = field(default_factory=set)

    def list_participants(
        self, after_name: str = "", with_methods: bool = False
    ) -> wire.ListParticipantsResponse:
        pending = self.confirmations.pending.values()
        unconfirmed = Counter(participant for c in pending for participant in c.unacknowledged)
        heuristics = self.confirmations.heuristics_by_participant()
        response, size_bytes = wire.ListParticipantsResponse(), 0
        for name in sorted(name for name in self.participants.records if name > after_name):
            if size_bytes > limits.BATCH_BYTES:
                response.more = True
                break
            participant = self.participants.records[name]
            in_doubt, heuristic = participant.all_in_doubt(), heuristics.get(name, [])
            offering = participant.attachments if with_methods else []
            methods = {m.name: m for attachment in offering for m in attachment.methods.values()}
            size_bytes += response.participants.add(
                name=name,
                attachments=len(participant.attachments),
                store_id=participant.registration.store_id if participant.registration else "",
                quarantine=participant.absence() if participant.quarantined else "",
                in_doubt=in_doubt[:_MAX_LISTED_IDS],
                in_doubt_total=len(in_doubt),
                unconfirmed=unconfirmed[participant],
                heuristic=heuristic[:_MAX_LISTED_IDS],
                heuristic_total=len(heuristic),
                retired=participant.is_retired,
                version=_version_of(participant, unconfirmed[participant]),
                methods=[methods[method] for method in sorted(methods)[: limits.MAX_METHODS]],
            ).ByteSize()
        return response

    def abort(self, request: wire.AbortTransactionRequest, done: Done, actor: Actor) -> None:
        transaction_id = request.transaction_id
        limits.check_transaction_id(transaction_id)
        transaction = self.transactions.open.get(transaction_id)
        if transaction is None or transaction.phase >= Phase.DECIDING:
            raise limits.invalid(
                f"It is too late to abort, or not open here. See: txcoord show {transaction_id}"
            )
        self.parts.audit.record(
            actor, "abort", transaction_id, transaction.phase.shown.name.lower()
        )
        failure = fail(reasons.REASON_REQUESTED, "An operator aborted the transaction.")
        self.transactions.abort(transaction, failure)
        self.effects.after_write(lambda: done(wire.AbortTransactionResponse()))

    def retire(self, request: wire.RetireParticipantRequest, done: Done, actor: Actor) -> None:
        name = request.name
        participant = self.participants.known(name)
        if any(a.participant is participant for a in self.participants.attachments.values()):
            raise limits.invalid(f'A process of "{name}" is connected. Stop it first.')
        if any(name in t.branches for t in self.transactions.open.values()):
            raise limits.invalid(f'A commit with a branch at "{name}" is being logged. Try again.')
        self._check_unchanged(participant, request.seen_version)
        self.parts.identities.retire(participant)
        count = self.confirmations.give_up_on(participant)
        self.parts.audit.record(actor, "participants retire", name, f"commits not applied: {count}")
        self.effects.after_write(lambda: done(wire.RetireParticipantResponse(heuristic=count)))

    def accept(self, request: wire.AcceptParticipantRequest, done: Done, actor: Actor) -> None:
        name = request.name
        participant = self.participants.known(name)
        if not participant.quarantined or name in self.parts.attaching.accepting:
            raise limits.invalid(f'Participant "{name}" is not quarantined.')
        if participant.attachments:
            raise limits.invalid(f'The holder of the name "{name}" is attached. Stop it first.')
        if len({a.hello.store_id for a in participant.quarantined}) > 1:
            raise limits.invalid(f'Several stores ask for the name "{name}". Stop all but one.')
        self._check_unchanged(participant, request.seen_version)
        store_id = participant.quarantined[-1].hello.store_id
        self.parts.attaching.accept(participant)
        self.parts.audit.record(actor, "participants accept", name, f"store {store_id}")
        self.effects.after_write(lambda: done(wire.AcceptParticipantResponse()))

    def _check_unchanged(self, participant: ParticipantRecord, seen_version: str) -> None:
        unconfirmed = sum(
            participant in c.unacknowledged for c in self.confirmations.pending.values()
        )
        if is_outdated(seen_version, _version_of(participant, unconfirmed)):
            raise limits.invalid(
                f'Participant "{participant.name}" has changed since it was shown to you, so '
                "nothing was done. Look again with: txcoord participants"
            )

    def resolve(self, request: wire.ResolveRequest, done: Done, actor: Actor) -> None:
        transaction_id, commit = request.transaction_id, request.commit
        limits.check_transaction_id(transaction_id)
        if transaction_id in self.transactions.open or self.history.has_not_begun(transaction_id):
            raise limits.invalid(
                f"Transaction {transaction_id} has not ended, so it is not in doubt."
            )
        if transaction_id in self._resolving:
            raise limits.invalid(f"Transaction {transaction_id} is being resolved.")
        self._resolving.add(transaction_id)
        predecessors = evidence.predecessors_of(self.participants, transaction_id) if commit else []

        def found(findings: Findings) -> None:
            verdict = evidence.verdict_on(self.parts, transaction_id, findings)
            if verdict is (Verdict.COMMITTED if commit else Verdict.ABORTED):
                resolved()
            elif verdict is not Verdict.MISSING:
                refuse(f"The log has transaction {transaction_id} as {verdict.name.lower()}.")
            elif objection := evidence.objection_to_commit(self.parts, predecessors, findings):
                refuse(f"Transaction {transaction_id} {objection}")
            else:
                decide(evidence.unproven_predecessor(self.parts, predecessors, findings))

        def decide(unproven: str) -> None:
            known = evidence.evidence_of(self.parts, transaction_id)
            word = "commit" if commit else "abort"
            risk = known.risk(commit, unproven)
            if risk and not request.force:
                refuse(needs_force(word, risk))
            elif is_outdated(request.seen_version, known.version):
                refuse(_changed(transaction_id))
            else:
                # Kept for good, since a branch may turn up at any later time.
                decision = Decision(transaction_id, expires_ms=NEVER_MS, committed=commit)
                self.effects.write.decisions.append(decision)
                self.parts.audit.record(
                    actor, "resolve", transaction_id, word + ", forced" * bool(risk)
                )
                self.effects.after_write(resolved)

        def refuse(message: str) -> None:
            self._resolving.discard(transaction_id)
            done(limits.invalid(message).failure)

        def resolved() -> None:
            self._resolving.discard(transaction_id)
            for participant in self.participants.records.values():
                participant.in_doubt.pop(transaction_id, None)
                participant.applied_unlogged.pop(transaction_id, None)
                for attachment in participant.attachments:
                    if transaction_id in attachment.in_doubt:
                        del attachment.in_doubt[transaction_id]
                        self.parts.recovery.answer(attachment, transaction_id)
            done(wire.ResolveResponse())

        self.effects.find(found, transaction_ids=[transaction_id, *predecessors])

    def clear_heuristic(
        self, request: wire.ClearHeuristicRequest, done: Done, actor: Actor
    ) -> None:
        transaction_id, heuristics = request.transaction_id, self.confirmations.heuristics
        found = [h for h in heuristics if h.transaction_id == transaction_id]
        if not found:
            raise limits.invalid(f"{transaction_id[:64]!r} has no heuristic outcome.")
        known = evidence.evidence_of(self.parts, transaction_id)
        if is_outdated(request.seen_version, known.version):
            raise limits.invalid(_changed(transaction_id))
        for heuristic in found:
            del heuristics[heuristic]
        self.effects.write.cleared_heuristics.append(transaction_id)
        self.parts.audit.record(
            actor, "clear", transaction_id, ", ".join(h.participant for h in found)
        )
        self.effects.after_write(lambda: done(wire.ClearHeuristicResponse()))


def _version_of(participant: ParticipantRecord, unconfirmed: int) -> str:
    """Covers all that `accept` and `retire` act on. Merely dialling again changes nothing."""
    known = participant.registration
    asking = {(a.hello.store_id, a.position, spell(a.hello.log)) for a in participant.quarantined}
    holder = known and (known.store_id, known.retired)
    in_doubt = sorted(participant.all_in_doubt())
    return evidence.version_of(holder, sorted(asking), unconfirmed, in_doubt)


def is_outdated(seen_version: str, version: str) -> bool:
    """A program that looked at no report names no version."""
    return seen_version not in ("", version)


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
