"""Which store rightly holds each name. Any other is quarantined, and takes no work (rule 15)."""

import shlex
from dataclasses import dataclass, field

from msgspec.structs import replace

from coordinator.core.base.effects import ProtocolViolation
from coordinator.core.base.part import Part
from coordinator.core.base.records import Registration
from coordinator.core.base.settings import MAX_ATTACHMENTS_PER_NAME
from coordinator.core.participants.registry import (
    Attachment,
    ParticipantRecord,
    Participants,
    spell,
)
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import ids


@dataclass
class Identities(Part):
    participants: Participants
    # For the next write.
    _changed: dict[str, Registration] = field(default_factory=dict)

    def position_of(self, hello: wire.Hello) -> int:
        """The furthest that this store is known to have come."""
        participant = self.participants.records.get(hello.name)
        known = participant and participant.registration
        return known.position if known and known.store_id == hello.store_id else 0

    def check_room(self, hello: wire.Hello) -> None:
        """Strangers are counted apart, so that they cannot take the holder's room."""
        if (participant := self.participants.records.get(hello.name)) is None:
            return
        rivals = participant.quarantined
        if participant.registration and participant.registration.store_id == hello.store_id:
            rivals = [a for a in rivals if a.hello.store_id == hello.store_id]
        if len(participant.attachments) + len(rivals) >= MAX_ATTACHMENTS_PER_NAME:
            raise ProtocolViolation(f"A name takes at most {MAX_ATTACHMENTS_PER_NAME} processes.")

    def keep_epochs(self, hello: wire.Hello) -> None:
        named = [*map(ids.epoch_of, hello.prepared), hello.log.epoch_id]
        self.history.keep_for(hello.name, named, more_follow=hello.applied_count > 0)

    def vet(self, attachment: Attachment) -> None:
        """Quarantines a new attachment if its store may not hold the name."""
        participant, hello = attachment.participant, attachment.hello
        self.history.witness(hello.log)
        if cause := self.objection(hello, attachment.position):
            attachment.quarantine = (
                f'Participant "{participant.name}" is quarantined: {cause}. If that is intended, '
                f"run: txcoord participants accept {shlex.quote(participant.name)}"
            )
            attachment.in_doubt = dict.fromkeys(hello.prepared)
            participant.quarantined.append(attachment)

    def objection(self, hello: wire.Hello, position: int) -> str:
        """Why this store may not hold its name, or nothing."""
        participant = self.participants.records.get(hello.name)
        registration = None if participant is None else participant.registration
        is_new = registration is None or registration.store_id != hello.store_id
        if is_new and (flaw := self._flaw_in_origins(hello)):
            return f"its keys were copied from {flaw}, so it may lack committed changes"
        if registration is not None:
            if registration.retired:
                return "an operator retired it, and its commits may have been made up for by hand"
            if registration.store_id != hello.store_id and hello.shared and not hello.log.log_id:
                return (
                    f"the name belongs to store {registration.store_id}, not {hello.store_id}, "
                    "whose txcoord tables are new (another database, a name that is taken, or a "
                    "migration that dropped them, as Alembic's does without `include_name`)"
                )
            if registration.store_id != hello.store_id:
                return (
                    f"the name belongs to store {registration.store_id}, not {hello.store_id} "
                    "(a wiped volume, the wrong folder, or a name that is taken)"
                )
            if position < registration.position:
                return "its store is an older copy, and may have lost committed changes"
            if registration.accepted_mark == spell(hello.log) or self._is_vouched_for(hello):
                return ""
        elif miscount := self.participants.miscount(hello.name):
            return (
                f"{miscount}, so its keys are in other stores (to change the count, repartition "
                "the stores, retire the old names, and start it again)"
            )
        if hello.log.log_id not in ("", self.history.log_id):
            return (
                f"its store belongs to log {hello.log.log_id}, not {self.history.log_id} "
                "(a wiped log, or the wrong coordinator address)"
            )
        if self.history.is_behind(hello.log):
            return "the coordinator's log is an older copy, and may have lost decisions"
        return ""

    def _flaw_in_origins(self, hello: wire.Hello) -> str:
        """A new identity must not carry past the quarantine what the old one could not."""
        for origin in hello.origins:
            participant = self.participants.records.get(origin.name)
            known = participant and participant.registration
            if not known or known.store_id != origin.store_id:
                return f'a store that this log does not know as "{origin.name}"'
            if origin.position < known.position:
                return f'an older copy of "{origin.name}"'
        return ""

    def _is_vouched_for(self, hello: wire.Hello) -> bool:
        """Whether a replica of this store is attached, so that the mark is merely stale.

        A replica that was frozen may store a mark from before a restore when it thaws. A mark of
        some third log is another matter: that may be a clone of the database.
        """
        participant = self.participants.records[hello.name]
        accepted_mark = participant.registration.accepted_mark if participant.registration else ""
        return (
            hello.shared
            and any(other.hello.shared for other in participant.attachments)
            and hello.log.log_id in (self.history.log_id, accepted_mark.partition("/")[0])
        )

    def register(self, attachment: Attachment) -> None:
        """Makes this store the holder of its name.

        Log writes are ordered, so this is durable before any commit that involves the store.
        """
        participant, hello = attachment.participant, attachment.hello
        mark = spell(hello.log) if attachment.quarantine else ""
        replaced_ms = -1
        if old := participant.registration:
            is_same = old.store_id == hello.store_id and old.position <= attachment.position
            # No transaction that has committed is stamped later than now.
            replaced_ms = old.replaced_ms if is_same else self.clock.elapsed_ms
        participant.registration = Registration(
            participant.name, hello.store_id, attachment.position, mark, replaced_ms=replaced_ms
        )
        self._changed[participant.name] = participant.registration
        self.keep_epochs(hello)
        self.effects.write_is_due = True

    def retire(self, participant: ParticipantRecord) -> None:
        registration = participant.registration or Registration(participant.name, "")
        participant.registration = self._changed[participant.name] = replace(
            registration, retired=True
        )
        participant.quarantined, participant.in_doubt = [], {}
        self.effects.write_is_due = True

    def note_position(self, participant: ParticipantRecord, position: int) -> None:
        registration = participant.registration
        if registration is not None and position > registration.position:
            registration.position = min(position, 1 << 62)
            self._changed[registration.name] = registration

    def take_changes(self) -> list[Registration]:
        changed, self._changed = self._changed, {}
        return [replace(registration) for registration in changed.values()]
