"""Carries a request from the replica that got it to the one that has its transaction, and back.

The receiver joins with the request's ticket like anyone else, so rule 9 counts it as usual. An
entry outlives its transaction, since the answer may be the very error that aborted it.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.core.base.effects import ProtocolViolation
from coordinator.core.participants import methods
from coordinator.core.participants.registry import Attachment, ParticipantRecord
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.outcomes import Outcomes, too_late
from coordinator.core.transactions.routing import Router, home_of
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Failure, Refused, fail, reasons

MAX_REQUESTS = 20_000
MAX_BYTES = 256 << 20
MAX_BYTES_PER_PARTICIPANT = 64 << 20


class Forwarded(NamedTuple):
    transaction_id: str
    sender: Attachment
    # The sender's own.
    number: int
    receiver: Attachment
    size_bytes: int


@dataclass
class Forwarding(TransactionPart):
    outcomes: Outcomes
    router: Router
    open: dict[int, Forwarded] = field(default_factory=dict)
    _size_bytes: int = 0
    _counts: Counter[ParticipantRecord] = field(default_factory=Counter)
    _sizes_bytes: Counter[ParticipantRecord] = field(default_factory=Counter)

    def on_relay(self, sender: Attachment, relay: wire.Relay) -> None:
        transaction_id, participant = relay.transaction_id, sender.participant
        limits.check_transaction_id(transaction_id)
        limits.check_name(relay.kind, "kind of request")
        transaction = self.transactions.open.get(transaction_id)
        if transaction is None:
            ended = self.history.abort_as_told_to(participant.name, transaction_id)
            self._refuse(sender, relay.number, ended or too_late(transaction_id))
            return
        if not transaction.tickets or relay.ticket not in transaction.tickets:
            raise ProtocolViolation(f"A relay that nobody asked for, in {transaction_id}.")
        size_bytes = len(relay.request)
        try:
            transaction.tickets.check(relay.ticket, participant.name)
            limits.check_relayed(size_bytes, "The request")
            self._check_room(participant, size_bytes)
        except Refused as refusal:
            self._refuse(sender, relay.number, self.outcomes.doom(transaction, refusal.failure))
            return
        receiver = home_of(transaction, sender, relay.kind)
        number = next(self.router.numbers)
        entry = Forwarded(transaction_id, sender, relay.number, receiver, size_bytes)
        self.open[number] = entry
        self._account(entry, 1)
        onward = wire.Relay(
            number=number,
            transaction_id=transaction_id,
            ticket=relay.ticket,
            kind=relay.kind,
            request=relay.request,
        )
        self.effects.send(receiver.peer, wire.ToParticipant(relay=onward))

    def _check_room(self, participant: ParticipantRecord, size_bytes: int) -> None:
        if (
            len(self.open) >= MAX_REQUESTS
            or self._size_bytes + size_bytes > MAX_BYTES
            or self._counts[participant] >= limits.MAX_RELAYS
            or self._sizes_bytes[participant] + size_bytes > MAX_BYTES_PER_PARTICIPANT
        ):
            message = f'Too much is on its way between replicas to relay for "{participant.name}".'
            raise Refused(reasons.REASON_OVERLOADED, message)

    def on_relayed(self, receiver: Attachment, relayed: wire.Relayed) -> None:
        entry = self.open.get(relayed.number)
        if entry is None or entry.receiver is not receiver:
            raise ProtocolViolation("An answer to no relayed request.")
        if relayed.HasField("failure"):
            self._fail(relayed.number, methods.reported(relayed.failure, receiver.participant.name))
            return
        try:
            limits.check_relayed(len(relayed.answer), "The answer")
        except Refused as refusal:
            self._fail(relayed.number, refusal.failure)
            return
        self._account(self.open.pop(relayed.number), -1)
        self._answer(entry.sender, wire.Relayed(number=entry.number, answer=relayed.answer))

    def on_detach(self, attachment: Attachment) -> None:
        message = f'A replica of "{attachment.participant.name}" was lost during a request.'
        for number, entry in list(self.open.items()):
            failure = fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, message)
            if entry.receiver is attachment:
                self._fail(number, failure)
            elif entry.sender is attachment:
                # The receiver still works on it, so it still counts.
                self._doom(entry, failure)

    def _fail(self, number: int, failure: Failure) -> None:
        entry = self.open.pop(number)
        self._account(entry, -1)
        self._refuse(entry.sender, entry.number, self._doom(entry, failure))

    def _doom(self, entry: Forwarded, failure: Failure) -> Failure:
        """Its caller gets no answer, so what the request did must not commit (rule 8)."""
        if transaction := self.transactions.open.get(entry.transaction_id):
            return self.outcomes.doom(transaction, failure)
        ended = self.history.abort_as_told_to(entry.sender.participant.name, entry.transaction_id)
        return ended or too_late(entry.transaction_id)

    def _refuse(self, sender: Attachment, number: int, failure: Failure) -> None:
        self._answer(sender, wire.Relayed(number=number, failure=failure))

    def _answer(self, sender: Attachment, relayed: wire.Relayed) -> None:
        if sender.accepted:
            self.effects.send(sender.peer, wire.ToParticipant(relayed=relayed))

    def _account(self, entry: Forwarded, sign: int) -> None:
        self._size_bytes += sign * entry.size_bytes
        self._counts[entry.sender.participant] += sign
        self._sizes_bytes[entry.sender.participant] += sign * entry.size_bytes
