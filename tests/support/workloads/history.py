"""What was planned, seen and answered. It imports nothing of the product.

Every key holds a list and a balance. An append adds an element that names its step and its
transaction, so the final lists tell who committed, and in which order.
"""

from dataclasses import dataclass, field
from enum import StrEnum, auto

import msgspec

OPENING_BALANCE = 100


def label_of(transaction_id):
    """The random end of the id, which keeps the lists short."""
    return transaction_id[-12:]


def element_of(step, label):
    return f"{step}@{label}"


def parse_element(element):
    step, _, label = element.partition("@")
    return int(step), label


class Told(StrEnum):
    COMMITTED = auto()
    ABORTED = auto()
    UNKNOWN = auto()


@dataclass
class Row:
    elements: list[str] = field(default_factory=list)
    balance: int = OPENING_BALANCE


@dataclass
class Plan:
    """One transaction's intent. Its retries and duplicates are attempts of the same plan."""

    number: int
    # The caller's plan. A nested plan commits by itself, once for each attempt of its root.
    root: int
    # By step: the key, and the amount added to its balance.
    appends: dict[int, tuple[str, int]] = field(default_factory=dict)
    # By reading step: the plan's earlier appends to that key.
    must_see: dict[int, list[int]] = field(default_factory=dict)
    # It raises, aborts or breaks a rule, so it must never commit.
    doomed: bool = False
    operation_id: str | None = None


class Sighting(msgspec.Struct, array_like=True):
    """Code ran for `plan` in transaction `label`. Outside a transaction these are 0 and ""."""

    plan: int
    label: str
    step: int = 0
    key: str = ""
    elements: list[str] = []
    # The caller of a nested transaction was told that it aborted.
    aborted: bool = False


@dataclass
class Answer:
    """What a caller was told of one attempt. `began` and `ended` give the real-time order."""

    plan: int
    told: Told
    began: int
    ended: int
    # Empty if the caller never learned it.
    label: str = ""
    sightings: list[Sighting] = field(default_factory=list)
    note: str = ""


@dataclass
class History:
    plans: dict[int, Plan] = field(default_factory=dict)
    answers: list[Answer] = field(default_factory=list)
    # When each root plan was first sent.
    began: dict[int, int] = field(default_factory=dict)
    moment: int = 0

    def tick(self):
        self.moment += 1
        return self.moment
