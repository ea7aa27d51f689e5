"""Enqueued calls, and sagas with functions, groups and signals, while other code comes and goes."""

import asyncio
import contextlib
import json
from collections import defaultdict
from dataclasses import dataclass, field

from coordinator.core.access.audit import UNKNOWN_ACTOR
from participant_sdk import (
    AbortReason,
    Call,
    Command,
    Parallel,
    SagaCompensated,
    Sleep,
    StateStore,
    TransactionAborted,
    TransactionError,
    Wait,
    current_step,
    current_transaction,
)
from tests.simulation.cluster import Node
from tests.simulation.feature import Feature
from tests.simulation.logged_sagas import LoggedSagas
from tests.simulation.mutation import Mutant
from tests.support.insides import Insides
from txcoord.v1 import coordinator_pb2
from txcoord.v1 import saga_pb2 as wire
from txcoord.wire.failures import Refused


def _mutants(feature, *rows):
    return tuple(
        Mutant(name, f"coordinator.core.sagas.{target}", old, new, needs=(feature,))
        for name, target, old, new in rows
    )


class _Deployed(Feature):
    """Two participants, whose processes may run other code until the faults stop."""

    share = 0.12
    hosts = ()
    check = ""

    def configure(self):
        world = self.world
        for name in self.hosts:
            self.cluster.add_state_participant(name)
        self.cluster.installers.append(self._install)
        self.logged = LoggedSagas()
        self._left = world.random.randint(4, 10)
        self._flakiness = world.random.choice((0, 0.1, 0.3))
        self._other_share = world.random.choice((0, 0.3, 0.5))
        self._others, self._callers, self._operator = [], {}, None
        self.cluster.add(Node(self.cluster, f"{self.hosts[0]} client", "client", self._call))
        world.on("log written", self._on_log_written)

    def _install(self, participant, resource):
        if participant.name not in self.hosts or not isinstance(resource, StateStore):
            return
        journals, other = resource.state("journals", list[str]), None
        if self.run.faults_are_on and self.world.chance(self._other_share):
            other = self.world.random.choice(("renamed", "new argument", "new function"))
            self._others.append(asyncio.get_running_loop())

        @participant.method
        async def journal(key: str) -> list[str]:
            return await journals[key].read(list)

        async def write(key: str, line: str) -> None:
            await journals[key].update(lambda lines: lines.append(line))
            await self.stumble()
            if line.endswith("refused"):
                raise ValueError("refused")

        async def write_more(key: str, line: str, more: int) -> None:
            self.fail("A method ran without its new argument.")

        participant.method(name="note")(write)
        participant.method(name="put" if other == "renamed" else "write")(
            write_more if other == "new argument" else write
        )
        self.install(participant, write, other)

    async def stumble(self):
        await asyncio.sleep(self.world.spread(0.0005, 0.03))
        if self.run.faults_are_on and self.world.chance(self._flakiness):
            raise TransactionAborted(AbortReason.RESOURCE_ERROR, "a passing fault")

    async def _call(self, process):
        async with self.cluster.client(process) as client:
            self._callers[process], tasks = None, []
            while self._left > 0 and not process.terminated.is_set():
                await asyncio.sleep(self.world.spread(0.005, 0.4))
                self._left -= 1
                tasks.append(asyncio.create_task(self._request(client, self._left)))
            await asyncio.gather(*tasks)
            del self._callers[process]
            await process.terminated.wait()

    async def _request(self, client, number):
        with contextlib.suppress(TransactionError, TimeoutError, ValueError):
            await self.request(client, f"{self.hosts[0]}{number}")

    async def work(self):
        self._operator = asyncio.create_task(self._operate())
        while self._left > 0:
            await asyncio.sleep(self.world.spread(0.1, 1))
            if self._other_share and self.world.chance(0.7):
                self.cluster.nodes[self.world.random.choice(self.hosts)].process.terminated.set()
        await asyncio.sleep(self.world.spread(0.01, 2))

    def heal(self):
        for process in self._others:
            process.terminated.set()

    async def _operate(self):
        while True:
            await asyncio.sleep(self.world.spread(0.1, 2))
            if (epoch := self.cluster.epoch()) is not None:
                coordinator = self.cluster.log_disk.owning_process
                coordinator.call_soon(epoch.step, self._act, Insides(epoch.core).sagas)

    def _act(self, sagas):
        for saga in filter(self.owns, list(sagas.table.unfinished.values())):
            with contextlib.suppress(Refused):
                if sagas.table.is_paused(saga):
                    sagas.operator.resume(
                        wire.ResumeSagasRequest(saga_id=saga.id), _ignore, UNKNOWN_ACTOR
                    )
                elif any(step.failures > 4 for step in saga.due):
                    sagas.operator.retry(
                        wire.RetrySagaRequest(saga_id=saga.id), _ignore, UNKNOWN_ACTOR
                    )

    def owns(self, saga):
        return any(step and step.participant in self.hosts for step in (saga.function, *saga.steps))

    def _on_log_written(self, disk, write):
        known, committed = set(self.logged), {d.transaction_id for d in write.decisions}
        for saga in filter(self.owns, self.logged.take_in(write)):
            if saga.is_enqueued and saga.id not in known and committed.isdisjoint(saga.unseen[:1]):
                self.fail(f"{saga.id} is not in the write of the commit that asked for it.")
            self.on_logged(saga)

    def unsettled(self):
        yield from (f"{process} still asks" for process in self._callers if process.is_alive)
        yield from (f"{process} runs other code" for process in self._others if process.is_alive)
        for entry in self.cluster.log_disk.data.entries.values():
            if entry.key.startswith("saga-") and entry.expires_ms is None:
                yield f"{entry.key} is unfinished: {entry.body}"

    async def audit(self):
        self._operator.cancel()
        if self.ledger.history_was_destroyed:
            return
        async with self.cluster.client(asyncio.get_running_loop()) as client:

            async def read(host, key):
                return (await client.transact([Call(host, "journal", {"key": key})], attempts=20))[
                    0
                ]

            await self.judge(read)

    def fail(self, explanation):
        self.world.fail(self.check, explanation)


class EnqueuedCalls(_Deployed):
    """Each transaction notes its name under a key, whose lock thus records the commit order."""

    hosts = ("q", "r")
    check = "enqueued calls"
    counters = ("enqueued: delivered", "enqueued: parked", "enqueued: posted again with its key")
    mutants = _mutants(
        "EnqueuedCalls",
        (
            "save an enqueued call in a later write than the commit",
            "follow_ups:FollowUpHook.on_commit",
            "admission.table.save(saga)",
            "admission.table.save(saga); entry = admission.effects.write.entries.pop(saga.id); "
            "admission.effects.after_write(partial(admission.effects.put_entry, entry))",
        ),
        (
            "keep the calls of a transaction that aborts",
            "follow_ups:FollowUpHook.on_end",
            "self.admission.vetting.close(self.case)",
            "self.admission.vetting.close(self.case); failure and self.on_commit(Decision(''))",
        ),
        (
            "run the calls of one key side by side",
            "runner:Runner._set_off",
            "if saga.order_key and",
            "if False and",
        ),
        (
            "forget the order of calls in a restart",
            "table:Table.__init__",
            "f[0].sequence",
            "f[0].id[::-1]",
        ),
        (
            "make a call before its delay is over",
            "admission:Admission.start",
            "saga.steps[0].due_ms += now_ms",
            "pass",
        ),
        (
            "drop a call that fails",
            "saga:Saga.settle",
            "int(self.steps[0].result_json is not None)",
            "int(self.steps[0].has_ended or self.steps[0].failures > 1)",
        ),
    )

    def configure(self):
        super().configure()
        # By name: when it may arrive. By order key: the name that each idempotency key posted.
        self._earliest_s, self._posts = {}, defaultdict(dict)
        # By name: the identity that enqueued it. Each has order keys of its own.
        self._senders = {}

    def install(self, participant, write, other):
        @participant.method
        async def note_and_enqueue(key: str, line: str) -> None:
            self._enqueue(current_transaction(), key, line)
            await write(key, line)

        @participant.method
        async def arrive(key: str, line: str) -> None:
            self._check_time(line)
            await write(f"arrived {key}", line)
            if self.run.faults_are_on and self.world.chance(0.1):
                raise ValueError("not now")

        @participant.method(external=True)
        async def post(key: str, line: str) -> None:
            self._check_time(line)
            await self.stumble()
            if current_step().idempotency_key in self._posts[key]:
                self.world.count("enqueued: posted again with its key")
            self._posts[key][current_step().idempotency_key] = line
            await self.stumble()

    def _check_time(self, line):
        if self.world.now_s < self._earliest_s[line]:
            self.fail(f"{line} arrives before its delay is over.")

    def _enqueue(self, transaction, key, line):
        delay_s = self.world.random.choice((0, 0, round(self.world.spread(0.01, 2), 3)))
        if key == "deployed":
            # Long enough for other code to come between the check and the call.
            delay_s = round(self.world.spread(0.5, 3), 3)
        self._earliest_s[line] = min(
            self._earliest_s.get(line, float("inf")), self.world.now_s + delay_s - 0.002
        )
        call = Call("r", _METHODS[key], {"key": key, "line": line})
        transaction.enqueue(call, delay=delay_s, order_key=None if key == "any" else key)

    async def request(self, client, name):
        await asyncio.gather(*(self._transact(client, f"{name}.{n}") for n in range(3)))

    async def _transact(self, client, line):
        world = self.world
        arguments = {"key": world.random.choice(list(_METHODS)), "line": line}
        with contextlib.suppress(TransactionError, ValueError):
            if world.chance(0.5):
                calls = [Call("q", "note_and_enqueue", arguments)]
                if world.chance(0.2):
                    calls.append(Call("r", "note", {"key": line, "line": "refused"}))
                await client.transact(calls)
                return
            async with client.transaction() as transaction:
                self._enqueue(transaction, **arguments)
                await client.call("q", "note", **arguments)
                if world.chance(0.1):
                    raise ValueError("never mind")

    def on_logged(self, call):
        self._senders[json.loads(call.steps[0].arguments_json)["line"]] = call.identity
        if call.steps[0].parked:
            self.world.count("enqueued: parked")

    async def judge(self, read):
        for key, method in _METHODS.items():
            committed = await read("q", key)
            arrived = await read("r", f"arrived {key}" if method == "arrive" else key)
            if method == "post":
                arrived = list(self._posts[key].values())
            order = str if key == "any" else lambda line: self._senders.get(line, "")
            if sorted(arrived, key=order) != sorted(committed, key=order):
                self.fail(f"Under {key}, {committed} committed, and {arrived} arrived.")
            if arrived:
                self.world.count("enqueued: delivered")


# By order key. "any" stands for none.
_METHODS = {"any": "arrive", "ordered": "arrive", "deployed": "write", "posted": "post"}


@dataclass
class Plan:
    name: str
    # Each a Parallel of commands, a Wait or a Sleep.
    items: list
    is_function: bool
    raises: bool
    timeout_s: float | None
    in_transaction: bool
    is_cancelled: bool = False
    told: set = field(default_factory=set)


class SagaFunctions(_Deployed):
    """The same plans run as functions and as lists. A step's line is its index."""

    hosts = ("u", "v")
    check = "sagas"
    counters = (
        *("function: completed", "function: compensated", "function: cancelled"),
        *("function: parked", "function: departed", "function: signal taken"),
        *("function: signal repeated", "function: signal committed", "function: stored in pieces"),
    )
    mutants = _mutants(
        "SagaFunctions",
        (
            "turn a saga back when its method is missing",
            "attempt:Attempt.met_other_code",
            "return failure.reason in _MISSING",
            "return False",
        ),
        (
            "turn a saga back when its arguments no longer fit",
            "attempt:Attempt.met_other_code",
            "return failure.misfit or failure.declined",
            "return False",
        ),
        (
            "turn a saga back when its function departs",
            "replays:Replays.take_in",
            '"DEPARTED"), True',
            '"DEPARTED"), True; saga.turn_back(error); return []',
        ),
        (
            "let a parked saga's deadline run",
            "saga:Saga._keep_time",
            "s.parked or",
            "",
        ),
        (
            "deliver a repeated signal twice",
            "signals:is_repeat",
            "if signal.signal_id else ()",
            "if False else ()",
        ),
        (
            "answer a signal before the sync",
            "signals:Signals._act",
            "self.effects.after_write(partial(self.effects.reply, caller, reply, Unfenced.LOGGED))",
            "self.effects.reply(caller, reply, Unfenced.LOGGED)",
        ),
        (
            "leave a transaction's signal out of its commit's write",
            "follow_ups:SignalHook.on_commit",
            "admission.runner.changed(saga)",
            "pass",
        ),
        (
            "give one signal to two waits",
            "saga:Saga._go_on_waiting",
            "signal.value_json = None",
            "pass",
        ),
        (
            "turn back while a step of the group may yet commit",
            "saga:Saga.settle",
            "if not is_at_rest:",
            "if False:",
        ),
        (
            "go on before a whole group has ended",
            "saga:Saga.settle",
            "elif all(step.has_ended",
            "elif any(step.has_ended",
        ),
        (
            "cancel without waiting for the running step",
            "signals:Signals._cancel",
            "if saga in self.runner.attempts:",
            "if False:",
        ),
        (
            "leave a finished step's piece unwritten",
            "stored:Pieces._candidates",
            "*passed,",
            "",
        ),
    )

    def configure(self):
        super().configure()
        self._plans, self._signals = {}, {}
        self.world.on("sent", self._on_sent)

    def install(self, participant, write, other):
        @participant.method
        async def unwrite(key: str, line: str) -> None:
            await write(key, f"undo {line}")

        @participant.saga
        async def follow(flow, name: str) -> str:
            plan = self._plans[name]
            if other == "new function":
                self._check_has_history(flow)
                await flow.wait("something else")
            for item in plan.items:
                with contextlib.suppress(TimeoutError):
                    if isinstance(item, Parallel):
                        await flow.parallel(*item.steps, return_exceptions=True)
                    elif isinstance(item, Wait):
                        await flow.wait(item.name, timeout=item.timeout)
                    else:
                        await flow.sleep(item.seconds)
            if plan.raises:
                raise ValueError("refused")
            return name

    def _check_has_history(self, flow):
        """New code may take a new saga its own way, and the old code would then depart."""
        saga = self.logged.get(flow.saga_id)
        if not (saga and saga.steps) or self.ledger.history_was_destroyed:
            flow._history.refuse("It is not for this saga.")

    def _draw_plan(self, name):
        world, items, index = self.world, [], 0
        padding = " " * world.random.choice((0, 0, 700))
        for _ in range(world.random.randint(1, 5)):
            steps = []
            for _ in range(world.random.choice((0, 0, 1, 1, 2, 3) if items else (1, 2))):
                line = f"{index + len(steps)}{padding}{'refused' * world.chance(0.08)}"
                host, arguments = world.random.choice(self.hosts), {"key": name, "line": line}
                steps.append(Command(host, "write", arguments, compensate="unwrite"))
            wait_s = round(world.spread(0.01, 2), 3)
            wait = Wait("go", timeout=wait_s) if world.chance(0.8) else Sleep(wait_s)
            items.append(Parallel(*steps) if steps else wait)
            index += len(steps) or 1
        timeout_s = world.spread(0.2, 3) if world.chance(0.3) else None
        return Plan(name, items, world.chance(0.6), world.chance(0.2), timeout_s, world.chance(0.3))

    async def request(self, client, name):
        world, plan = self.world, self._plans.setdefault(name, self._draw_plan(name))
        what = Call("u", "follow", {"name": name}) if plan.is_function else plan.items
        async with client.transaction() if plan.in_transaction else contextlib.nullcontext():
            saga = await client.start_saga(what, operation_id=name, timeout=plan.timeout_s)
            if plan.in_transaction:
                await client.call("v", "note", key="started", line=name)
                if world.chance(0.2):
                    raise ValueError("never mind")
        with contextlib.suppress(TransactionError):
            for number in range(sum(isinstance(item, Wait) for item in plan.items)):
                await asyncio.sleep(world.spread(0.001, 0.5))
                if world.chance(0.4):
                    await self._signal_in_transaction(client, saga, number)
                else:
                    await saga.signal("go", number)
            if world.chance(0.25):
                await asyncio.sleep(world.spread(0.001, 0.3))
                plan.is_cancelled = True
                await saga.cancel()
                plan.told.add("compensated")
        try:
            await saga.result(timeout=5)
            plan.told.add("completed")
        except SagaCompensated:
            plan.told.add("compensated")

    async def _signal_in_transaction(self, client, saga, number):
        for commits in (False, True) if self.world.chance(0.3) else (True,):
            async with client.transaction() as transaction:
                await saga.signal("go", number if commits else "aborted", signal_id=transaction.id)
                await client.call("v", "note", key=saga.id, line=transaction.id)
                if not commits:
                    transaction.abort()
        self.world.count("function: signal committed")
        logged = self.logged.get(saga.id)
        is_logged = logged and any(s.signal_id == transaction.id for s in logged.signals)
        if not (is_logged or self.ledger.lost_epochs):
            self.fail(f"{transaction.id} has committed, and no log has its signal.")

    def _on_sent(self, link, kind, message):
        if kind != "signal_saga":
            return
        if isinstance(message, coordinator_pb2.Request):
            self._signals[link, message.number] = message.signal_saga
            return
        request = self._signals[link.peer, message.number]
        saga = self.logged.get(request.saga_id)
        if self.run.faults_are_on and self.world.chance(0.2):
            # The reply is lost.
            link.reset(0, 0)
        if message.signal_saga.replayed:
            self.world.count("function: signal repeated")
        is_logged = saga and any(s.signal_id == request.signal_id for s in saga.signals)
        if not (is_logged or self.ledger.lost_epochs):
            self.fail(f"A caller is told that {request.saga_id} has a signal; no log has it.")

    def on_logged(self, saga):
        for step in saga.due:
            if step.parked:
                self.world.count(f"function: {'departed' if step is saga.function else 'parked'}")
        if not all(step.has_ended for step in saga.steps[: saga.settled]):
            self.fail(f"The log lacks the end of a step that {saga.id} is past.")
        if self.logged.is_in_pieces(saga):
            self.world.count("function: stored in pieces")
        for error in (saga.cause, *(step.error for step in saga.steps)):
            if error and (error.reason in _OTHER_CODE or "Parked" in error.message):
                self.fail(f"Other code has made {saga.id} fail: {error}")

    async def judge(self, read):
        started = await read("v", "started")
        for plan in self._plans.values():
            sagas = [saga for saga in self.logged.values() if saga.operation_id == plan.name]
            if len(sagas) > 1 or (plan.in_transaction and len(sagas) != started.count(plan.name)):
                self.fail(f"{plan.name} has {len(sagas)} sagas, and {started} have committed.")
            journals = {host: await read(host, plan.name) for host in self.hosts}
            if sagas:
                self._judge(plan, sagas[0], journals)
            elif plan.told or any(journals.values()):
                self.fail(f"{plan.name} has no saga, but was told {plan.told} and did {journals}.")

    def _judge(self, plan, saga, journals):
        ending = "compensated" if saga.cause else "completed"
        self.world.count(f"function: {ending}")
        if saga.cause and saga.cause.reason == "CANCELLED":
            self.world.count("function: cancelled")
        if plan.told - {ending}:
            self.fail(f"The caller of {plan.name} was told {plan.told}, and it has {ending}.")
        planned = [s for item in plan.items for s in getattr(item, "steps", [item])]
        has_all = len(saga.steps) == len(planned) and all(step.has_ended for step in saga.steps)
        if not (saga.cause or has_all):
            self.fail(f"{plan.name} has completed without some of its steps: {saga}")
        values = [s.result_json for s in saga.steps if s.wait and s.wait.signal and s.result_json]
        if values != [str(number) for number in range(len(values))]:
            self.fail(f"The waits of {plan.name} got {values}.")
        if values:
            self.world.count("function: signal taken")
        for host, lines in journals.items():
            lines = [line.strip() for line in lines]
            done = [str(s.index) for s in saga.steps if s.participant == host and s.result_json]
            undone = [f"undo {index}" for index in reversed(done)] if saga.cause else []
            if sorted(lines[: len(done)], key=_order) != done or lines[len(done) :] != undone:
                self.fail(f"{plan.name} did {lines} at {host}, and not {done + undone}.")


_OTHER_CODE = ("UNKNOWN_METHOD", "INVALID_REQUEST", "DEPARTED")


def _order(line):
    return len(line), line


def _ignore(_):
    pass
