"""A value either arrives as it was given, or is refused."""

import dataclasses
import datetime
import uuid
from decimal import Decimal
from typing import Any, TypedDict

import msgspec
import pytest

from participant_sdk import Call, InvalidRequest, StateMismatch


@dataclasses.dataclass(frozen=True)
class Line:
    cents: int = 0


@dataclasses.dataclass(frozen=True)
class TaxedLine(Line):
    tax: int = 0


class Tagged(msgspec.Struct, tag=True, rename="camel", omit_defaults=True):
    unit_price: int = 0


class Note(TypedDict, total=False):
    text: str


@dataclasses.dataclass(eq=False)
class Order:
    lines: list[Line] = dataclasses.field(default_factory=list)
    by_number: dict[int, Decimal] = dataclasses.field(default_factory=dict)
    extra: Any = None
    rate: float = 0.0
    count: int = 0

    def __post_init__(self):
        self.count = len(self.lines)


@pytest.fixture
async def orders(world):
    participant = world.participant("a")
    state = participant.resource.state("orders", Order)

    @participant.method
    async def take(
        lines: list[Line] = (),
        tagged: dict[uuid.UUID, Tagged] | None = None,
        note: Note | None = None,
        unique: frozenset[Line] = frozenset(),
        anything: Any = None,
    ) -> Any:
        return anything

    await world.start(participant)
    return state


async def test_state_that_would_read_back_as_something_else_is_refused(client, orders):
    for field, value in [
        ("extra", {7: 5}),
        ("extra", {"price": Decimal("1.10")}),
        ("extra", [datetime.date(2020, 1, 1)]),
        ("extra", {"a"}),
        ("extra", {"pair": (1, 2)}),
        ("extra", Line(1)),
        ("lines", [TaxedLine(1, 2)]),
        ("rate", 2**53 + 1),
    ]:
        with pytest.raises(StateMismatch, match="would read back"):
            async with client.transaction():
                await orders["k"].update(lambda order, f=field, v=value: setattr(order, f, v))


async def test_state_that_reads_back_alike_is_stored(client, orders):
    def fill(order):
        order.lines, order.rate = [Line(1)], 2
        order.by_number[7], order.extra = Decimal("1.10"), {"pair": [1, 10**40]}

    async with client.transaction():
        await orders["k"].update(fill)
        order = await orders["k"].read()
    assert dataclasses.astuple(order) == ([(1,)], {7: Decimal("1.10")}, {"pair": [1, 10**40]}, 2, 1)


async def test_a_misspelt_field_inside_an_argument_is_refused(client, orders):
    key = uuid.UUID(int=255).hex.upper()
    for arguments in [
        {"lines": [{"cents": 1}, {"typo": 1}]},
        {"tagged": {key: {"type": "Tagged", "typo": 1}}},
        {"note": {"typo": ""}},
        {"unique": [{"typo": 1}]},
    ]:
        with pytest.raises(InvalidRequest, match="typo"):
            await client.call("a", "take", **arguments)
    tagged = {key: {"type": "Tagged", "unitPrice": 0}}
    await client.call("a", "take", tagged=tagged, lines=[{}], unique=[Line(1)], anything={"a": {}})


async def test_a_set_is_the_same_request_in_whatever_order_it_iterates(client, orders):
    one, other = {0, 8}, {8, 0}
    assert list(one) != list(other)

    def calls(numbers):
        return [Call("a", "take", {"anything": {"z": 1, "a": Order(extra=[numbers])}})]

    [result] = await client.transact(calls(one), operation_id="listed")
    assert list(result) == ["z", "a"]
    assert await client.transact(calls(other), operation_id="listed") == [result]

    async def nothing() -> None: ...

    await client.run(nothing, operation_id="run", request=one)
    await client.run(nothing, operation_id="run", request=other)
