"""What all parts of a core have in common, so that each names only the other parts that it uses."""

from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from coordinator.core.base.clock import Clock
from coordinator.core.base.effects import Effects
from coordinator.core.base.history import History
from coordinator.core.base.settings import Settings
from coordinator.core.base.stats import Stats


class Base(NamedTuple):
    settings: Settings
    clock: Clock
    effects: Effects
    stats: Stats
    random: Random
    history: History


@dataclass
class Part:
    base: Base

    def __post_init__(self) -> None:
        self.settings, self.clock, self.effects, self.stats, self.random, self.history = self.base
