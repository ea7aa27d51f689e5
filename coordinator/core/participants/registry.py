"""The participants, and the streams by which their processes are attached."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from coordinator.core.base.effects import ProtocolViolation
from coordinator.core.base.history import Verdict
from coordinator.core.base.part import Base, Part
from coordinator.core.base.principals import ANONYMOUS, Principal
from coordinator.core.base.records import Registration
from coordinator.core.base.settings import MAX_PARTICIPANTS
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import ids, limits
from txcoord.wire.failures import Refused, reasons
from txcoord.wire.partitions import Layout, layout_of

_LAST_OPTION = max(wire.TransactionOption.values())
# More than a process has connections, and so branches that hold locks in its database.
_LAST_ABORTS = 256


@dataclass(eq=False, slots=True)
class Attachment:
    """One participant stream, from its Hello on."""

    peer: int
    participant: "ParticipantRecord"
    hello: wire.Hello
    # The store's position when it said hello.
    position: int
    methods: dict[str, wire.Method]
    who: Principal = ANONYMOUS
    quarantine: str = ""
    accepted: bool = False
    # A secret that only its process is given, once it is accepted.
    key: str = field(default="", repr=False)
    leaving: bool = False
    last_turn: int = 0
    # Of requests that other replicas may relay to it.
    kinds: frozenset[str] = frozenset()
    # Commits that its Hello promised to acknowledge, and that have yet to come.
    unreported: int = 0
    # Prepared branches for which the log has no decision to give.
    in_doubt: dict[str, None] = field(default_factory=dict)
    # Only on a shared store. If its host has vanished, they never arrived, and no rescan would
    # find the branches that had not prepared.
    last_aborts: deque[str] = field(default_factory=lambda: deque(maxlen=_LAST_ABORTS))

    def on_serves(self, serves: wire.Serves) -> None:
        self.kinds = _kinds(serves)


def in_processes(attachments: Sequence[Attachment], processes: Sequence[str]) -> list[Attachment]:
    """Those in the first of the processes that has any."""
    for process_id in filter(None, processes):
        if found := [a for a in attachments if a.hello.process_id == process_id]:
            return found
    return []


@dataclass(eq=False, slots=True)
class ParticipantRecord:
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
    # When a transaction with a branch there last committed.
    committed_s: float | None = None
    # What its last attachment left in doubt.
    in_doubt: dict[str, None] = field(default_factory=dict)
    # Commits that it holds evidence of, and whose history the log lacks.
    applied_unlogged: dict[str, None] = field(default_factory=dict)
    # From its last Hello: whose writes its prepared branches used.
    dependencies: Sequence[wire.Dependency] = ()
    turn: int = 0
    # The last that a transaction aborted for, since its branch was on a replica that lacks it.
    missed_method: str = ""
    # Some attachment says so. Replicas share a database, so it holds for an older one too.
    prepare_frees_locks: bool = False
    # Whether its store is a SQL database. Assumed, until it has attached in this epoch.
    may_be_sql: bool = True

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

    def pick(
        self, methods: Sequence[str] = (), processes: Sequence[str] = (), open_ended: bool = False
    ) -> Attachment | None:
        """An attachment for a new branch. Replicas that suit it equally take turns."""
        attachment = self.offering(methods, processes, open_ended)
        if attachment is not None:
            self.pass_turn(attachment)
        return attachment

    def offering(
        self, methods: Sequence[str], processes: Sequence[str] = (), open_ended: bool = False
    ) -> Attachment | None:
        """Whom `pick` would give. It lacks one of the methods only if every replica does.

        `processes` are preferred, the first most. An open-ended branch may get any work later.
        """
        if len(self.attachments) == 1:
            return None if self.attachments[0].leaving else self.attachments[0]
        able = [a for a in self.attachments if not a.leaving]
        if len(able) > 1:
            able = [a for a in able if all(name in a.methods for name in methods)] or able
            able = in_processes(able, processes) or able
            if open_ended:
                able = [a for a in able if a.kinds] or able
                able = [a for a in able if self.missed_method in a.methods] or able
        return min(able, key=lambda a: a.last_turn, default=None)

    def pass_turn(self, attachment: Attachment) -> None:
        attachment.last_turn = self.turn = self.turn + 1

    def route(self, preferred: Attachment | None) -> Attachment | None:
        """An attachment that can finish a prepared branch."""
        if preferred is not None and preferred.accepted:
            return preferred
        return self.pick() or next(iter(self.attachments), None)

    def absence(self) -> str:
        if self.quarantined:
            return self.quarantined[-1].quarantine
        return f'Participant "{self.name}" is {"retired" if self.is_retired else "not attached"}.'


class Participants(Part):
    def __init__(self, base: Base, registrations: list[Registration]) -> None:
        super().__init__(base)
        self.records = {r.name: ParticipantRecord(r.name, r) for r in registrations}
        self.attachments: dict[int, Attachment] = {}
        # Those that are accepted.
        self.by_key: dict[str, Attachment] = {}
        # By group, each count of partitions that it has had.
        self._sizes: dict[str, set[int]] = {}
        for name in self.records:
            self._note_layout(name)

    def _note_layout(self, name: str) -> None:
        group, size = layout_of(name)
        if size:
            self._sizes.setdefault(group, set()).add(size)

    def miscount(self, name: str) -> str:
        """Says so if its group is spread in another way, and not in this one."""
        asked = layout_of(name)
        layouts = [Layout(asked.group, n) for n in (0, *sorted(self._sizes.get(asked.group, ())))]
        in_use = [layout for layout in layouts if any(map(self._is_held, layout.names()))]
        if not in_use or asked in in_use:
            return ""
        wrong = f"not {asked.size}" if asked.size else "and is no single participant"
        return f'"{asked.group}" has {" or ".join(map(str, in_use))}, {wrong}'

    def _is_held(self, name: str) -> bool:
        record = self.records.get(name)
        return record is not None and record.registration is not None and not record.is_retired

    def check_count(self, name: str) -> None:
        """A caller with another count of partitions must not wait for one that never comes."""
        if not self._is_held(name) and (miscount := self.miscount(name)):
            raise Refused(
                reasons.REASON_UNKNOWN_PARTICIPANT,
                f'Cannot call "{name}": {miscount}. Give its callers and its participants the '
                "same Partitions.",
            )

    def known(self, name: str) -> ParticipantRecord:
        participant = self.records.get(name)
        if participant is None:
            limits.check_name(name, "participant name")
            self.check_count(name)
            raise Refused(
                reasons.REASON_UNKNOWN_PARTICIPANT,
                f'No participant named "{name}" has ever attached to this coordinator.',
            )
        return participant

    def check_room(self, participant: ParticipantRecord) -> None:
        if not participant.attachments:
            self.check_count(participant.name)
            if participant.is_retired:
                raise Refused(reasons.REASON_UNKNOWN_PARTICIPANT, participant.absence())
        limit = self.settings.max_open_per_participant
        if participant.load + len(participant.parked) >= limit:
            raise Refused(
                reasons.REASON_OVERLOADED,
                f'Participant "{participant.name}" is at the limit of {limit:,} open transactions '
                "(--max-open-per-participant).",
            )

    def verdict_at(self, name: str, transaction_id: str, verdict: Verdict) -> Verdict:
        """What the log's verdict means for a branch that is prepared there (rules 4, 5 and 13).

        Never PRUNED. MISSING leaves the branch in doubt.
        """
        if verdict is not Verdict.PRUNED:
            return verdict
        # A commit is pruned only once every writer has acknowledged it, so this was an abort,
        # unless the store that acknowledged it has since been replaced.
        is_replaced = name in self.records and self.records[name].may_have_forgotten(transaction_id)
        if is_replaced and not self.history.recent_abort(transaction_id):
            return Verdict.MISSING
        return Verdict.ABORTED

    def doubters(self, transaction_id: str, verdict: Verdict) -> list[str]:
        """Those at which a prepared branch of it would be in doubt."""
        return [
            name
            for name in self.records
            if self.verdict_at(name, transaction_id, verdict) is Verdict.MISSING
        ]

    def greet(self, peer: int, hello: wire.Hello, position: int) -> Attachment:
        """Makes the attachment, which takes no work until `admit`."""
        _check(hello, position)
        kinds = _kinds(hello.serves)
        participant = self.records.get(hello.name)
        if participant is None:
            if len(self.records) >= MAX_PARTICIPANTS:
                raise ProtocolViolation(f"The limit of {MAX_PARTICIPANTS:,} names is reached.")
            participant = self.records[hello.name] = ParticipantRecord(hello.name)
            self._note_layout(hello.name)
        methods = {method.name: method for method in hello.methods}
        attachment = self.attachments[peer] = Attachment(
            peer, participant, hello, position, methods, kinds=kinds
        )
        participant.quarantined = [a for a in participant.quarantined if a.peer in self.attachments]
        return attachment

    def admit(self, attachment: Attachment) -> None:
        participant = attachment.participant
        attachment.accepted = True
        attachment.key = ids.new_ticket(self.random)
        self.by_key[attachment.key] = attachment
        attachment.unreported = attachment.hello.applied_count
        attachment.quarantine = ""
        attachment.in_doubt = {}
        participant.in_doubt = {}
        participant.dependencies = attachment.hello.dependencies
        participant.quarantined = [a for a in participant.quarantined if a is not attachment]
        participant.attachments.append(attachment)
        participant.may_be_sql = attachment.hello.shared
        participant.prepare_frees_locks = any(
            a.hello.prepare_frees_locks for a in participant.attachments
        )
        self.effects.notice("info", "participant attached", participant=participant.name)

    def remove(self, attachment: Attachment) -> None:
        participant = attachment.participant
        del self.attachments[attachment.peer]
        if attachment.accepted:
            attachment.accepted = False
            del self.by_key[attachment.key]
            participant.attachments.remove(attachment)
            participant.in_doubt = {} if participant.attachments else attachment.in_doubt
            self.effects.notice("info", "participant detached", participant=participant.name)
        elif participant.attachments or len(participant.quarantined) > 1:
            participant.quarantined.remove(attachment)


def check_store(hello: wire.Hello, position: int) -> None:
    """What the log may keep of a store."""
    limits.check_name(hello.name, "participant name")
    limits.check_name(hello.store_id, "store id")
    limits.check_name(spell(hello.log), "log mark")
    if position > 1 << 62:
        raise limits.invalid("The position is out of range.")


def _check(hello: wire.Hello, position: int) -> None:
    check_store(hello, position)
    if hello.process_id:
        limits.check_name(hello.process_id, "process id")
    for origin in hello.origins:
        limits.check_name(origin.name, "participant name")
    if len(hello.methods) > limits.MAX_METHODS:
        raise ProtocolViolation(f"A participant has at most {limits.MAX_METHODS:,} methods.")
    for method in hello.methods:
        limits.check_name(method.name, "method name")
        if not wire.TRANSACTION_OPTION_CREATE <= method.option <= _LAST_OPTION:
            raise ProtocolViolation(f'Method "{method.name}" has no transaction option.')


def _kinds(serves: wire.Serves) -> frozenset[str]:
    if len(serves.kinds) > limits.MAX_RELAY_KINDS:
        raise ProtocolViolation(f"A participant serves at most {limits.MAX_RELAY_KINDS} kinds.")
    for kind in serves.kinds:
        limits.check_name(kind, "kind of request")
    return frozenset(serves.kinds)


def spell(mark: wire.LogMark) -> str:
    return f"{mark.log_id}/{mark.epoch_id}/{mark.position}"
