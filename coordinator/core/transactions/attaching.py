"""A participant's stream, from Hello to its end. Only an accepted one is heard (rules 11, 15)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from coordinator.core.base.effects import ProtocolViolation
from coordinator.core.base.principals import Principal
from coordinator.core.participants.identity import Identities
from coordinator.core.participants.registry import Attachment, ParticipantRecord
from coordinator.core.participants.turned_away import TurnedAway
from coordinator.core.transactions.deadlocks import Deadlocks
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.forwarding import Forwarding
from coordinator.core.transactions.recovery import Recovery
from coordinator.core.transactions.standalone import StandaloneCalls
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.failures import Refused
from txcoord.wire.partitions import covers


class Impostor(ProtocolViolation):
    """A participant gave a name that is not its token's."""


@dataclass
class Attaching(TransactionPart):
    identities: Identities
    turned_away: TurnedAway
    standalone: StandaloneCalls
    forwarding: Forwarding
    deadlocks: Deadlocks
    recovery: Recovery
    # For each kind of message but Hello.
    handlers: dict[str, Callable[[Attachment, Any], None]]
    # By peer: a batch whose Hello waits for the log.
    held: dict[int, wire.AttachRequest] = field(default_factory=dict)
    # Names whose accept is on its way to the log.
    accepting: set[str] = field(default_factory=set)
    # Names for which the log keeps this epoch. No other is welcomed, as its store would save it.
    expected: set[str] = field(default_factory=set)

    def on_batch(self, peer: int, batch: wire.AttachRequest, who: Principal) -> None:
        greetings = (message.hello for message in batch.messages if message.HasField("hello"))
        if peer not in self.participants.attachments and (hello := next(greetings, None)):
            self.held[peer] = batch
            self.effects.after_fence(partial(self._judge, peer, batch, who, hello))
        else:
            self._deliver(peer, batch, who)

    def _judge(
        self, peer: int, batch: wire.AttachRequest, who: Principal, hello: wire.Hello
    ) -> None:
        if hello.name in self.accepting:
            self.effects.after_write(partial(self._judge, peer, batch, who, hello))
        elif self.held.get(peer) is batch:
            del self.held[peer]
            self._deliver(peer, batch, who)

    def _deliver(self, peer: int, batch: wire.AttachRequest, who: Principal) -> None:
        try:
            if (attachment := self.participants.attachments.get(peer)) and attachment.accepted:
                self.identities.note_position(attachment.participant, batch.position)
            for message in batch.messages:
                kind = message.WhichOneof("kind")
                attachment = self.participants.attachments.get(peer)
                if kind is None:
                    continue
                if kind == "hello":
                    if attachment is not None:
                        raise ProtocolViolation("Hello came twice.")
                    self._on_hello(peer, message.hello, batch, who)
                    if peer in self.held:
                        return
                elif attachment is None or not attachment.accepted:
                    raise ProtocolViolation("Send Hello first, and wait for Welcome.")
                else:
                    self.handlers[kind](attachment, getattr(message, kind))
        except Impostor as refusal:
            self.hang_up(peer, str(refusal), denied=True)
        except (ProtocolViolation, Refused) as violation:
            self.effects.notice("warning", "participant broke the protocol", cause=str(violation))
            self.hang_up(peer, str(violation))

    def _on_hello(
        self, peer: int, hello: wire.Hello, batch: wire.AttachRequest, who: Principal
    ) -> None:
        if who.identity and not covers(who.identity, hello.name):
            raise Impostor(f'The token is for participant "{who.identity}", not this one.')
        self.turned_away.forget(hello.name)
        position, reached = batch.position, self.identities.position_of(hello)
        if (hello.shared or hello.rereads) and reached > position:
            # Only a position that was known before the store was read proves an older copy.
            if not hello.known_position or (position >= hello.known_position and not hello.shared):
                self.hang_up(peer, "Its position is read again.", reached)
                return
            if position >= hello.known_position:
                position = reached
        # Checked first: `welcome` replaces other attachments, and may run for an operator.
        for transaction_id in hello.prepared:
            if transaction_id not in self.transactions.open:
                self.recovery.check_stamp(transaction_id)
        self.identities.check_room(hello)
        attachment = self.participants.greet(peer, hello, position)
        attachment.who = who
        if not self.identities.objection(hello, position):
            self.identities.keep_epochs(hello)
            if hello.name not in self.expected:
                del self.participants.attachments[peer]
                self.held[peer] = batch
                self.effects.after_write(partial(self.expected.add, hello.name))
                self.effects.after_write(partial(self._judge, peer, batch, who, hello))
                return
        self.identities.vet(attachment)
        if not attachment.quarantine:
            self.welcome(attachment)
        elif self.settings.dev and not attachment.participant.attachments:
            self.identities.register(attachment)
            self.welcome(attachment)
        else:
            quarantine = wire.Quarantine(message=attachment.quarantine)
            self.effects.send(peer, wire.ToParticipant(quarantine=quarantine))
            self.effects.notice("error", attachment.quarantine, participant=hello.name)

    def accept(self, participant: ParticipantRecord) -> None:
        """Gives the name to the store in quarantine, and lets it in once the log says so.

        A store writes when it is welcomed. Were the accept then lost, an older copy could have
        caught up with the position that gave it away.
        """

        def let_in() -> None:
            self.accepting.remove(participant.name)
            candidates, participant.quarantined = participant.quarantined, []
            for candidate in candidates:
                if candidate.peer in self.participants.attachments:
                    self.welcome(candidate)

        self.accepting.add(participant.name)
        self.identities.register(participant.quarantined[-1])
        self.effects.after_write(let_in)

    def welcome(self, attachment: Attachment) -> None:
        participant = attachment.participant
        for other in list(participant.attachments):
            if not (other.hello.shared and attachment.hello.shared):
                self.hang_up(other.peer, "Another process attached with this store.")
        if participant.registration is None:
            self.identities.register(attachment)
        self.identities.note_position(participant, attachment.position)
        self.participants.admit(attachment)
        log_id, epoch = self.history.log_id, self.history.epoch
        welcome = wire.Welcome(
            log=wire.LogMark(log_id=log_id, epoch_id=epoch.epoch_id, position=epoch.position),
            ping_interval_ms=round(self.settings.ping_interval_s * 1000),
            relaxed=self.settings.dev,
            takes_follow_ups=True,
            key=attachment.key,
        )
        self.effects.send(attachment.peer, wire.ToParticipant(welcome=welcome))
        self.confirmations.resend(participant)
        self.recovery.on_welcome(attachment)
        # Decisions go first, so that parked work does not wait on locks that they free.
        self.confirmations.flush()
        for key in list(participant.parked):
            if resume := participant.parked.pop(key, None):
                resume()

    def hang_up(self, peer: int, message: str, position: int = 0, denied: bool = False) -> None:
        self.on_detach(peer)
        goodbye = wire.Goodbye(message=message, position=position, denied=denied)
        self.effects.send(peer, wire.ToParticipant(goodbye=goodbye))
        self.effects.out.hangups.append(peer)

    def on_detach(self, peer: int) -> None:
        self.held.pop(peer, None)
        attachment = self.participants.attachments.get(peer)
        if attachment is None:
            return
        self.participants.remove(attachment)
        self.deadlocks.on_detach(attachment)
        self.transactions.abort_branches_on(attachment)
        self.standalone.fail_calls_on(attachment)
        self.forwarding.on_detach(attachment)
        self.confirmations.resend(attachment.participant)
