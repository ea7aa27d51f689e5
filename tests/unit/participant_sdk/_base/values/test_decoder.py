"""A constraint or a validator is never ignored, and Pydantic's models work."""

import dataclasses
import subprocess
import sys
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, NewType, TypedDict
from zoneinfo import ZoneInfo

import annotated_types
import attrs
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field, PositiveInt

from participant_sdk import (
    Call,
    InvalidRequest,
    OperationIdConflict,
    Query,
    StateMismatch,
    TransactionError,
    UnreadableResult,
)


def positive(number):
    if number <= 0:
        raise ValueError("it must be above 0")
    return number


@pydantic.dataclasses.dataclass
class Checked:
    n: int = Field(default=1, gt=0)


@dataclasses.dataclass
class Plain:
    n: PositiveInt = 1


@dataclasses.dataclass
class ByDefault:
    n: int = Field(default=1, gt=0)


class Typed(TypedDict):
    n: Annotated[int, msgspec.Meta(gt=0)]


class Model(BaseModel):
    n: int = 1
    _positive = pydantic.field_validator("n")(positive)


@attrs.define
class Attrs:
    n: int = attrs.field(default=1, validator=attrs.validators.gt(0))


NUMBERS = [
    PositiveInt,
    PositiveInt | None,
    NewType("Cents", PositiveInt),
    Annotated[int, Field(gt=0)],
    Annotated[int, annotated_types.Interval(gt=0)],
    Annotated[int, annotated_types.Predicate(lambda n: n > 0)],
    Annotated[int, pydantic.AfterValidator(positive)],
    Annotated[int, msgspec.Meta(gt=0)],
]
CLASSES = [Checked, Plain, ByDefault, Typed, Model, Attrs]


def declare(participant, name, function, **annotations):
    function.__annotations__ = annotations
    participant.method(name=name)(function)


@pytest.mark.parametrize("kind", NUMBERS + CLASSES)
async def test_a_constraint_holds_for_arguments_results_replays_and_state(world, client, kind):
    is_class = kind in CLASSES
    good, bad = ({"n": 5}, {"n": -5}) if is_class else (5, -5)
    typed = kind(n=5) if is_class else 5
    participant, taken = world.participant("a"), []
    declare(participant, "take", lambda item: taken.append(item), item=kind)
    declare(participant, "give", lambda item: item, **{"return": kind})
    declare(participant, "echo", lambda item: item)
    state = participant.resource.state("items", list[kind])
    await world.start(participant)

    await client.call("a", "take", item=typed)
    assert taken == [typed]
    assert await client.send(Call("a", "give", {"item": good}, returns=kind)) == typed
    with pytest.raises(InvalidRequest, match=r"fit a\.take"):
        await client.call("a", "take", item=bad)
    with pytest.raises(TransactionError, match="does not fit its annotation"):
        await client.call("a", "give", item=bad)
    with pytest.raises(UnreadableResult):
        await client.send(Call("a", "echo", {"item": bad}, returns=kind))

    async def store(item):
        await state["k"].update(lambda items: items.append(item))

    async def returns_bad():
        await store(typed)
        return bad

    with pytest.raises(InvalidRequest, match="does not fit"):
        await client.run(returns_bad, operation_id="bad", request=None, returns=kind)
    with pytest.raises(StateMismatch):
        await client.run(lambda: store(bad))
    await client.run(lambda: store(typed))
    assert await client.run(state["k"].read) == [typed]


class Order(BaseModel):
    unit_price: Annotated[Decimal, Field(gt=0, alias="unitPrice")] = Decimal(1)
    tags: set[int] = set()
    at: datetime | None = None
    lines: list[Model] = []
    _draft: str = ""

    @pydantic.computed_field
    def double(self) -> Decimal:
        return 2 * self.unit_price


class Login(BaseModel):
    password: pydantic.SecretStr


@pytest.fixture
async def orders(world):
    participant = world.participant("a")

    @participant.method
    async def echo(order: Order, count: PositiveInt = 1) -> Order:
        return order

    await world.start(participant)
    return participant.resource.state("orders", Order)


async def test_a_model_is_an_argument_a_result_a_request_and_state(client, orders):
    order = Order(unitPrice=Decimal("1.10"), tags={0, 8}, lines=[Model(n=2)])
    assert await client.send(Call("a", "echo", {"order": order}, returns=Order)) == order
    assert (await client.call("a", "echo", order={"unitPrice": "2"}))["unit_price"] == "2"

    async def place() -> Order:
        await orders["k"].update(lambda stored: stored.lines.append(Model(n=2)))
        return await orders["k"].read()

    for request in (order, order.model_copy(update={"tags": {8, 0}})):
        placed = await client.run(place, operation_id="place", request=request)
        assert placed == Order(lines=[Model(n=2)])


async def test_unset_fields_stay_unset_and_others_see_plain_json(client, orders):
    order = Order(at=None, lines=[Model()])
    echoed = await client.send(Call("a", "echo", {"order": order}, returns=Order))
    assert echoed.model_dump(exclude_unset=True, round_trip=True) == {"at": None, "lines": [{}]}
    plain = {"unit_price": "1", "tags": [], "at": None, "lines": [{"n": 1}]}
    assert await client.call("a", "echo", order=order) == plain

    async def place() -> Order:
        await orders["k"].update(lambda stored: setattr(stored, "at", None))
        return await orders["k"].read()

    for _ in range(2):
        placed = await client.run(place, operation_id="place", request=order)
        assert placed.model_fields_set == {"at"}


@pytest.mark.parametrize("form", ["run", "transact", "saga"])
async def test_an_unset_field_and_its_default_are_different_requests(client, orders, form):
    def send(order):
        step = ("a", "echo", {"order": order})
        if form == "run":
            return client.run(orders["k"].read, operation_id="x", request=order, returns=Order)
        if form == "transact":
            return client.transact([Call(*step)], operation_id="x")
        return client.start_saga([Query(*step)], operation_id="x")

    for _ in range(2):
        await send(Order(lines=[Model()]))
    for other in (Order(lines=[Model()], at=None), Order(lines=[Model(n=1)])):
        with pytest.raises(OperationIdConflict):
            await send(other)


class Booking(BaseModel):
    first: int = 0
    last: int = 0

    @pydantic.model_validator(mode="after")
    def is_in_order(self):
        if self.first > self.last:
            raise ValueError("it ends before it begins")
        return self


async def test_a_models_validator_guards_arguments_results_requests_and_state(world, client):
    participant = world.participant("b")
    booking = participant.resource.state("bookings", Booking)["k"]

    @participant.method
    async def shorten(booking: Booking) -> Booking:
        booking.last -= 1
        return booking

    await world.start(participant)
    good, bad = Booking(first=1, last=2), Booking.model_construct(first=2, last=1)
    shorter = await client.send(Call("b", "shorten", {"booking": good}, returns=Booking))
    assert shorter == Booking(first=1, last=1)
    for refused in (
        lambda: client.call("b", "shorten", booking={"first": 2, "last": 1}),
        lambda: client.call("b", "shorten", booking=shorter),
        lambda: client.run(booking.read, operation_id="x", request=bad, returns=Booking),
        lambda: client.run(lambda: booking.update(lambda stored: setattr(stored, "first", 1))),
    ):
        with pytest.raises(TransactionError, match="it ends before it begins"):
            await refused()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"order": {"lines": [{"typo": 1}]}}, "typo"),
        ({"order": {}, "count": "5"}, "count"),
        ({"order": {}, "count": True}, "count"),
        ({"order": {"unitPrice": msgspec.Raw(b"1.00000000000000000001")}}, "as a string"),
        ({"order": Order(at=datetime(2026, 3, 28, tzinfo=ZoneInfo("Europe/Oslo")))}, "Oslo"),
        ({"order": Login(password="secret")}, "password"),
    ],
)
async def test_what_pydantic_would_drop_or_convert_is_refused(client, orders, arguments, text):
    with pytest.raises(InvalidRequest, match=text):
        await client.call("a", "echo", **arguments)


@pytest.mark.parametrize(("name", "value"), [("unit_price", Decimal(-5)), ("_draft", "lost")])
async def test_an_assignment_that_a_model_does_not_check_is_refused(client, orders, name, value):
    with pytest.raises(StateMismatch, match=name):
        await client.run(lambda: orders["k"].update(lambda order: setattr(order, name, value)))


class Mixed(msgspec.Struct):
    n: PositiveInt


@pydantic.dataclasses.dataclass
class Blob:
    data: bytes


@pytest.mark.parametrize(
    ("kind", "default", "text"),
    [
        (Mixed, None, "msgspec.Meta"),
        (Annotated[PositiveInt, msgspec.Meta(lt=9)], None, "do not mix"),
        (Annotated[datetime, annotated_types.Timezone(...)], None, "AwareDatetime"),
        (Blob, None, "base64"),
        (int, Field(gt=0), "Annotated"),
    ],
)
async def test_a_constraint_that_cannot_be_kept_stops_the_start(world, kind, default, text):
    participant = world.participant("a")
    declare(participant, "take", lambda item=default: None, item=kind)
    with pytest.raises(TypeError, match=text):
        await world.start(participant)


async def test_what_was_stored_unchecked_opens_and_can_only_be_mended(world, client):
    participant = await world.start(world.participant("a"))
    unchecked = participant.resource.state("items", dict[str, Any])

    async def store() -> int:
        await unchecked["k"].update(lambda item: item.update(n=-5))
        return -5

    await client.run(store, operation_id="old", request=None)
    await world.settled()
    await world.stop(participant)
    items = (await world.start(world.participant("a"))).resource.state("items", Plain)
    assert await client.run(store, operation_id="old", request=None, returns=PositiveInt) == -5
    assert await client.run(items["k"].read) == Plain(-5)
    with pytest.raises(StateMismatch, match="greater than 0"):
        await client.run(lambda: items["k"].update(lambda item: setattr(item, "n", -4)))
    await client.run(lambda: items["k"].update(lambda item: setattr(item, "n", 4)))


WITHOUT_PYDANTIC = """
import sys, typing, annotated_types
sys.modules["pydantic"] = None
from participant_sdk._base.values import codec
assert codec.decode_result("[1]", list[typing.Annotated[int, "a note"]]) == [1]
codec.decoder(typing.Annotated[int, annotated_types.Gt(0)])
"""


def test_without_pydantic_only_its_constraints_are_refused():
    ended = subprocess.run([sys.executable, "-c", WITHOUT_PYDANTIC], capture_output=True, text=True)
    assert "constraints need Pydantic" in ended.stderr.splitlines()[-1]


class Stamped(BaseModel):
    n: int = 0

    @pydantic.model_serializer(mode="wrap")
    def stamp(self, write):
        return write(self) | {"version": 1}


async def test_state_that_could_not_be_loaded_again_is_not_stored(world, client):
    state = (await world.start(world.participant("a"))).resource.state("state", Stamped)
    with pytest.raises(StateMismatch, match=r"new value.*version"):
        await client.run(lambda: state["k"].update(lambda _: None))


@dataclasses.dataclass
class Visited:
    n: PositiveInt = 1
    visits: int = dataclasses.field(default=0, init=False)


async def test_a_field_outside_the_constructor_is_kept_beside_a_constraint(world, client):
    participant = world.participant("a")
    declare(participant, "echo", lambda item: item, item=Visited, **{"return": Visited})
    entry = (await world.start(participant)).resource.state("state", Visited)["k"]

    await client.run(lambda: entry.update(lambda visited: setattr(visited, "visits", 2)))
    stored = await client.run(entry.read)
    assert (await client.send(Call("a", "echo", {"item": stored}, returns=Visited))).visits == 2
    with pytest.raises(StateMismatch, match="greater than 0"):
        await client.run(lambda: entry.update(lambda visited: setattr(visited, "n", 0)))
