"""Attaching and detaching, and the branches that a participant finds left over (rules 11-15)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from coordinator.core.confirmations import Confirmations
from coordinator.core.deadlocks import Deadlocks
from coordinator.core.deciding import Transactions
from coordinator.core.effects import Effects, ProtocolViolation
from coordinator.core.history import History, Verdict
from coordinator.core.outside import OutsideCalls
from coordinator.core.records import Findings, Heuristic
from coordinator.core.roster import Attachment, Member, Roster
from coordinator.core.settings import MAX_HEURISTICS, MAX_LOOKUPS, Settings
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import limits


@dataclass
class Recovery:
    settings: Settings
    effects: Effects
    history: History
    roster: Roster
    transactions: Transactions
    confirmations: Confirmations
    outside: OutsideCalls
    deadlocks: Deadlocks

    def on_hello(self, peer: int, hello: wire.Hello, position: int) -> None:
        if (hello.shared or hello.rereads) and (reached := self._position_of(hello)) > position:
            # Only a position that was known before the store was read proves an older copy.
            if not hello.known_position or (position >= hello.known_position and not hello.shared):
                self.hang_up(peer, "Its position is read again.", reached)
                return
            if position >= hello.known_position:
                position = reached
        # Checked first: `welcome` replaces other attachments, and may run for an operator.
        for transaction_id in hello.prepared:
            if transaction_id not in self.transactions.open:
                self._check_began(transaction_id)
        attachment = self.roster.greet(peer, hello, position)
        if not attachment.quarantine:
            self.welcome(attachment)
        elif self.settings.dev and not attachment.member.attachments:
            self.roster.register(attachment)
            self.welcome(attachment)
        else:
            quarantine = wire.Quarantine(message=attachment.quarantine)
            self.effects.messages[peer].append(wire.ToParticipant(quarantine=quarantine))
            self.effects.notice("error", attachment.quarantine, participant=hello.name)

    def _position_of(self, hello: wire.Hello) -> int:
        """The furthest that this store is known to have come."""
        member = self.roster.members.get(hello.name)
        known = member and member.registration
        return known.position if known and known.store_id == hello.store_id else 0

    def welcome(self, attachment: Attachment) -> None:
        member = attachment.member
        for other in list(member.attachments):
            if not (other.hello.shared and attachment.hello.shared):
                self.hang_up(other.peer, "Another process attached with this store.")
        self.roster.admit(attachment)
        self.confirmations.resend(member)
        self.on_inquiry(attachment, attachment.hello.prepared, skip_pending=True)
        # Decisions go first, so that parked work does not wait on locks that they free.
        self.confirmations.flush()
        for key in list(member.parked):
            if resume := member.parked.pop(key, None):
                resume()

    def hang_up(self, peer: int, message: str, position: int = 0, denied: bool = False) -> None:
        self.on_detach(peer)
        goodbye = wire.Goodbye(message=message, position=position, denied=denied)
        self.effects.messages[peer].append(wire.ToParticipant(goodbye=goodbye))
        self.effects.hangups.append(peer)

    def on_detach(self, peer: int) -> None:
        attachment = self.roster.attachments.get(peer)
        if attachment is None:
            return
        self.roster.remove(attachment)
        self.deadlocks.on_detach(attachment)
        self.transactions.abort_branches_on(attachment)
        self.outside.fail_calls_on(attachment)
        self.confirmations.resend(attachment.member)

    def on_inquiry(
        self, attachment: Attachment, transaction_ids: Sequence[str], skip_pending: bool = False
    ) -> None:
        asked = dict.fromkeys(transaction_ids)
        attachment.in_doubt = {t: None for t in attachment.in_doubt if t in asked}
        for transaction_id in asked:
            if transaction_id in self.transactions.open:
                continue
            if (confirmation := self.confirmations.pending.get(transaction_id)) is None:
                self.answer(attachment, transaction_id)
            elif not (skip_pending and attachment.member in confirmation.unacknowledged):
                self.confirmations.send_commit(attachment, transaction_id)

    def answer(self, attachment: Attachment, transaction_id: str) -> None:
        """Sends the log's decision on a prepared branch, if it has one."""
        self.find(transaction_id, partial(self._decide, attachment, transaction_id))

    def judge(self, member: Member | None, transaction_id: str, verdict: Verdict) -> Verdict:
        """What the log's verdict means for a branch that is still prepared. Never PRUNED."""
        if verdict is not Verdict.PRUNED:
            return verdict
        # A commit is pruned only once every writer has acknowledged it, so this was an abort,
        # unless the store that acknowledged it has since been replaced.
        is_replaced = member is not None and member.may_have_forgotten(transaction_id)
        if is_replaced and not self.history.recent_abort(transaction_id):
            return Verdict.MISSING
        return Verdict.ABORTED

    def _decide(self, attachment: Attachment, transaction_id: str, verdict: Verdict) -> None:
        if not attachment.accepted:
            return
        verdict = self.judge(attachment.member, transaction_id, verdict)
        if verdict is Verdict.COMMITTED:
            self.confirmations.send_commit(attachment, transaction_id)
        elif verdict is Verdict.ABORTED:
            decide = wire.Decide(transaction_ids=[transaction_id])
            self.effects.messages[attachment.peer].append(wire.ToParticipant(decide=decide))
        elif transaction_id not in attachment.in_doubt:
            if not attachment.in_doubt:
                self.effects.notice(
                    "error",
                    "branches are in doubt, as this log lacks their history; see txcoord status",
                    participant=attachment.member.name,
                )
            attachment.in_doubt[transaction_id] = None

    def on_acknowledge(self, attachment: Attachment, message: wire.Acknowledge) -> None:
        pending, member, vanished = self.confirmations.pending, attachment.member, message.vanished
        if not vanished:
            attachment.unreported = max(0, attachment.unreported - len(message.transaction_ids))
        for transaction_id in message.transaction_ids:
            if confirmation := pending.get(transaction_id):
                self.confirmations.acknowledge(confirmation, member, vanished)
            elif not vanished and transaction_id not in self.transactions.open:
                self.find(transaction_id, partial(self._forget, attachment, transaction_id))
                # At once, as an operator's abort may be judged before the log has answered.
                if not self.history.holds_whole(transaction_id):
                    _keep_evidence(member, transaction_id)

    def _forget(self, attachment: Attachment, transaction_id: str, verdict: Verdict) -> None:
        """Deals with evidence of a commit that the coordinator is not waiting for."""
        forget = partial(self.confirmations.send_forget, attachment, transaction_id)
        attachment.member.applied_unlogged.pop(transaction_id, None)
        if verdict is Verdict.ABORTED:
            # Past the bound the participant keeps its evidence, and reports it again later.
            if len(self.confirmations.heuristics) >= MAX_HEURISTICS:
                return
            heuristic = Heuristic(transaction_id, attachment.member.name, committed=False)
            self.confirmations.add_heuristic(heuristic)
            self.effects.when_durable(forget)
        elif verdict is not Verdict.MISSING:
            forget()
        else:
            _keep_evidence(attachment.member, transaction_id)

    def _check_began(self, transaction_id: str) -> None:
        limits.check_transaction_id(transaction_id)
        if self.history.may_start(transaction_id) or self.history.is_from_the_future(
            transaction_id
        ):
            raise ProtocolViolation(f"Transaction {transaction_id} never began.")

    def find(self, transaction_id: str, then: Callable[[Verdict], None]) -> None:
        self._check_began(transaction_id)

        def found(findings: Findings) -> None:
            then(self.history.verdict(transaction_id, findings))

        # Past the bound the question is dropped, and the participant asks again.
        if len(self.effects.lookups.continuations) < MAX_LOOKUPS:
            self.effects.find_transaction(transaction_id, found)


def _keep_evidence(member: Member, transaction_id: str) -> None:
    """With history missing, it is all that an operator has to go by."""
    if len(member.applied_unlogged) < limits.MAX_IDS_PER_MESSAGE:
        member.applied_unlogged[transaction_id] = None
