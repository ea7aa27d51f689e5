"""Tries each rule in turn, and gives the verdicts."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from coordinator.cli.conform.rules import RULES, Skipped
from coordinator.cli.conform.stand_in import Absent, Broken, Interrupted
from coordinator.cli.conform.steps import Steps

_ATTEMPTS = 3
_SETTLING_ROUNDS = 5


class Verdict(Struct):
    rule: str
    statement: str
    result: Literal["passed", "failed", "skipped", "not tried"] = "not tried"
    cause: str = ""
    # The last messages, and for a failure the last lines that the participant printed.
    exchange: list[str] = []
    output: list[str] = []


async def try_rules(
    steps: Steps, names: Sequence[str], on_begin: Callable[[str], None]
) -> list[Verdict]:
    """Raises Unusable."""
    verdicts = {name: Verdict(name, RULES[name].__doc__ or "") for name in RULES}
    async with steps.running():
        await steps.attach()
        with contextlib.suppress(Absent):
            has_failed = False
            for name in names:
                on_begin(name)
                await _try(steps, verdicts[name], restart=has_failed)
                has_failed = verdicts[name].result == "failed"
                # All the others rest on this one.
                if has_failed and name == "commit":
                    break
            await _settle(steps, restart=has_failed)
    for name, violation in steps.record.violations.items():
        if (verdict := verdicts[name]).result != "failed":
            verdict.result = "failed"
            verdict.cause, verdict.exchange = violation.cause, violation.exchange
    return [v for v in verdicts.values() if v.rule in names or v.result == "failed"]


async def _try(steps: Steps, verdict: Verdict, restart: bool) -> None:
    """A participant that has failed a rule may be stuck, so the next rule restarts it."""
    for _ in range(_ATTEMPTS):
        steps.record.lines.clear()
        earlier = len(steps.record.branches)
        verdict.result, verdict.cause = "failed", ""
        try:
            if steps.stream.ended:
                await steps.attach()
            elif restart:
                await steps.kill()
            await RULES[verdict.rule](steps)
            verdict.result = "passed"
            return
        except Skipped as reason:
            verdict.result, verdict.cause = "skipped", str(reason)
            return
        except Broken as cause:
            verdict.cause = str(cause)
            return
        except Interrupted as cause:
            verdict.cause = f"{cause} That happened in each of {_ATTEMPTS} attempts."
        except Absent as cause:
            verdict.cause = str(cause)
            raise
        finally:
            verdict.exchange = list(steps.record.lines)
            failed = verdict.result == "failed"
            verdict.output = steps.process.output if steps.process and failed else []
            steps.tidy_up(list(steps.record.branches.values())[earlier:])


async def _settle(steps: Steps, restart: bool) -> None:
    """Leaves no prepared branch in the store. Only a Hello shows that an abort is done."""
    for pause in range(_SETTLING_ROUNDS):
        await asyncio.sleep(0.1 * pause)
        await (steps.kill() if restart else steps.cut())
        if not steps.hello.prepared:
            return
