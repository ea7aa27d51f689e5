"""Sagas with transactional and external steps, judged by the stores and by a payment provider.

Callers of `transact` and `run` charge the same provider with no key, so a rerun shows there.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from unittest import mock

from coordinator.core.access.audit import UNKNOWN_ACTOR
from coordinator.core.sagas import lanes
from coordinator.core.sagas.stored import decode
from participant_sdk import (
    AbortReason,
    Call,
    Command,
    Declined,
    Query,
    SagaCompensated,
    StateStore,
    TransactionAborted,
    TransactionError,
    current_step,
)
from tests.simulation.cluster import Node
from tests.simulation.feature import Feature
from tests.simulation.logged_sagas import LoggedSagas
from tests.simulation.mutation import Mutant
from tests.support.insides import Insides
from txcoord.v1 import saga_pb2 as wire
from txcoord.wire.failures import Refused

_CORE = "coordinator.core.sagas"


@dataclass
class Lines:
    """What the steps of one saga did at one participant."""

    lines: list[str] = field(default_factory=list)


@dataclass
class Plan:
    name: str
    steps: list
    timeout_s: float | None
    # The step that refuses, if any, and the external one that never gets a reply.
    refusing: int | None
    deaf: int | None
    # The ids and endings that callers were told.
    told_ids: dict = field(default_factory=dict)
    told_completed: dict = field(default_factory=dict)


def _mutant(name, target, old, new, *needs):
    return Mutant(name, target, old, new, needs=("Sagas", *needs))


class Sagas(Feature):
    share = 0.15
    counters = (
        "saga: completed",
        "saga: compensated",
        "saga: timed out",
        "saga: cancelled",
        "saga: stuck",
        "saga: recovered halfway",
        "saga: started twice",
        "saga: a charge was repeated with its key",
        "saga: an unknown charge was undone",
        "saga: an abort after a plain charge was final",
    )
    mutants = (
        _mutant(
            "advance a saga in a later write than the commit",
            f"{_CORE}.attempt:Attempt.on_commit",
            "self._table.save(saga)",
            "self._table.effects.after_write(lambda: self._table.save(saga))",
        ),
        _mutant(
            "send an external step without logging the attempt",
            f"{_CORE}.attempt:Attempt.before_external",
            "self._table.save(self.saga)",
            "pass",
        ),
        _mutant(
            "give each attempt a key of its own",
            f"{_CORE}.attempt:Attempt.__init__",
            "idempotency_key=saga.key_of(index, back)",
            "idempotency_key=saga.key_of(index + 100 * step.failures, back)",
        ),
        _mutant(
            "leave an unknown step out of the compensation",
            f"{_CORE}.step:Step.needs_undoing",
            "or self.uncertain",
            "",
        ),
        _mutant(
            "compensate the step that aborted",
            f"{_CORE}.step:Step.needs_undoing",
            "or self.uncertain",
            "or self.error is not None",
        ),
        _mutant(
            "compensate only the first step",
            f"{_CORE}.saga:Saga._undo_from",
            "range(index, -1, -1)",
            "range(index + 1)",
        ),
        _mutant(
            "turn back past a step that cannot be undone",
            f"{_CORE}.saga:Saga.can_turn_back",
            "or self.is_bound",
            "",
        ),
        _mutant(
            "start two sagas for one operation id",
            f"{_CORE}.vetting:Vetting._found",
            "draft.earlier or stored.decode(entry.body)",
            "draft.earlier",
        ),
        _mutant(
            "start two sagas for one operation id that comes twice at once",
            f"{_CORE}.vetting:Vetting.on_started",
            "draft.earlier = saga",
            "pass",
        ),
        _mutant(
            "answer StartSaga before the sync",
            f"{_CORE}.admission:Admission._vetted",
            "self.effects.after_write(answer)",
            "answer()",
        ),
        _mutant(
            "report the end of a saga before the sync",
            f"{_CORE}.runner:Runner.changed",
            "self.effects.after_write(partial(then, saga))",
            "then(saga)",
        ),
        _mutant(
            "run sagas on after a restore",
            f"{_CORE}.table:Table.is_paused",
            "saga.gaps != self.history.gaps",
            "False",
            "RestoredLog",
        ),
        _mutant(
            "rerun a transaction after an external method",
            "coordinator.core.transactions.deciding:Transactions.abort",
            "if transaction.external:",
            "if False:",
        ),
        _mutant(
            "forget an external call in a restart",
            "coordinator.core.transactions.outcomes:Outcomes._ending",
            "external_effects.entry_key(transaction_id) in findings.entries",
            "False",
        ),
    )

    def configure(self):
        self._hosts = ["s", "t"]
        for name in self._hosts:
            self.cluster.add_state_participant(name)
        self.cluster.installers.append(self._install)
        self._plans = {}
        self._left = self.world.random.randint(4, 10)
        self._callers = {}
        self._flakiness = self.world.random.choice((0, 0.1, 0.3))
        # So few that steps queue, and a participant's pace decides how many run.
        if self.world.chance(0.3):
            self.world.patches.enter_context(
                mock.patch.object(lanes, "MAX_STEPS_PER_PARTICIPANT", 1)
            )
        # The provider: each key's saga and step, the keys refunded, and charges made with no key.
        self._charges, self._refunded, self._plain_charges = {}, {}, Counter()
        # By saga id: every saga as the log last held it, and those that a restore must pause.
        self._logged, self._restored = LoggedSagas(), {}
        # By transaction id: the saga whose step it is.
        self._steps = {}
        # The transactions that have advanced their sagas.
        self._advanced = set()
        self._operator = None
        self.cluster.add(Node(self.cluster, "saga client", "client", self._call))
        self.world.on("log opened", self._on_log_opened)
        self.world.on("log written", self._on_log_written)
        self.world.on("sent", self._on_sent)

    # The participants

    def _install(self, participant, resource):
        if participant.name not in self._hosts or not isinstance(resource, StateStore):
            return
        journals, world = resource.state("sagas", Lines), self.world

        async def stumble():
            await asyncio.sleep(world.spread(0.0005, 0.03))
            if self.run.faults_are_on and world.chance(self._flakiness):
                raise TransactionAborted(AbortReason.RESOURCE_ERROR, "a passing fault")

        async def write(saga, line):
            await journals[saga].update(lambda journal: journal.lines.append(line))
            await stumble()

        def enter(saga, index):
            step, plan = current_step(), self._plans[saga]
            if step.results != list(range(index)):
                self._fail(f"Step {index} of {saga} sees the results {step.results}.")
            return step, plan

        @participant.method
        async def look(saga: str, index: int) -> int:
            enter(saga, index)
            await journals[saga].read(lambda _: None)
            return index

        @participant.method
        async def do(saga: str, index: int) -> int:
            _, plan = enter(saga, index)
            await write(saga, f"do {index}")
            if plan.refusing == index and self._is_hindered(plan, index):
                raise ValueError("refused")
            return index

        @participant.method
        async def do_nested(saga: str, index: int) -> int:
            enter(saga, index)
            await participant.client.call(participant.name, "note", saga=saga, line=f"do {index}")
            return index

        @participant.method
        async def note(saga: str, line: str) -> None:
            await write(saga, line)

        @participant.method
        async def undo(saga: str, index: int) -> None:
            enter(saga, index)
            await write(saga, f"undo {index}")

        @participant.method(external=True)
        async def charge(saga: str, index: int) -> int:
            step, plan = enter(saga, index)
            key = step.idempotency_key
            await stumble()
            refuses = plan.refusing == index and self._is_hindered(plan, index)
            if key in self._refunded or (refuses and key not in self._charges):
                raise Declined("refused")
            if key in self._charges:
                world.count("saga: a charge was repeated with its key")
            self._charges[key] = (saga, index)
            world.step("saga: card charged", asyncio.get_running_loop())
            await stumble()
            if plan.deaf == index and self._is_hindered(plan, index):
                raise ConnectionError("the reply was lost")
            return index

        @participant.method(external=True)
        async def refund(saga: str, index: int) -> None:
            undoes = enter(saga, index)[0].undoes
            await stumble()
            if not undoes.committed and undoes.idempotency_key in self._charges:
                world.count("saga: an unknown charge was undone")
            self._refunded[undoes.idempotency_key] = None
            await stumble()

        @participant.method(external=True)
        async def plain_charge(name: str) -> None:
            self._plain_charges[name] += 1
            if self._plain_charges[name] > 1 and not self.ledger.history_was_destroyed:
                self.world.fail("no rerun after an external method", f"{name} is charged twice.")
            await asyncio.sleep(world.spread(0.001, 0.2))
            await stumble()

        @participant.method
        async def journal(saga: str) -> list[str]:
            return await journals[saga].read(lambda journal: list(journal.lines))

    def _is_hindered(self, plan, index):
        """A saga that cannot turn back must get through in the end."""
        is_bound = any(_is_irreversible(step) for step in plan.steps[: index + 1])
        return self.run.faults_are_on or not is_bound

    # The callers

    def _draw_plan(self, name):
        world, choice = self.world, self.world.random.choice
        steps = []
        for index in range(world.random.randint(1, 4)):
            host, arguments = choice(self._hosts), {"saga": name, "index": index}
            method = choice(("look", "do", "do", "do_nested", "charge", "charge"))
            undo = None if world.chance(0.1) else "refund" if method == "charge" else "undo"
            steps.append(
                Query(host, method, arguments)
                if method == "look"
                else Command(host, method, arguments, compensate=undo)
            )
        index = world.random.randrange(len(steps))
        refusing, deaf = choice(((None, None), (None, None), (index, None), (None, index)))
        timeout_s = world.spread(0.02, 3) if deaf is not None or world.chance(0.4) else None
        return Plan(name, steps, timeout_s, refusing, deaf)

    async def _call(self, process):
        async with self.cluster.client(process) as client:
            self._callers[process] = None
            tasks = []
            while self._left > 0 and not process.terminated.is_set():
                await asyncio.sleep(self.world.spread(0.01, 0.4))
                self._left -= 1
                name = f"saga{len(self._plans)}"
                plan = self._plans[name] = self._draw_plan(name)
                calls = [self._follow(client, plan) for _ in range(self.world.random.randint(1, 2))]
                tasks += map(asyncio.create_task, [*calls, self._charge_plainly(client, name)])
            await asyncio.gather(*tasks)
            del self._callers[process]
            await process.terminated.wait()

    async def _follow(self, client, plan):
        await asyncio.sleep(self.world.spread(0.0001, 0.1))
        with contextlib.suppress(TransactionError, TimeoutError):
            saga = await client.start_saga(
                plan.steps, operation_id=plan.name, timeout=plan.timeout_s
            )
            if plan.told_ids:
                self.world.count("saga: started twice")
            plan.told_ids[saga.id] = None
            try:
                if await saga.result(timeout=5) != list(range(len(plan.steps))):
                    self._fail(f"{plan.name} has the wrong results.")
                plan.told_completed[True] = None
            except SagaCompensated:
                plan.told_completed[False] = None

    async def _charge_plainly(self, client, name):
        call = Call(self.world.random.choice(self._hosts), "plain_charge", {"name": name})
        try:
            if self.world.chance(0.5):
                await client.transact([call])
            else:
                await client.run(lambda: client.send(call))
        except TransactionError:
            if self._plain_charges[name]:
                self.world.count("saga: an abort after a plain charge was final")

    async def work(self):
        self._operator = asyncio.create_task(self._operate())
        while self._left > 0:
            await asyncio.sleep(0.05)

    # The operator

    async def _operate(self):
        while True:
            await asyncio.sleep(self.world.spread(0.1, 2))
            if (epoch := self.cluster.epoch()) is not None:
                coordinator = self.cluster.log_disk.owning_process
                coordinator.call_soon(epoch.step, self._act, Insides(epoch.core).sagas)

    def _act(self, sagas):
        for saga in list(sagas.table.unfinished.values()):
            with contextlib.suppress(Refused):
                if sagas.table.is_paused(saga):
                    self._restored.pop(saga.id, None)
                    sagas.operator.resume(
                        wire.ResumeSagasRequest(saga_id=saga.id), _ignore, UNKNOWN_ACTOR
                    )
                elif saga.is_finished or saga.operation_id not in self._plans:
                    continue
                elif self.run.faults_are_on and self.world.chance(0.1):
                    sagas.operator.cancel(
                        wire.CancelSagaRequest(saga_id=saga.id), _ignore, UNKNOWN_ACTOR
                    )
                elif saga.step.failures > 4:
                    sagas.operator.retry(
                        wire.RetrySagaRequest(saga_id=saga.id), _ignore, UNKNOWN_ACTOR
                    )

    # Checks

    def _on_log_opened(self, disk, recovered):
        sagas = [decode(entry.body) for entry in recovered.entries if entry.kind == "saga"]
        if any(saga.settled for saga in sagas):
            self.world.count("saga: recovered halfway")
        if self.cluster.is_restored:
            self._restored = dict.fromkeys(saga.id for saga in sagas)

    def _on_log_written(self, disk, write):
        if any(saga.stuck for saga in self._logged.take_in(write)):
            self.world.count("saga: stuck")
        for decision in write.decisions:
            saga_id, by = self._steps.get(decision.transaction_id), decision.transaction_id
            own = (e for e in write.entries.values() if saga_id and e.key.startswith(saga_id))
            # An operator may commit a step whose history is lost, or one that has advanced its
            # saga, was pruned, and is back in an older copy of a store.
            is_repeat = by in self._advanced and by in self.ledger.pruned
            if self.ledger.lost_epochs or (is_repeat and not decision.participants):
                continue
            if any(by in e.body for e in own):
                self._advanced.add(by)
            elif saga_id:
                self._fail(f"{by} commits, and {saga_id} does not advance.")

    def _on_sent(self, link, kind, message):
        if kind == "invoke" and (step := message.invoke.step).operation_id in self._plans:
            self._steps[message.invoke.transaction_id] = step.saga_id
            [call], saga = message.invoke.calls, self._logged.get(step.saga_id)
            if step.saga_id in self._restored and link.process is self.cluster.coordinator.process:
                self._fail(f"{step.saga_id} runs after a restore, and nobody resumed it.")
            if call.method == "charge" and not (saga and saga.steps[step.step].events):
                self._fail(f"{step.saga_id} charges before the log has the attempt.")
            # An old coordinator may still send what it had logged.
            if call.method == "charge" and link.process is self.cluster.log_disk.owning_process:
                is_past = saga and (saga.cause or saga.settled > step.step)
                if saga and not (
                    saga.steps[step.step].uncertain or is_past or self.ledger.lost_epochs
                ):
                    self._fail(f"{step.saga_id} charges before the log has the attempt.")
        elif kind == "start_saga" and (saga_id := getattr(message.start_saga, "saga_id", "")):
            if saga_id not in self._logged:
                self._fail(f"A caller is told of {saga_id}, which no log has.")
        elif kind == "get_saga" and (report := getattr(message.get_saga, "saga", None)):
            saga = self._logged.get(report.saga_id)
            is_final = report.status >= wire.SAGA_STATUS_COMPLETED
            if is_final and not (saga and saga.is_finished) and not self.ledger.lost_epochs:
                self._fail(f"A caller is told that {report.saga_id} has ended; no log has that.")

    def unsettled(self):
        yield from (f"{process} awaits a saga" for process in self._callers if process.is_alive)
        for entry in self.cluster.log_disk.data.entries.values():
            if entry.kind == "saga":
                yield f"{entry.key} is unfinished: {entry.body}"
        if (epoch := self.cluster.epoch()) is not None:
            sagas = Insides(epoch.core).sagas
            if sagas.table.size_bytes or sagas.admission.starting or sagas.lanes.running:
                yield "the coordinator still counts a saga"

    async def audit(self):
        self._operator.cancel()
        # A lost log or store has lost steps too, so only the pause and the ending can be checked.
        if self.ledger.history_was_destroyed:
            return
        by_name = defaultdict(list)
        for saga in self._logged.values():
            by_name[saga.operation_id].append(saga)
        async with self.cluster.client(asyncio.get_running_loop()) as client:
            for plan in self._plans.values():
                journals = {}
                for host in self._hosts:
                    [journals[host]] = await client.transact(
                        [Call(host, "journal", {"saga": plan.name})], attempts=20
                    )
                if len(by_name[plan.name]) > 1:
                    self._fail(f"{plan.name} started {len(by_name[plan.name])} sagas.")
                self._judge(plan, next(iter(by_name[plan.name]), None), journals)

    def _judge(self, plan, saga, journals):
        completed = saga is not None and saga.cause is None
        done = 0 if saga is None else saga.settled
        if any(i != (saga and saga.id) for i in plan.told_ids) or (
            (not completed) in plan.told_completed
        ):
            self._fail(f"The callers of {plan.name} were told {plan}, and the log has {saga}.")
        if saga is not None:
            self.world.count(f"saga: {'completed' if completed else 'compensated'}")
            endings = {"SAGA_TIMEOUT": "saga: timed out", "CANCELLED": "saga: cancelled"}
            if saga.cause and saga.cause.reason in endings:
                self.world.count(endings[saga.cause.reason])
        if not completed and any(map(_is_irreversible, plan.steps[:done])):
            self._fail(f"{plan.name} turned back past a step that cannot be undone.")
        steps = list(enumerate(plan.steps))
        for host, lines in journals.items():
            own = [i for i, s in steps[:done] if s.participant == host and s.method[:2] == "do"]
            expected = [f"do {i}" for i in own]
            expected += [] if completed else [f"undo {i}" for i in reversed(own)]
            if lines != expected:
                self._fail(f"{plan.name} did {lines} at {host}, and not {expected}.")
        kept = [
            index
            for key, (name, index) in self._charges.items()
            if name == plan.name and key not in self._refunded
        ]
        if sorted(kept) != [i for i, step in steps if completed and step.method == "charge"]:
            self._fail(f"The provider keeps the charges {kept} of {plan.name}: {saga}")

    def _fail(self, explanation):
        self.world.fail("sagas", explanation)


def _is_irreversible(step):
    return isinstance(step, Command) and step.compensate is None


def _ignore(_):
    pass
