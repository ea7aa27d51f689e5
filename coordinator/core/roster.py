"""Participants, their attachments, and which store rightly holds each name (rule 15)."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from coordinator.core.effects import Effects, ProtocolViolation
from coordinator.core.history import History
from coordinator.core.records import Registration
from coordinator.core.settings import MAX_ATTACHMENTS_PER_NAME, MAX_PARTICIPANTS, Settings
from coordinator.core.versions import version_of
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import ids, limits
from txcoord.wire.failures import Refused, reasons


@dataclass(eq=False, slots=True)
class Attachment:
    """One participant stream, from its Hello on."""

    peer: int
    member: "Member"
    hello: wire.Hello
    # The store's position when it said hello.
    position: int
    methods: dict[str, wire.Method]
    quarantine: str = ""
    accepted: bool = False
    leaving: bool = False
    # Commits that its Hello promised to acknowledge, and that have yet to come.
    unreported: int = 0
    # Prepared branches for which the log has no decision to give.
    in_doubt: dict[str, None] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Member:
    """A participant, attached or not."""

    name: str
    registration: Registration | None = None
    attachments: list[Attachment] = field(default_factory=list)
    # Stores that ask for this name, newest last. The last one outlives its stream while the name
    # has no holder attached, so that an operator can accept a process that has exited.
    quarantined: list[Attachment] = field(default_factory=list)
    # Work that waits for an attachment, to be started in order.
    parked: dict[object, Callable[[], None]] = field(default_factory=dict)
    # Branches, unconfirmed commits and calls outside transactions.
    load: int = 0
    # What its last attachment left in doubt.
    in_doubt: dict[str, None] = field(default_factory=dict)
    # Commits that it holds evidence of, and whose history the log lacks.
    applied_unlogged: dict[str, None] = field(default_factory=dict)
    # From its last Hello: whose writes its prepared branches used.
    dependencies: Sequence[wire.Dependency] = ()
    turn: int = 0
    # Some attachment says so. Replicas share a database, so it holds for an older one too.
    prepare_frees_locks: bool = False

    @property
    def is_retired(self) -> bool:
        return self.registration is not None and self.registration.retired

    def may_have_forgotten(self, transaction_id: str) -> bool:
        """Whether its store may lack a commit of that time which the name has acknowledged."""
        known = self.registration
        return known is not None and ids.stamp_of(transaction_id) <= known.replaced_ms

    def all_in_doubt(self) -> list[str]:
        found = dict(self.in_doubt)
        for attachment in (*self.attachments, *self.quarantined):
            found.update(attachment.in_doubt)
        return list(found)

    def version(self, unconfirmed: int) -> str:
        """Covers all that `accept` and `retire` act on. Merely dialling again changes nothing."""
        known = self.registration
        asking = {(a.hello.store_id, a.position, _spell(a.hello.log)) for a in self.quarantined}
        holder = known and (known.store_id, known.retired)
        return version_of(holder, sorted(asking), unconfirmed, sorted(self.all_in_doubt()))

    def pick(self) -> Attachment | None:
        """An attachment for a new branch. Replicas take turns."""
        for _ in self.attachments:
            self.turn += 1
            attachment = self.attachments[self.turn % len(self.attachments)]
            if not attachment.leaving:
                return attachment
        return None

    def route(self, preferred: Attachment | None) -> Attachment | None:
        """An attachment that can finish a prepared branch."""
        if preferred is not None and preferred.accepted:
            return preferred
        return self.pick() or next(iter(self.attachments), None)

    def absence(self) -> str:
        if self.quarantined:
            return self.quarantined[-1].quarantine
        return f'Participant "{self.name}" is {"retired" if self.is_retired else "not attached"}.'


class Roster:
    def __init__(
        self,
        registrations: list[Registration],
        settings: Settings,
        effects: Effects,
        history: History,
    ) -> None:
        self._settings = settings
        self._effects = effects
        self._history = history
        self.members = {r.name: Member(r.name, r) for r in registrations}
        self.attachments: dict[int, Attachment] = {}
        self._changed: dict[str, Registration] = {}

    def known(self, name: str) -> Member:
        member = self.members.get(name)
        if member is None:
            limits.check_name(name, "participant name")
            raise Refused(
                reasons.REASON_UNKNOWN_PARTICIPANT,
                f'No participant named "{name}" has ever attached to this coordinator.',
            )
        return member

    def check_room(self, member: Member) -> None:
        if not member.attachments and member.is_retired:
            raise Refused(reasons.REASON_UNKNOWN_PARTICIPANT, member.absence())
        limit = self._settings.max_open_per_participant
        if member.load + len(member.parked) >= limit:
            raise Refused(
                reasons.REASON_OVERLOADED,
                f'Participant "{member.name}" is at the limit of {limit:,} open transactions '
                "(--max-open-per-participant).",
            )

    def greet(self, peer: int, hello: wire.Hello, position: int) -> Attachment:
        """Makes the attachment, with `quarantine` set if its store may not hold the name."""
        _check(hello, position)
        member = self.members.get(hello.name)
        if member is None:
            if len(self.members) >= MAX_PARTICIPANTS:
                raise ProtocolViolation(f"The limit of {MAX_PARTICIPANTS:,} names is reached.")
            member = self.members[hello.name] = Member(hello.name)
        # Counted apart, so that strangers cannot take the holder's room.
        is_holder = member.registration and member.registration.store_id == hello.store_id
        rivals = [
            a for a in member.quarantined if not is_holder or a.hello.store_id == hello.store_id
        ]
        if len(member.attachments) + len(rivals) >= MAX_ATTACHMENTS_PER_NAME:
            raise ProtocolViolation(f"A name takes at most {MAX_ATTACHMENTS_PER_NAME} processes.")
        methods = {method.name: method for method in hello.methods}
        attachment = self.attachments[peer] = Attachment(peer, member, hello, position, methods)
        member.quarantined = [a for a in member.quarantined if a.peer in self.attachments]
        self._history.witness(hello.log)
        if cause := self.objection(hello, position):
            attachment.quarantine = (
                f'Participant "{member.name}" is quarantined: {cause}. If that is intended, run: '
                f"txcoord participants accept {shlex.quote(member.name)}"
            )
            attachment.in_doubt = dict.fromkeys(hello.prepared)
            member.quarantined.append(attachment)
        return attachment

    def objection(self, hello: wire.Hello, position: int) -> str:
        """Why this store may not hold its name, or nothing."""
        member = self.members.get(hello.name)
        registration = None if member is None else member.registration
        if registration is not None:
            if registration.retired:
                return "an operator retired it, and its commits may have been made up for by hand"
            if registration.store_id != hello.store_id:
                return (
                    f"the name belongs to store {registration.store_id}, not {hello.store_id} "
                    "(a wiped volume, the wrong folder, or a name that is taken)"
                )
            if position < registration.position:
                return "its store is an older copy, and may have lost committed changes"
            if registration.accepted_mark == _spell(hello.log) or self._is_vouched_for(hello):
                return ""
        if hello.log.log_id not in ("", self._history.log_id):
            return (
                f"its store belongs to log {hello.log.log_id}, not {self._history.log_id} "
                "(a wiped log, or the wrong coordinator address)"
            )
        if self._history.is_behind(hello.log):
            return "the coordinator's log is an older copy, and may have lost decisions"
        return ""

    def _is_vouched_for(self, hello: wire.Hello) -> bool:
        """Whether a replica of this store is attached, so that the mark is merely stale.

        A replica that was frozen may store a mark from before a restore when it thaws. A mark of
        some third log is another matter: that may be a clone of the database.
        """
        member = self.members[hello.name]
        accepted_mark = member.registration.accepted_mark if member.registration else ""
        return (
            hello.shared
            and any(other.hello.shared for other in member.attachments)
            and hello.log.log_id in (self._history.log_id, accepted_mark.partition("/")[0])
        )

    def register(self, attachment: Attachment) -> None:
        """Makes this store the holder of its name.

        Log writes are ordered, so this is durable before any commit that involves the store.
        """
        member, hello = attachment.member, attachment.hello
        mark = _spell(hello.log) if attachment.quarantine else ""
        replaced_ms = -1
        if old := member.registration:
            is_same = old.store_id == hello.store_id and old.position <= attachment.position
            replaced_ms = old.replaced_ms if is_same else self._history.stamp_ms
        member.registration = Registration(
            member.name, hello.store_id, attachment.position, mark, replaced_ms=replaced_ms
        )
        self._changed[member.name] = member.registration
        self._effects.write_is_due = True

    def retire(self, member: Member) -> None:
        registration = member.registration or Registration(member.name, "")
        member.registration = self._changed[member.name] = replace(registration, retired=True)
        member.quarantined, member.in_doubt = [], {}
        self._effects.write_is_due = True

    def admit(self, attachment: Attachment) -> None:
        member = attachment.member
        if member.registration is None:
            self.register(attachment)
        attachment.accepted = True
        attachment.unreported = attachment.hello.applied_count
        attachment.quarantine = ""
        attachment.in_doubt = {}
        member.in_doubt = {}
        member.dependencies = attachment.hello.dependencies
        member.quarantined = [a for a in member.quarantined if a is not attachment]
        member.attachments.append(attachment)
        member.prepare_frees_locks = any(a.hello.prepare_frees_locks for a in member.attachments)
        self.advance(attachment, attachment.position)
        welcome = wire.Welcome(
            log=wire.LogMark(
                log_id=self._history.log_id,
                epoch_id=self._history.epoch.epoch_id,
                position=self._history.epoch.position,
            ),
            ping_interval_ms=round(self._settings.ping_interval_s * 1000),
            relaxed=self._settings.dev,
        )
        self._effects.messages[attachment.peer].append(wire.ToParticipant(welcome=welcome))
        self._effects.notice("info", "participant attached", participant=member.name)

    def remove(self, attachment: Attachment) -> None:
        member = attachment.member
        del self.attachments[attachment.peer]
        if attachment.accepted:
            attachment.accepted = False
            member.attachments.remove(attachment)
            member.in_doubt = {} if member.attachments else attachment.in_doubt
            self._effects.notice("info", "participant detached", participant=member.name)
        elif member.attachments or len(member.quarantined) > 1:
            member.quarantined.remove(attachment)

    def advance(self, attachment: Attachment, position: int) -> None:
        if attachment.accepted:
            self.note_position(attachment.member, position)

    def note_position(self, member: Member, position: int) -> None:
        registration = member.registration
        if registration is not None and position > registration.position:
            registration.position = min(position, 1 << 62)
            self._changed[registration.name] = registration

    def take_changes(self) -> list[Registration]:
        changed, self._changed = self._changed, {}
        return [replace(registration) for registration in changed.values()]


def _spell(mark: wire.LogMark) -> str:
    return f"{mark.log_id}/{mark.epoch_id}/{mark.position}"


def _check(hello: wire.Hello, position: int) -> None:
    limits.check_name(hello.name, "participant name")
    limits.check_name(hello.store_id, "store id")
    limits.check_name(_spell(hello.log), "log mark")
    if position > 1 << 62:
        raise ProtocolViolation("The position is out of range.")
    if len(hello.methods) > limits.MAX_METHODS:
        raise ProtocolViolation(f"A participant has at most {limits.MAX_METHODS:,} methods.")
    for method in hello.methods:
        limits.check_name(method.name, "method name")
        if not wire.TRANSACTION_OPTION_CREATE <= method.option <= max(_OPTIONS):
            raise ProtocolViolation(f'Method "{method.name}" has no transaction option.')


_OPTIONS = wire.TransactionOption.values()
