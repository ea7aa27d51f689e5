"""Before sagas start: has an operation id started one already, and do they fit their methods?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from coordinator.core.base.records import Findings
from coordinator.core.base.settings import SAGA_CHECK_WAIT_S
from coordinator.core.participants import methods
from coordinator.core.participants.registry import Attachment, ParticipantRecord
from coordinator.core.sagas import stored
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.step import FUNCTION, Step
from coordinator.core.sagas.table import alias_of
from coordinator.core.sagas.timers import Timers
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.one_shots import find_listable
from txcoord.v1 import participant_pb2 as attach
from txcoord.wire import limits
from txcoord.wire.failures import Failure, Refused


@dataclass(eq=False, slots=True)
class Draft:
    """A saga that is to start."""

    saga: Saga
    size_bytes: int
    # The one that its operation id has started, if any. It is kept current until `Vetting.close`.
    earlier: Saga | None = None


@dataclass(eq=False, slots=True)
class Case:
    """Drafts that start together or not at all."""

    drafts: list[Draft]
    # Called once, unless the case is closed first.
    done: Callable[[Failure | None], None] | None
    # The numbers of the checks that participants have yet to answer.
    checks: list[int] = field(default_factory=list)


@dataclass
class Vetting(TransactionPart):
    timers: Timers
    # By alias. No draft waits for another: the first to start tells the rest.
    rivals: dict[str, dict[Draft, None]] = field(default_factory=dict)
    _checks: dict[int, tuple[Case, Attachment]] = field(default_factory=dict)
    _numbers: "count[int]" = field(default_factory=count)
    # Those that owe an answer are not asked, or one frozen process would slow every commit.
    _silent: set[Attachment] = field(default_factory=set)

    def open(self, case: Case) -> None:
        aliases = []
        for draft in case.drafts:
            if alias := alias_of(draft.saga):
                self.rivals.setdefault(alias, {})[draft] = None
                aliases.append(alias)
        if aliases:
            self.effects.find(partial(self._found, case), entry_names=aliases)
        else:
            self._check(case)

    def on_started(self, saga: Saga) -> None:
        for draft in self.rivals.get(alias_of(saga), ()):
            draft.earlier = saga

    def close(self, case: Case) -> None:
        self._stop_checking(case)
        case.done = None
        for draft in case.drafts:
            if alias := alias_of(draft.saga):
                del self.rivals[alias][draft]
                if not self.rivals[alias]:
                    del self.rivals[alias]

    def _found(self, case: Case, findings: Findings) -> None:
        for draft in case.drafts:
            if entry := findings.entries.get(alias_of(draft.saga)):
                draft.earlier = draft.earlier or stored.decode(entry.body)
        if case.done is not None:
            self._check(case)

    def _check(self, case: Case) -> None:
        try:
            calls = self._calls_to_check([d.saga for d in case.drafts if d.earlier is None])
        except Refused as refusal:
            self._end(case, refusal.failure)
            return
        for attachment, own in calls.items():
            number = next(self._numbers)
            self._checks[number] = (case, attachment)
            case.checks.append(number)
            check = attach.Check(number=number, calls=own)
            self.effects.send(attachment.peer, attach.ToParticipant(check=check))
        if calls:
            self.timers.set(case, SAGA_CHECK_WAIT_S, partial(self._give_up, case))
        else:
            self._end(case, None)

    def _calls_to_check(self, sagas: Sequence[Saga]) -> dict[Attachment, list[attach.CheckedCall]]:
        calls: dict[Attachment, list[attach.CheckedCall]] = {}
        for saga in sagas:
            for step in [saga.function] if saga.function else saga.steps:
                if step.wait is not None:
                    continue
                self.participants.check_count(step.participant)
                attachment = newest_for(self.participants.known(step.participant), step)
                if attachment is None:
                    continue
                learn(step, attachment)
                names = [step.method]
                if step.compensate:
                    names.append(find_listable(attachment, step.compensate).name)
                if attachment.hello.checks and attachment not in self._silent:
                    call = attach.CheckedCall(methods=names, arguments_json=step.arguments_json)
                    calls.setdefault(attachment, []).append(call)
        return calls

    def on_checked(self, attachment: Attachment, checked: attach.Checked) -> None:
        self._silent.discard(attachment)
        case, asked = self._checks.get(checked.number, (None, None))
        if case is None or asked is not attachment:
            return
        del self._checks[checked.number]
        case.checks.remove(checked.number)
        if checked.HasField("failure"):
            self._end(case, methods.reported(checked.failure, attachment.participant.name))
        elif not case.checks:
            self._end(case, None)

    def _give_up(self, case: Case) -> None:
        """A participant that does not answer is treated like one that is away."""
        late = (self._checks[number][1] for number in case.checks)
        self._silent = {a for a in (*self._silent, *late) if a.accepted}
        self._end(case, None)

    def _end(self, case: Case, failure: Failure | None) -> None:
        self._stop_checking(case)
        done, case.done = case.done, None
        if done is not None:
            done(failure)

    def _stop_checking(self, case: Case) -> None:
        self.timers.cancel(case)
        while case.checks:
            del self._checks[case.checks.pop()]


def newest_for(participant: ParticipantRecord, step: Step) -> Attachment | None:
    """The newest process that has the step's methods, as it knows the newest release. Else any."""
    present = [a for a in reversed(participant.attachments) if not a.leaving]
    names = (step.method, step.compensate or step.method)
    able = (a for a in present if all(name in a.methods for name in names))
    return next(able, present[0] if present else None)


def learn(step: Step, attachment: Attachment) -> None:
    """Fills in what the step's method declares. Raises Refused if it cannot be this step."""
    name = f"{step.participant}.{step.method}"
    is_function = methods.find_method(attachment, step.method).saga
    if is_function != (step.index == FUNCTION):
        raise limits.invalid(
            f"{name} is a saga's function, so it can only be started as a saga."
            if is_function
            else f"{name} is a method, and not a saga's function. Make it a step."
        )
    if is_function:
        return
    method = find_listable(attachment, step.method)
    step.external = method.external
    if step.as_declared:
        if not (method.compensate or method.irreversible or method.read_only):
            raise limits.invalid(
                f"Neither step {step.index} nor {name} says how it is undone. Give it compensate=."
            )
        if method.compensate:
            limits.check_name(method.compensate, "compensation's name")
        step.compensate, step.as_declared = method.compensate, False
        step.query = not (method.compensate or method.irreversible)
