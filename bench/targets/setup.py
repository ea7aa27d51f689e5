"""How large a run of the targets is."""

from dataclasses import dataclass, replace
from pathlib import Path

from bench.repeats import Plan

CONCURRENCY = 256


@dataclass(frozen=True)
class Setup:
    plan: Plan
    # Of the usual site. The other sizes follow from it.
    accounts: int
    folder: Path
    # Ends the name of each file.
    suffix: str
    yardstick: Path | None
    bitronix: bool
    sql_yardstick: Path | None = None

    def stretched(self, factor: float) -> Plan:
        return replace(self.plan, seconds=self.plan.seconds * factor)
