"""Work that a participant says it cannot undo, such as a write to a MyISAM table."""

from dataclasses import dataclass
from functools import partial

from coordinator.core.base.history import Verdict
from coordinator.core.base.records import Heuristic
from coordinator.core.base.settings import MAX_HEURISTICS, MAX_LEFT_BEHIND_PER_PARTICIPANT
from coordinator.core.participants.registry import Attachment
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.external_effects import ExternalEffects
from coordinator.core.transactions.recovery import Recovery
from coordinator.core.transactions.transaction import Phase
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.failures import not_undone

_MAX_MESSAGE_BYTES = 300


@dataclass
class LeftBehind(TransactionPart):
    """A report that gets no answer is sent again."""

    external_effects: ExternalEffects
    recovery: Recovery

    def on_report(self, attachment: Attachment, report: wire.LeftBehind) -> None:
        name, transaction_id = attachment.participant.name, report.transaction_id
        message = report.message.encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        message = message or "It gave no reason."
        transaction = self.transactions.open.get(transaction_id)
        if transaction is None:
            judge = partial(self._judge, attachment, transaction_id, message)
            self.recovery.find(transaction_id, judge)
        elif report.local and transaction.may_name_branches and name not in transaction.branches:
            # The report has overtaken the caller, who will abort.
            self._record(attachment, transaction_id, message)
        elif name not in transaction.branches or transaction.phase is Phase.DECIDING:
            self._answer(attachment, transaction_id)
        else:
            self.external_effects.note_effect(transaction_id)
            self.transactions.abort(transaction, not_undone(name, message))
            self._record(attachment, transaction_id, message)

    def _judge(
        self, attachment: Attachment, transaction_id: str, message: str, verdict: Verdict
    ) -> None:
        if verdict is Verdict.COMMITTED or self.history.has_committed(transaction_id):
            self._answer(attachment, transaction_id)
        else:
            self._record(attachment, transaction_id, message)

    def _record(self, attachment: Attachment, transaction_id: str, message: str) -> None:
        name, heuristics = attachment.participant.name, self.confirmations.heuristics
        own = [h.transaction_id for h in heuristics if h.participant == name]
        if transaction_id not in own:
            if len(own) >= MAX_LEFT_BEHIND_PER_PARTICIPANT or len(heuristics) >= MAX_HEURISTICS:
                return
            self.external_effects.note_effect(transaction_id)
            self.confirmations.add_heuristic(Heuristic(transaction_id, name, False, message))
        self._answer(attachment, transaction_id)

    def _answer(self, attachment: Attachment, transaction_id: str) -> None:
        def send() -> None:
            if attachment.accepted:
                noted = wire.Noted(transaction_id=transaction_id)
                self.effects.send(attachment.peer, wire.ToParticipant(noted=noted))

        self.effects.after_write(send)
