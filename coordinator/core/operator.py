"""What an operator can do, and the counts to go by."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from coordinator.core.audit import UNKNOWN_ACTOR, Actor, Audit
from coordinator.core.clock import Clock
from coordinator.core.confirmations import Confirmations
from coordinator.core.deciding import Transactions
from coordinator.core.dependencies import leaders_of
from coordinator.core.effects import Effects
from coordinator.core.evidence import Witnesses
from coordinator.core.history import History, Verdict
from coordinator.core.records import NEVER_MS, Decision, Findings
from coordinator.core.recovery import Recovery
from coordinator.core.roster import Member, Roster
from coordinator.core.stats import Gauges
from coordinator.core.transaction import Phase
from coordinator.core.versions import is_outdated
from txcoord.v1 import operator_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Failure, fail, reasons

# Called once, with None when the change is durable.
Done = Callable[[Failure | None], None]

_MAX_LISTED_IDS = 1_000


@dataclass
class Operator:
    clock: Clock
    effects: Effects
    history: History
    roster: Roster
    transactions: Transactions
    confirmations: Confirmations
    recovery: Recovery
    witnesses: Witnesses
    audit: Audit
    _resolving: set[str] = field(default_factory=set)

    def gauges(self) -> Gauges:
        members = self.roster.members.values()
        unconfirmed = [c for c in self.confirmations.pending.values() if c.unacknowledged]
        times_s = [t.began_s for t in self.transactions.open.values()]
        times_s += [c.decided_s for c in unconfirmed]
        return Gauges(
            open=len(times_s),
            in_doubt=len({t for member in members for t in member.all_in_doubt()}),
            stuck=sum(map(self.confirmations.is_stuck, unconfirmed)),
            heuristic=len({h.transaction_id for h in self.confirmations.heuristics}),
            oldest_age_s=self.clock.now_s - min(times_s, default=self.clock.now_s),
            attached=sum(bool(member.attachments) for member in members),
            detached=sum(not (member.attachments or member.is_retired) for member in members),
            quarantined=sum(bool(member.quarantined) for member in members),
        )

    def participants(self, after_name: str = "") -> wire.ListParticipantsResponse:
        pending = self.confirmations.pending.values()
        unconfirmed = Counter(member for c in pending for member in c.unacknowledged)
        heuristics = self.confirmations.heuristics_by_participant()
        response, size_bytes = wire.ListParticipantsResponse(), 0
        for name in sorted(name for name in self.roster.members if name > after_name):
            if size_bytes > limits.BATCH_BYTES:
                response.more = True
                break
            member = self.roster.members[name]
            in_doubt, heuristic = member.all_in_doubt(), heuristics.get(name, [])
            size_bytes += response.participants.add(
                name=name,
                attachments=len(member.attachments),
                store_id=member.registration.store_id if member.registration else "",
                quarantine=member.quarantined[-1].quarantine if member.quarantined else "",
                in_doubt=in_doubt[:_MAX_LISTED_IDS],
                in_doubt_count=len(in_doubt),
                unconfirmed=unconfirmed[member],
                heuristic=heuristic[:_MAX_LISTED_IDS],
                heuristic_count=len(heuristic),
                retired=member.is_retired,
                version=member.version(unconfirmed[member]),
            ).ByteSize()
        return response

    def abort(self, transaction_id: str, done: Done, actor: Actor = UNKNOWN_ACTOR) -> None:
        limits.check_transaction_id(transaction_id)
        transaction = self.transactions.open.get(transaction_id)
        if transaction is None or transaction.phase >= Phase.DECIDING:
            raise limits.invalid(
                f"It is too late to abort, or not open here. See: txcoord show {transaction_id}"
            )
        self.audit.record(actor, "abort", transaction_id, transaction.phase.name.lower())
        failure = fail(reasons.REASON_REQUESTED, "An operator aborted the transaction.")
        self.transactions.abort(transaction, failure)
        self.effects.when_durable(lambda: done(None))

    def retire(
        self,
        name: str,
        done: Callable[[wire.RetireParticipantResponse], None],
        actor: Actor = UNKNOWN_ACTOR,
        *,
        seen_version: str = "",
    ) -> None:
        member = self.roster.known(name)
        if any(a.member is member for a in self.roster.attachments.values()):
            raise limits.invalid(f'A process of "{name}" is connected. Stop it first.')
        if any(name in t.branches for t in self.transactions.open.values()):
            raise limits.invalid(f'A commit with a branch at "{name}" is being logged. Try again.')
        self._check_unchanged(member, seen_version)
        self.roster.retire(member)
        count = self.confirmations.give_up_on(member)
        self.audit.record(actor, "participants retire", name, f"commits not applied: {count}")
        self.effects.when_durable(lambda: done(wire.RetireParticipantResponse(heuristic=count)))

    def accept(
        self, name: str, done: Done, actor: Actor = UNKNOWN_ACTOR, *, seen_version: str = ""
    ) -> None:
        member = self.roster.known(name)
        if not member.quarantined:
            raise limits.invalid(f'Participant "{name}" is not quarantined.')
        if member.attachments:
            raise limits.invalid(f'The holder of the name "{name}" is attached. Stop it first.')
        if len({a.hello.store_id for a in member.quarantined}) > 1:
            raise limits.invalid(f'Several stores ask for the name "{name}". Stop all but one.')
        self._check_unchanged(member, seen_version)
        candidates, member.quarantined = member.quarantined, []
        self.roster.register(candidates[-1])
        for candidate in candidates:
            if candidate.peer in self.roster.attachments:
                self.recovery.welcome(candidate)
        store_id = candidates[-1].hello.store_id
        self.audit.record(actor, "participants accept", name, f"store {store_id}")
        self.effects.when_durable(lambda: done(None))

    def _check_unchanged(self, member: Member, seen_version: str) -> None:
        unconfirmed = sum(member in c.unacknowledged for c in self.confirmations.pending.values())
        if is_outdated(seen_version, member.version(unconfirmed)):
            raise limits.invalid(
                f'Participant "{member.name}" has changed since it was shown to you, so nothing '
                "was done. Look again with: txcoord participants"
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
        if (
            transaction_id in self.transactions.open
            or self.history.may_start(transaction_id)
            or self.history.is_from_the_future(transaction_id)
        ):
            raise limits.invalid(
                f"Transaction {transaction_id} has not ended, so it is not in doubt."
            )
        if transaction_id in self._resolving:
            raise limits.invalid(f"Transaction {transaction_id} is being resolved.")
        self._resolving.add(transaction_id)
        leaders = leaders_of(self.roster, transaction_id) if commit else []

        def found(findings: Findings) -> None:
            verdict = self._verdict(transaction_id, findings)
            if verdict is (Verdict.COMMITTED if commit else Verdict.ABORTED):
                resolved()
            elif verdict is not Verdict.MISSING:
                refuse(f"The log has transaction {transaction_id} as {verdict.name.lower()}.")
            elif objection := self._objection(leaders, findings):
                refuse(f"Transaction {transaction_id} {objection}")
            else:
                decide()

        def decide() -> None:
            evidence, word = self.witnesses.ask(transaction_id), "commit" if commit else "abort"
            risk = evidence.risk(commit)
            if risk and not force:
                refuse(needs_force(word, risk))
            elif is_outdated(seen_version, evidence.version):
                refuse(_changed(transaction_id))
            else:
                # Kept for good, since a branch may turn up at any later time.
                decision = Decision(transaction_id, expires_ms=NEVER_MS, committed=commit)
                self.effects.write.decisions.append(decision)
                self.audit.record(actor, "resolve", transaction_id, word + ", forced" * bool(risk))
                self.effects.when_durable(resolved)

        def refuse(message: str) -> None:
            self._resolving.discard(transaction_id)
            done(limits.invalid(message).failure)

        def resolved() -> None:
            self._resolving.discard(transaction_id)
            for member in self.roster.members.values():
                member.in_doubt.pop(transaction_id, None)
                member.applied_unlogged.pop(transaction_id, None)
                for attachment in member.attachments:
                    if transaction_id in attachment.in_doubt:
                        del attachment.in_doubt[transaction_id]
                        self.recovery.answer(attachment, transaction_id)
            done(None)

        self.effects.find_transactions([transaction_id, *leaders], found)

    def _verdict(self, transaction_id: str, findings: Findings) -> Verdict:
        """MISSING also for a pruned transaction that some participant could have in doubt."""
        verdict = self.history.verdict(transaction_id, findings)
        members = self.roster.members.values()
        judged = (self.recovery.judge(member, transaction_id, verdict) for member in members)
        return Verdict.MISSING if Verdict.MISSING in judged else verdict

    def _objection(self, leaders: list[str], findings: Findings) -> str:
        """Why a transaction that used the writes of these cannot commit, or nothing."""
        in_doubt = {t for member in self.roster.members.values() for t in member.all_in_doubt()}
        for leader in leaders:
            verdict = self._verdict(leader, findings)
            if verdict is Verdict.ABORTED:
                return f"used the writes of {leader}, which has aborted. It can only abort too."
            if verdict is Verdict.MISSING and leader in in_doubt:
                return f"used the writes of {leader}, which is in doubt. Resolve that one first."
        return ""

    def clear_heuristic(
        self,
        transaction_id: str,
        done: Done,
        actor: Actor = UNKNOWN_ACTOR,
        *,
        seen_version: str = "",
    ) -> None:
        heuristics = self.confirmations.heuristics
        found = [h for h in heuristics if h.transaction_id == transaction_id]
        if not found:
            raise limits.invalid(f"{transaction_id[:64]!r} has no heuristic outcome.")
        if is_outdated(seen_version, self.witnesses.ask(transaction_id).version):
            raise limits.invalid(_changed(transaction_id))
        for heuristic in found:
            del heuristics[heuristic]
        self.effects.write.cleared_heuristics.append(transaction_id)
        self.audit.record(actor, "clear", transaction_id, ", ".join(h.participant for h in found))
        self.effects.when_durable(lambda: done(None))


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
