"""One seed, from start to verdict."""

import asyncio
import contextlib
import functools
import gc
import logging
import sys
import warnings
from collections import Counter
from contextvars import Context
from dataclasses import dataclass
from unittest import mock

from participant_sdk._base.values import annotations
from tests.simulation.cluster import Cluster
from tests.simulation.feature import draw_features
from tests.simulation.ledger import Ledger
from tests.simulation.loop import Process
from tests.simulation.nemesis import Nemesis
from tests.simulation.world import World

# Longer than a keepalive, a transaction's timeouts and two rescans together.
SETTLE_LIMIT_S = 45.0
_LIMIT_S = 900.0
# Each restart of a participant would read the same annotations again, for a seventh of a run.
_remembering_annotations = mock.patch.multiple(
    annotations,
    parts=functools.lru_cache(annotations.parts),
    foreign_class=functools.lru_cache(annotations.foreign_class),
)


@dataclass
class Result:
    seed: int
    # The check that failed and why, or two empty strings.
    check: str
    explanation: str
    counts: Counter
    trace: list[str]


class Run:
    def __init__(self, world, kinds):
        self.world = world
        self.cluster = Cluster(world)
        self.ledger = Ledger(world)
        self.features = [kind(self) for kind in kinds]
        self.faults_are_on = True

    async def direct(self):
        world, features = self.world, self.features
        world.note("run", "has {}", ", ".join(type(feature).__name__ for feature in features))
        for feature in features:
            feature.configure()
        world.note("run", "settings {} {}", self.cluster.settings, self.cluster.store_settings)
        nemesis = Nemesis(world, self.cluster, [f for each in features for f in each.faults()])
        for node in self.cluster.nodes.values():
            node.start()
        striking = asyncio.create_task(nemesis.run())
        await asyncio.gather(*(feature.work() for feature in features))
        striking.cancel()
        await asyncio.wait([striking])
        self.faults_are_on = False
        world.note("run", "faults stop")
        for feature in features:
            feature.heal()
        await self.settle()
        world.note("run", "audits")
        for feature in features:
            await feature.audit()
        await self.settle()
        await self._stop()
        for feature in features:
            feature.finish()

    async def settle(self):
        deadline_s, pause_s = self.world.now_s + SETTLE_LIMIT_S, 0.1
        while left := next((what for each in self.features for what in each.unsettled()), None):
            if self.world.now_s > deadline_s:
                self.world.fail("everything resolves", f"After {SETTLE_LIMIT_S:g} s: {left}")
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 1.5, 1.0)

    async def _stop(self):
        self.world.note("run", "stops every process")
        self.cluster.is_stopping = True
        deadline_s = self.world.now_s + SETTLE_LIMIT_S
        for process in self.cluster.alive():
            process.terminated.set()
        while alive := self.cluster.alive():
            if self.world.now_s > deadline_s:
                self.world.fail("everything resolves", f"These do not stop: {alive}")
            await asyncio.sleep(0.05)


def run_seed(seed, *, forced=(), traced=False):
    """`forced` names features that the run has whatever the seed draws."""
    kinds = draw_features(seed, forced)
    return simulate(seed, lambda world: Run(world, kinds).direct(), traced=traced)


def play(script, seed=0):
    """For a test that tells one story: `simulate`, which raises if the script does."""
    result = simulate(seed, script)
    if result.check:
        raise AssertionError("\n".join(result.trace[-60:]))


def simulate(seed, script, *, traced=False):
    """Runs `await script(world)` in a process that no fault touches."""
    with _isolated(), _remembering_annotations:
        return Context().run(_simulate, seed, script, traced)


def _simulate(seed, script, traced):
    world = World(seed)

    async def main():
        try:
            await script(world)
        except Exception as error:
            world.scheduler.on_error("run", "raised", error)
        world.scheduler.is_stopped = True

    try:
        clocks = mock.patch.multiple("time", **_wall_clock(world))
        # A feature may enter patches here, which last for the run.
        with _logging_to(world), clocks, contextlib.ExitStack() as world.patches:
            Process(world.scheduler, "run").spawn(main())
            try:
                if not world.scheduler.run(_LIMIT_S):
                    world.fail("everything resolves", "The run hangs or spins.")
            except Exception as error:
                # Outside any process, as in a check. It fails this seed, and not the whole soak.
                world.scheduler.on_error("run", "raised", error)
        trace = world.trace.lines() if traced or world.violation else []
        check, explanation = world.violation or ("", "")
        return Result(seed, check, world.trace.shorten(explanation), world.counts.copy(), trace)
    finally:
        # From here to the end of `_isolated`, dead coroutines unwind, and may complain.
        sys.unraisablehook = lambda _: None
        world.scheduler.dispose()


def _wall_clock(world):
    return {"time": world.wall_time, "time_ns": lambda: int(world.wall_time() * 1e9)}


@contextlib.contextmanager
def _isolated():
    """The collector's timing depends on what ran before, so it waits until the run is over."""
    hook, was_enabled = sys.unraisablehook, gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # A killed process may have made a coroutine that it had no time to start.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            Context().run(gc.collect, 0)
        sys.unraisablehook = hook
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _logging_to(world):
    def divert(record):
        world.note(asyncio.get_running_loop(), "logs: {}", record.getMessage())
        return False

    logger = logging.getLogger("participant_sdk")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)
        logger.setLevel(level)
