"""Bank transfers and list appends on transactional state, judged by the independent checker."""

import asyncio
from dataclasses import replace
from functools import partial

from coordinator.core import NEVER_MS
from participant_sdk import UnreadableResult
from tests.simulation.cluster import Node
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from tests.support.workloads import Mix, Violated, Workload, install
from tests.support.workloads.history import Answer, Told

_FORMS = ("block", "run", "transact", "call")
_ANSWERS = (
    *(f"{form} {told}" for form in _FORMS for told in Told),
    *("duplicate", "already", "in doubt", "cancelled", "later committed", "later aborted"),
)


class _KillableWorkload(Workload):
    """A caller that is killed records nothing, so its answer is recorded for it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._unanswered = {}

    async def send(self, client, request, **options):
        call = object()
        self._unanswered[call] = (asyncio.get_running_loop(), request.plan, self.history.moment)
        answer = await super().send(client, request, **options)
        del self._unanswered[call]
        return answer

    def on_death(self, process):
        for caller, plan, began in self._unanswered.values():
            if caller is process:
                answer = Answer(plan.number, Told.UNKNOWN, began, self.history.tick())
                self.history.answers.append(answer)


class BankAndLists(Feature):
    """Other workloads on the same checker subclass this, and override `add_participants`."""

    group = "workload"
    share = 3
    counters = tuple(f"caller: {answer}" for answer in _ANSWERS)
    is_serializable = True
    tasks_per_client = (2, 4)
    mutants = (
        Mutant(
            "share a lock with its writer",
            "participant_sdk.state._locks:LockTable.acquire",
            "not (exclusive or lock.exclusive or owner in queue)",
            "not (exclusive or owner in queue)",
        ),
        Mutant(
            "read the disk past a commit that is not yet written",
            "participant_sdk.state.storage:Journal.load",
            "elif key in self.next.values:",
            "elif False:",
        ),
        Mutant(
            "run a committed operation id again",
            "coordinator.core.transactions.operations:Operations._found",
            "if decision is None:",
            "if True:",
        ),
        Mutant(
            "run duplicates of an operation id side by side",
            "coordinator.core.transactions.operations:Operations.claim",
            "if len(attempts) == 1:",
            "if True:",
        ),
        Mutant(
            "report a lost reply as an abort",
            "participant_sdk._client.outcomes:resolve",
            "raise TransactionInDoubt(transaction_id, operation_id, cause)",
            "return wire.GetOutcomeResponse(outcome=wire.OUTCOME_ABORTED, failure={'reason': 13})",
        ),
        Mutant(
            "commit although the application called abort",
            "participant_sdk._context.accounting:LocalTransaction.close",
            "elif self.wants_abort:",
            "elif False:",
        ),
    )

    def add_participants(self):
        """Returns their names."""
        names = ["a", "b", "c"][: self.world.random.choice((2, 2, 3))]
        for name in names:
            # Without it, a store is like one in another language that knows nothing of it.
            self.cluster.add_state_participant(name, early_release=self.world.chance(0.85))
        self.cluster.installers.append(install)
        return names

    def new_client(self, process):
        return self.cluster.client(process)

    def draw_mix(self):
        world, choice = self.world, self.world.random.choice
        return Mix(
            transfers=choice((0.1, 0.3, 0.9)),
            one_shots=choice((0.1, 0.5, 0.9)),
            read_only=choice((0.1, 0.4)),
            operation_ids=choice((0, 0.25, 0.7)),
            cancels=choice((0, 0.04, 0.2)),
            nesting=choice((0, 0.1, 0.25)),
            pauses=choice((0.03, 0.15)),
            keys=choice((1, 2, 2, 6)),
            timeout_s=choice((None, round(world.spread(0.1, 2), 3))),
            delay_s=world.spread(0.005, 0.1),
        )

    def configure(self):
        world, mix = self.world, self.draw_mix()
        world.note("workload", "{}", mix)
        self._names = self.add_participants()
        self._awaits_names = world.chance(0.95)
        self.workload = _KillableWorkload(self._names, world.new_random(), mix)
        self.requests_left = world.random.randint(15, 40)
        self._think_s = world.spread(0.002, 0.1)
        self._callers = {}
        for number in range(world.random.choice((1, 2))):
            self.cluster.add(Node(self.cluster, f"client{number + 1}", "client", self._call))

    async def _call(self, process):
        process.on_death.append(partial(self.workload.on_death, process))
        async with self.new_client(process) as client:
            self._callers[process] = None
            # Until then every call is refused, which is worth a few seeds and no more.
            while self._awaits_names and not self._all_are_known():
                # It may share its process with a participant that was stopped before it attached.
                if process.terminated.is_set():
                    del self._callers[process]
                    return
                await asyncio.sleep(0.02)
            self._awaits_names = False
            tasks = self.world.random.randint(*self.tasks_per_client)
            await asyncio.gather(*(self._keep_calling(process, client) for _ in range(tasks)))
            del self._callers[process]
            await process.terminated.wait()

    def _all_are_known(self):
        return set(self._names) <= self.cluster.log_disk.data.registrations.keys()

    async def _keep_calling(self, process, client):
        while True:
            await asyncio.sleep(self.world.random.expovariate(1 / self._think_s))
            if self.requests_left <= 0 or process.terminated.is_set():
                return
            self.requests_left -= 1
            try:
                await self.workload.step(client)
            except* UnreadableResult:
                # An operator's commit has no results to give. The answer stands as unknown.
                if all(d.expires_ms != NEVER_MS for d in self.ledger.commits.values()):
                    raise
                self.world.count("caller: committed without a result")

    async def work(self):
        # The last requests are still under way when the faults stop.
        while self.requests_left > 0:
            await asyncio.sleep(0.05)

    def unsettled(self):
        return (f"{process} awaits an answer" for process in self._callers if process.is_alive)

    async def audit(self):
        async with self.cluster.client(asyncio.get_running_loop()) as client:
            try:
                await self.workload.verify(client, serializable=self.is_serializable)
            except Violated as violated:
                if left := [v for v in violated.violations if not self._is_excused(v)]:
                    self.world.fail(f"history: {left[0].kind}", str(Violated(left)))
        for name, count in self.workload.counts.items():
            self.world.counts[f"caller: {name}"] += count

    def _is_excused(self, violation):
        if self.ledger.data_was_lost:
            return True
        # An operation id is kept in the log alone, so it is lost with its commit record (rule 6).
        return (
            bool(self.ledger.lost_epochs)
            and violation.kind == "committed twice"
            and violation.detail.startswith("operation-")
        )


class HotKeys(BankAndLists):
    """Plain reads and appends on one key of each participant, where isolation is hardest."""

    share = 2
    mutants = (
        Mutant(
            "release read locks at the vote",
            "participant_sdk.state._open_store:OpenStore.prepare",
            "self.locks.finish(transaction_id, {})",
            "self.locks.release(transaction_id)",
            needs=("HotKeys",),
        ),
        Mutant(
            "recover prepared branches without their locks",
            "participant_sdk.state._open_store:OpenStore._recover",
            "in (*branch.writes, *branch.reads)}",
            "in ()}",
            needs=("HotKeys",),
        ),
    )

    def draw_mix(self):
        return replace(
            super().draw_mix(),
            transfers=0,
            one_shots=0.5,
            read_only=0.3,
            operation_ids=0.05,
            nesting=0,
            options=0,
            failures=0,
            pauses=0.2,
            keys=1,
        )
