"""A value either arrives as it was given, or is refused."""

import dataclasses
import datetime
import functools
import threading
import uuid
from decimal import Decimal
from typing import Any, TypedDict
from unittest.mock import Mock
from zoneinfo import ZoneInfo

import msgspec
import pytest

from participant_sdk import Call, InvalidRequest, StateMismatch, TransactionError
from participant_sdk._base.values import codec, round_trip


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
        rate: float = 0.0,
    ) -> Any:
        return anything

    @participant.method
    async def taxed() -> Line:
        return TaxedLine(1, 2)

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


@pytest.mark.parametrize(
    "result",
    [
        Decimal("1.10"),
        {"total": Decimal("1E+3"), 7: (datetime.date(2020, 1, 1), {b"a"}), "n": [1, 1.0, True]},
        {"$txcoord": 1, "value": "1", "shape": "Decimal"},
    ],
)
async def test_an_unannotated_result_is_the_same_on_replay(client, result):
    runs = []

    async def work():
        runs.append(None)
        return result

    first, again = [await client.run(work, operation_id="once", request=None) for _ in range(2)]
    assert first is result and repr(again) == repr(result) and len(runs) == 1


@pytest.mark.parametrize(("result", "returns"), [(Line(1), None), (TaxedLine(1, 2), Line)])
async def test_a_result_that_would_replay_as_another_type_commits_nothing(
    client, orders, result, returns
):
    async def work():
        await orders["k"].update(lambda order: None)
        return result

    with pytest.raises(InvalidRequest, match="returns="):
        await client.run(work, operation_id="once", request=None, returns=returns)
    assert await orders.keys() == []
    for _ in range(2):
        again = await client.run(work, operation_id="once", request=None, returns=type(result))
        assert again == result


def test_plain_and_annotated_results_are_stored_as_their_json():
    assert codec.encode_for_replay({"a": [1, "2"]}, Any) == '{"a":[1,"2"]}'
    assert codec.encode_for_replay(Decimal("1.10"), Decimal) == '"1.10"'
    assert codec.decode_replay('"1.10"', Any) == "1.10"


def test_a_stored_result_cannot_name_a_class():
    with pytest.raises(TransactionError, match="does not fit"):
        codec.decode_replay('{"$txcoord":1,"value":"a","shape":"pathlib.Path"}', Any)


@dataclasses.dataclass
class Item:
    cents: int = 0
    note = ""


@dataclasses.dataclass
class Basket:
    items: dict[str, list[Item]] = dataclasses.field(default_factory=lambda: {"a": [Item()]})
    visits: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.visits = self.discount = 0
        self._size = len(self.items)
        self._lock = threading.Lock()

    @functools.cached_property
    def first(self):
        return self.items["a"][0]


@dataclasses.dataclass
class Shared:
    tags = []  # noqa: RUF012


@pytest.mark.parametrize(
    ("kind", "change", "text"),
    [
        (Basket, lambda basket: setattr(basket, "itmes", {}), "`itmes` is no field of Basket"),
        (Basket, lambda basket: setattr(basket.first, "cnets", 1), "`cnets` is no field of Item"),
        (Basket, lambda basket: setattr(basket.first, "note", "a"), "`note` is no field of Item"),
        (Basket, lambda basket: setattr(basket, "discount", 5), "`discount` is no field"),
        (Basket, lambda basket: setattr(basket, "visits", 1), "`visits`"),
        (Shared, lambda shared: shared.tags.append(1), "`Shared.tags` has no annotation"),
    ],
)
async def test_an_attribute_that_would_not_be_stored_is_refused(world, client, kind, change, text):
    state = (await world.start(world.participant("a"))).resource.state("state", kind)
    with pytest.raises(StateMismatch, match=text):
        await client.run(lambda: state["k"].update(change))


async def test_attributes_that_the_class_makes_by_itself_are_allowed(world, client):
    baskets = (await world.start(world.participant("a"))).resource.state("baskets", Basket)
    await client.run(lambda: baskets["k"].update(lambda b: b.items.update(b=[b.first])))
    assert (await client.run(baskets["k"].read))._size == 2


@dataclasses.dataclass
class Meeting:
    at: datetime.datetime | None = None


OSLO = datetime.datetime(2026, 3, 28, 9, tzinfo=ZoneInfo("Europe/Oslo"))


@pytest.fixture
async def meetings(world):
    participant = world.participant("a")

    @participant.method
    async def echo(at: datetime.datetime) -> datetime.datetime:
        return at

    @participant.method
    async def in_oslo() -> datetime.datetime:
        return OSLO

    await world.start(participant)
    return participant.resource.state("meetings", Meeting)


@pytest.mark.parametrize(
    "at",
    [
        OSLO,
        OSLO.timetz(),
        datetime.datetime(2026, 10, 25, 2, 30, fold=1),
        OSLO.replace(tzinfo=datetime.timezone(datetime.timedelta(seconds=90))),
    ],
)
async def test_a_time_that_would_lose_its_zone_is_refused(client, meetings, at):
    with pytest.raises(InvalidRequest, match="UTC"):
        await client.call("a", "echo", at=at)
    with pytest.raises(InvalidRequest, match="UTC"):
        await client.transact([Call("a", "echo", {"at": {at: 1}})], operation_id="listed")
    with pytest.raises(StateMismatch, match="UTC"):
        await client.run(lambda: meetings["k"].update(lambda meeting: setattr(meeting, "at", at)))


async def test_a_zone_is_refused_in_a_result_but_not_in_a_request(client, meetings):
    with pytest.raises(TransactionError, match="Europe/Oslo"):
        await client.call("a", "in_oslo")
    assert codec.encode_request([OSLO], "The request") == '["2026-03-28T09:00:00+01:00"]'


@pytest.mark.parametrize("zone", [datetime.UTC, ZoneInfo("UTC"), ZoneInfo("Etc/GMT-2")])
async def test_a_fixed_offset_is_kept(client, meetings, zone):
    at = OSLO.replace(tzinfo=zone)
    echoed = await client.send(Call("a", "echo", {"at": at}, returns=datetime.datetime))
    await client.run(lambda: meetings["k"].update(lambda meeting: setattr(meeting, "at", at)))
    stored = (await client.run(meetings["k"].read)).at
    assert echoed.isoformat() == stored.isoformat() == at.isoformat()


async def test_keys_that_would_fall_on_each_other_are_refused(client, orders):
    with pytest.raises(InvalidRequest, match="same string"):
        await client.call("a", "take", anything={1: "a", "1": "b"})


async def test_an_int_is_taken_for_a_float_only_if_it_loses_no_digit(client, orders):
    await client.call("a", "take", rate=2**60, anything=2**53 + 1)
    with pytest.raises(InvalidRequest, match="more digits"):
        await client.call("a", "take", rate=2**53 + 1)


async def test_a_result_with_a_field_that_its_annotation_lacks_is_refused(client, orders):
    with pytest.raises(TransactionError, match="unknown field `tax`"):
        await client.call("a", "taxed")


@dataclasses.dataclass
class Priced:
    count: int = 0
    total: int = 0

    def __post_init__(self):
        self.total = 3 * self.count


@dataclasses.dataclass
class Cart:
    lines: list[Priced] = dataclasses.field(default_factory=lambda: [Priced(1), Priced(2)])

    def __post_init__(self):
        self._loaded = uuid.uuid4()
        self._describe = self.__repr__
        self._seen = []


@pytest.fixture
async def cart(world):
    return (await world.start(world.participant("a"))).resource.state("carts", Cart)["k"]


async def test_a_class_may_compute_what_differs_at_each_load_and_what_is_new(client, cart):
    def add(cart):
        cart.lines.insert(0, Priced(5))
        for line in cart.lines:
            line.count += 1

    await client.run(lambda: cart.update(add))
    assert [line.total for line in (await client.run(cart.read)).lines] == [18, 6, 9]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda cart: setattr(cart.lines[0], "total", cart.lines[1].total), "in `total`"),
        (lambda cart: setattr(cart, "_loaded", uuid.uuid4()), "`_loaded` is no field"),
        (lambda cart: cart._seen.append(1), "`_seen` is no field"),
    ],
)
async def test_a_change_to_what_the_class_computes_is_refused(client, cart, change, text):
    with pytest.raises(StateMismatch, match=text):
        await client.run(lambda: cart.update(change))


async def test_checking_computed_fields_takes_linear_work(client, cart, monkeypatch):
    def count_up(cart):
        for line in cart.lines:
            line.count += 1

    await client.run(lambda: cart.update(lambda cart: cart.lines.extend(map(Priced, range(300)))))
    change = Mock(wraps=round_trip.SAME.change)
    monkeypatch.setattr(round_trip.SAME, "change", change)
    await client.run(lambda: cart.update(count_up))
    assert change.call_count < 3000


async def test_a_large_int_beside_its_own_float_reads_back(client, orders):
    def fill(order):
        order.extra, order.rate = 2**60 + 1, float(2**60 + 1)

    await client.run(lambda: orders["k"].update(fill))
    assert (await client.run(orders["k"].read)).extra == 2**60 + 1
    with pytest.raises(InvalidRequest, match="more digits"):
        await client.call("a", "take", rate=2**60 + 1, anything=2**60 + 1)
