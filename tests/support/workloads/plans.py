"""Makes up transactions, as trees of steps that callers and methods both interpret."""

from dataclasses import dataclass, field, replace

import msgspec

from tests.support.workloads.history import Plan


class Step(msgspec.Struct, omit_defaults=True):
    # read, append, call, parallel, pause, raise or abort
    kind: str
    # The plan that the step runs in, or 0. For a call, the plan that its method runs in.
    plan: int = 0
    number: int = 0
    # A key, or a call's participant.
    target: str = ""
    method: str = ""
    amount: int = 0
    steps: list["Step"] = []


@dataclass(frozen=True)
class Mix:
    """The chance of each feature, and the sizes."""

    transfers: float = 0.3
    one_shots: float = 0.4
    read_only: float = 0.15
    exclusive: float = 0.2
    operation_ids: float = 0.25
    duplicates: float = 0.6
    cancels: float = 0.04
    nesting: float = 0.2
    # A call with any of the six options, in place of one that plainly joins.
    options: float = 0.25
    parallel: float = 0.25
    failures: float = 0.02
    pauses: float = 0.03
    # Keys in use at once, in each participant. One is replaced after `appends_per_key`.
    keys: int = 6
    appends_per_key: int = 16
    timeout_s: float = 5.0
    # The longest pause, and the longest wait before a cancel or a duplicate.
    delay_s: float = 0.02


@dataclass
class Request:
    """What one caller sends."""

    plan: Plan
    # block, run, transact, or call: one call from outside any transaction
    form: str
    steps: list[Step]
    read_only: bool = False
    exclusive: bool = False


@dataclass(frozen=True)
class _Place:
    """Where a step will run."""

    root: int
    plan: Plan | None
    read_only: bool = False
    depth: int = 0
    # The appends that have surely happened before, as (key, step).
    written: list = field(default_factory=list)


_JOINING = ("join", "join", "create_or_join", "exclusive", "read_only")
_OPTIONS = ("create", "create_or_join", "suppress", "supported") * 3 + ("join", "not_allowed")
_MAX_DEPTH = 3


class Planner:
    def __init__(self, participants, random, mix, history):
        self._participants = list(participants)
        self._random = random
        self._mix = mix
        self._history = history
        self._count = 0
        self._uses = {}
        # Every key that was handed out, in order.
        self.keys = {}

    def request(self):
        mix = self._mix
        if self._chance(mix.transfers):
            form = "transact" if self._chance(mix.one_shots) else "run"
            return self.transfer(form, with_operation_id=self._chance(mix.operation_ids))
        plan = self._plan()
        read_only = self._chance(mix.read_only)
        place = _Place(plan.number, plan, read_only)
        if not self._chance(mix.one_shots):
            form = self._random.choice(("block", "run"))
            steps = self._body(place, None)
        elif self._chance(0.3):
            method = self._random.choice(("create", "create_or_join"))
            call = self._call(replace(place, read_only=False), method, joins=True)
            return Request(plan, "call", [call])
        else:
            form = "transact"
            steps = self._side_by_side(place, self._random.randint(1, 3), self._listed_call)
        if self._chance(mix.operation_ids):
            plan.operation_id = f"operation-{plan.number}"
        return Request(plan, form, steps, read_only, self._chance(mix.exclusive))

    def transfer(self, form, participants=None, *, with_operation_id=False, amount=None):
        plan = self._plan()
        if with_operation_id:
            plan.operation_id = f"operation-{plan.number}"
        amount = amount or self._random.randint(1, 60)
        names = participants or self._random.sample(self._participants * 2, 2)
        steps = []
        for name, change in zip(names, (-amount, amount), strict=True):
            append = self._append(_Place(plan.number, plan), self._key(name, "account"), change)
            steps.append(Step("call", plan.number, target=name, method="join", steps=[append]))
        return Request(plan, form, steps)

    def ordered(self):
        """Uses a few keys once each and in sorted order, through calls that may nest."""
        plan = self._plan()
        place = _Place(plan.number, plan)
        keys = {self._key(self._random.choice(self._participants), "list") for _ in range(5)}
        steps = last = []
        for key in sorted(keys):
            if self._chance(0.5):
                use = self._append(place, key, 0)
            else:
                use = Step("read", plan.number, self._next(), key)
            call = Step("call", plan.number, target=self.keys[key], method="join", steps=[use])
            (last if self._chance(0.5) else steps).append(call)
            last = call.steps
        return Request(plan, "block", steps)

    def _body(self, place, participant):
        return [self._step(place, participant) for _ in range(self._random.choice((1, 1, 2, 3)))]

    def _step(self, place, participant):
        mix, plan = self._mix, place.plan
        number = plan.number if plan else 0
        if plan and self._chance(mix.failures):
            plan.doomed = True
            return Step(self._random.choice(("raise", "abort")), number)
        may_call = place.depth < _MAX_DEPTH
        if self._chance(mix.pauses) or not (plan or may_call):
            return Step("pause", number, amount=round(self._random.random() * mix.delay_s * 1e6))
        if participant is None or plan is None or (may_call and self._chance(mix.nesting)):
            if self._chance(mix.parallel):
                return Step("parallel", number, steps=self._side_by_side(place, 2, self._any_call))
            return self._any_call(place)
        key = self._key(participant, "list")
        if self._chance(mix.failures if place.read_only else 0.55):
            plan.doomed |= place.read_only
            return self._append(place, key, 0)
        step = Step("read", number, self._next(), key)
        if earlier := [append for written, append in place.written if written == key]:
            plan.must_see[step.number] = earlier
        return step

    def _side_by_side(self, place, count, make):
        places = [replace(place, written=list(place.written)) for _ in range(count)]
        steps = [make(each) for each in places]
        before = len(place.written)
        for each in places:
            place.written.extend(each.written[before:])
        return steps

    def _listed_call(self, place):
        method = self._random.choice((*_JOINING, "create", "supported"))
        return self._call(place, method, joins=True)

    def _any_call(self, place):
        method = self._random.choice(_OPTIONS if self._chance(self._mix.options) else _JOINING)
        return self._call(place, method)

    def _call(self, place, method, joins=False):
        target = self._random.choice(self._participants)
        inner = replace(place, depth=place.depth + 1)
        if joins:
            pass
        elif method == "suppress":
            inner = _Place(place.root, None, depth=inner.depth)
        elif method == "create" or (
            place.plan is None and method in ("create_or_join", "exclusive", "read_only")
        ):
            inner = _Place(place.root, self._plan(place.root), depth=inner.depth)
        elif method == "not_allowed" and place.plan:
            place.plan.doomed = True
        if method == "read_only":
            inner = replace(inner, read_only=True)
        number = inner.plan.number if inner.plan else 0
        return Step("call", number, target=target, method=method, steps=self._body(inner, target))

    def _append(self, place, key, amount):
        step = Step("append", place.plan.number, self._next(), key, amount=amount)
        place.plan.appends[step.number] = (key, amount)
        place.written.append((key, step.number))
        self._uses[key.rpartition(".")[0]] += 1
        return step

    def _key(self, participant, family):
        slot = f"{participant}/{family}{self._random.randrange(self._mix.keys)}"
        key = f"{slot}.{self._uses.setdefault(slot, 0) // self._mix.appends_per_key}"
        self.keys[key] = participant
        return key

    def _plan(self, root=None):
        number = self._next()
        plan = self._history.plans[number] = Plan(number, root or number)
        return plan

    def _next(self):
        self._count += 1
        return self._count

    def _chance(self, chance):
        return self._random.random() < chance
