"""The branches that an attached participant finds left over, or has applied (rules 12-14)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from coordinator.core.base.effects import ProtocolViolation
from coordinator.core.base.history import Verdict
from coordinator.core.base.records import Findings, Heuristic
from coordinator.core.base.settings import MAX_HEURISTICS
from coordinator.core.participants.registry import Attachment, ParticipantRecord
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.outcomes import Outcomes
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import ids, limits


@dataclass
class Recovery(TransactionPart):
    outcomes: Outcomes

    def on_welcome(self, attachment: Attachment) -> None:
        prepared: Sequence[str] = attachment.hello.prepared
        if len(attachment.participant.attachments) > 1:
            # A sibling's caller may be about to commit these. If not, the newcomer will ask again.
            prepared = [t for t in prepared if not self.outcomes.is_unheard_of(t)]
        self.on_inquiry(attachment, prepared, skip_pending=True)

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
            elif not (skip_pending and attachment.participant in confirmation.unacknowledged):
                self.confirmations.send_commit(attachment, transaction_id)

    def answer(self, attachment: Attachment, transaction_id: str) -> None:
        """Sends the log's decision on a prepared branch, if it has one."""
        self.find(transaction_id, partial(self._decide, attachment, transaction_id))

    def _decide(self, attachment: Attachment, transaction_id: str, verdict: Verdict) -> None:
        if not attachment.accepted:
            return
        verdict = self.participants.verdict_at(attachment.participant.name, transaction_id, verdict)
        if verdict is Verdict.COMMITTED:
            self.confirmations.send_commit(attachment, transaction_id)
        elif verdict is Verdict.ABORTED:
            decide = wire.Decide(transaction_ids=[transaction_id])
            self.effects.send(attachment.peer, wire.ToParticipant(decide=decide))
        elif transaction_id not in attachment.in_doubt:
            if not attachment.in_doubt:
                self.effects.notice(
                    "error",
                    "branches are in doubt, as this log lacks their history; see txcoord status",
                    participant=attachment.participant.name,
                )
            attachment.in_doubt[transaction_id] = None

    def on_acknowledge(self, attachment: Attachment, message: wire.Acknowledge) -> None:
        pending = self.confirmations.pending
        participant, vanished = attachment.participant, message.vanished
        if attachment.unreported and not vanished:
            attachment.unreported = max(0, attachment.unreported - len(message.transaction_ids))
            named = map(ids.epoch_of, message.transaction_ids)
            self.history.keep_for(participant.name, named, more_follow=attachment.unreported > 0)
        for transaction_id in message.transaction_ids:
            if confirmation := pending.get(transaction_id):
                self.confirmations.acknowledge(confirmation, participant, vanished)
            elif not vanished and transaction_id not in self.transactions.open:
                self.find(transaction_id, partial(self._forget, attachment, transaction_id))
                # At once, as an operator's abort may be judged before the log has answered.
                if not self.history.holds_whole(transaction_id):
                    _keep_evidence(participant, transaction_id)

    def _forget(self, attachment: Attachment, transaction_id: str, verdict: Verdict) -> None:
        """Deals with evidence of a commit that the coordinator is not waiting for."""
        forget = partial(self.confirmations.send_forget, attachment, transaction_id)
        attachment.participant.applied_unlogged.pop(transaction_id, None)
        if verdict is Verdict.ABORTED:
            # Past the bound the participant keeps its evidence, and reports it again later.
            if len(self.confirmations.heuristics) >= MAX_HEURISTICS:
                return
            heuristic = Heuristic(transaction_id, attachment.participant.name, committed=False)
            self.confirmations.add_heuristic(heuristic)
            self.effects.after_write(forget)
        elif verdict is Verdict.MISSING:
            # With history missing, it is all that an operator has to go by.
            _keep_evidence(attachment.participant, transaction_id)
        else:
            forget()

    def check_stamp(self, transaction_id: str) -> None:
        limits.check_transaction_id(transaction_id)
        if self.history.is_from_the_future(transaction_id):
            raise ProtocolViolation(f"Transaction {transaction_id} never began.")

    def find(self, transaction_id: str, then: Callable[[Verdict], None]) -> None:
        self.check_stamp(transaction_id)
        self.outcomes.on_participant_question(transaction_id)

        def found(findings: Findings) -> None:
            then(self.history.verdict(transaction_id, findings))

        # Past the bound the question is dropped, and the participant asks again.
        if not self.effects.has_too_many_questions:
            self.effects.find(found, transaction_ids=[transaction_id])


def _keep_evidence(participant: ParticipantRecord, transaction_id: str) -> None:
    if len(participant.applied_unlogged) < limits.MAX_IDS_PER_MESSAGE:
        participant.applied_unlogged[transaction_id] = None
