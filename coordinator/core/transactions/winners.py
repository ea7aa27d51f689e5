"""Lets the victim of a deadlock wait for the transaction that beat it (rule 27)."""

from dataclasses import dataclass, field

from coordinator.core.base.effects import Caller, Unfenced
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.outcomes import Outcomes
from coordinator.core.transactions.transaction import Phase, Transaction
from txcoord.v1.coordinator_pb2 import GetOutcomeRequest
from txcoord.wire.failures import Refused


@dataclass
class Winners(TransactionPart):
    outcomes: Outcomes
    # The ids of each open winner's victims.
    _beaten: dict[Transaction, list[str]] = field(default_factory=dict)
    # By victim: the question that waits for its winner, once it has been asked.
    _questions: dict[str, tuple[Caller, GetOutcomeRequest] | None] = field(default_factory=dict)

    def note(self, winner: Transaction, victim: Transaction) -> bool:
        """Whether there was room. Those whom the victim had beaten wait for its winner too."""
        if len(self._questions) >= self.settings.max_open:
            return False
        self._questions[victim.id] = None
        self._beaten.setdefault(winner, []).extend([*self._beaten.pop(victim, ()), victim.id])
        return True

    def on_query(self, caller: Caller, query: GetOutcomeRequest) -> None:
        if query.after_winner and self._questions.get(query.transaction_id, ()) is None:
            self._questions[query.transaction_id] = caller, query
        else:
            self.outcomes.on_query(caller, query)

    def flush(self) -> None:
        if not self._beaten:
            return
        for winner in [winner for winner in self._beaten if winner.phase >= Phase.COMMITTED]:
            for victim_id in self._beaten.pop(winner):
                if question := self._questions.pop(victim_id):
                    self._answer(*question)

    def _answer(self, caller: Caller, query: GetOutcomeRequest) -> None:
        try:
            self.outcomes.on_query(caller, query)
        except Refused as refusal:
            self.effects.fail(caller, refusal.failure, Unfenced.NOT_DONE)
