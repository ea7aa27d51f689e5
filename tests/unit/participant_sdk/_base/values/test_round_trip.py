"""Any value of a supported type reads back the same, in type too, or is refused.

Each case is an annotation with a value of it. Where that is, or holds, `Any`, the value may be
anything. The judge is `describe`, which shares no code with the product.
"""

import collections
import dataclasses
import enum
import functools
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, ClassVar, NamedTuple, TypedDict
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from participant_sdk import Call, InvalidRequest, StateMismatch, StateStore
from participant_sdk._base.values import codec
from participant_sdk._client import one_shot
from participant_sdk._participant.methods import Method


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


class Point(NamedTuple):
    x: int
    y: Decimal


class Note(TypedDict):
    text: str


class Price(msgspec.Struct, omit_defaults=True):
    cents: int = 0


@attrs.define
class Part:
    weight: float = 0.0


@dataclasses.dataclass
class Line:
    unit: ClassVar[str] = "each"
    count: int = 1
    seen: int = dataclasses.field(default=0, init=False)


@dataclasses.dataclass
class TaxedLine(Line):
    tax: int = 0


class Model(pydantic.BaseModel):
    amount: Decimal
    at: datetime


class Address(pydantic.BaseModel, frozen=True, serialize_by_alias=True):
    zip_code: str | None = pydantic.Field(None, alias="zipCode")


class Patch(pydantic.BaseModel):
    id: UUID = pydantic.Field(default_factory=uuid4)
    note: str | None = None
    home: Address = Address()
    others: list[Address] = []
    by_year: pydantic.RootModel[dict[int, Address]] | None = None


def patch(fields, appended):
    made = Patch(**fields)
    made.others.extend(appended)
    return made


class Text(str):
    pass


class Moment(datetime):
    pass


def seen_line(count, seen):
    line = Line(count)
    line.seen = seen
    return line


FIXED = [UTC, ZoneInfo("UTC"), timezone(timedelta(hours=5, minutes=30))]
ZONES = st.sampled_from([None, *FIXED, ZoneInfo("Europe/Oslo"), timezone(timedelta(seconds=90))])
FINITE = st.floats(allow_nan=False, allow_infinity=False)
ADDRESSES = st.sampled_from([{}, {"zipCode": None}, {"zipCode": '":\t \t'}]).map(
    Address.model_validate
)
PATCH_FIELDS = {
    "id": st.uuids(),
    "note": st.none() | st.text(max_size=3),
    "home": ADDRESSES,
    "others": st.lists(ADDRESSES, max_size=2),
    "by_year": st.dictionaries(st.integers(), ADDRESSES, max_size=2),
}
PATCHES = st.builds(
    patch, st.fixed_dictionaries({}, optional=PATCH_FIELDS), st.lists(ADDRESSES, max_size=2)
)
# No value of these is ever refused, so a product that refused everything would fail.
SAFE_KEYS = {
    str: st.text(max_size=3),
    int: st.integers(),
    UUID: st.uuids(),
    date: st.dates(),
    Colour: st.just(Colour.RED),
    Level: st.just(Level.LOW),
}
SAFE = SAFE_KEYS | {
    bool: st.booleans(),
    float: FINITE,
    Decimal: st.decimals(),
    bytes: st.binary(max_size=4),
    bytearray: st.binary(max_size=4).map(bytearray),
    timedelta: st.timedeltas(),
    datetime: st.datetimes(timezones=st.sampled_from(FIXED)),
    int | float | bool | None: st.integers() | FINITE | st.booleans() | st.none(),
    Decimal | int: st.decimals() | st.integers(),
    Point: st.builds(Point, st.integers(), st.decimals()),
    Note: st.fixed_dictionaries({"text": st.text(max_size=3)}),
    Price: st.builds(Price, st.integers(0, 1)),
    Part: st.builds(Part, FINITE),
    Line: st.builds(seen_line, st.integers(), st.integers()),
}
RISKY = {
    str: st.sampled_from(["\ud800", Text("a")]),
    float: st.floats(),
    datetime: st.datetimes(timezones=ZONES) | st.just(Moment(2020, 1, 1)),
    time: st.times(timezones=ZONES),
    Line: st.builds(TaxedLine),
    Model: st.builds(Model, amount=st.decimals(-9, 9), at=st.datetimes(timezones=ZONES)),
    frozenset[Address]: st.frozensets(ADDRESSES),
    Annotated[bytes, pydantic.Field(max_length=3)]: st.binary(max_size=4),
    Annotated[timedelta, pydantic.Field(ge=timedelta.min)]: st.timedeltas(),
    Annotated[Decimal, pydantic.Field(ge=0)]: st.decimals(),
    Annotated[float, pydantic.Field(le=1e300)]: st.floats(),
    pydantic.PositiveInt: st.integers(),
}
HASHABLE = st.one_of(*SAFE_KEYS.values(), st.booleans(), st.floats(), st.just("1"), st.just(1))
ANYTHING = st.recursive(
    st.one_of(*SAFE.values(), *RISKY.values()),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.sets(HASHABLE, max_size=3)
        | st.frozensets(HASHABLE, max_size=3)
        | st.dictionaries(HASHABLE, inner, max_size=3)
        | st.dictionaries(st.text(max_size=1), inner, max_size=2).map(collections.OrderedDict)
    ),
    max_leaves=4,
)


@functools.cache
def box_of(kind):
    return dataclasses.make_dataclass("Box", [("item", kind, None)])


def containers(case):
    kind, values = case
    few = st.lists(values, max_size=3)
    return st.one_of(
        st.just((list[kind], few)),
        st.just((tuple[kind, ...], few.map(tuple))),
        st.just((box_of(kind), values.map(box_of(kind)))),
        st.sampled_from(list(SAFE_KEYS)).map(
            lambda key: (dict[key, kind], st.dictionaries(SAFE_KEYS[key], values, max_size=2))
        ),
    )


def cases(*leaves):
    sets = [(set[kind], st.sets(values, max_size=3)) for kind, values in SAFE_KEYS.items()]
    flat = st.sampled_from([*leaves, *sets])
    nested = flat | flat.flatmap(containers) | flat.flatmap(containers).flatmap(containers)
    return nested.flatmap(lambda case: st.tuples(st.just(case[0]), case[1]))


def describe(value):
    if isinstance(value, datetime | time):
        is_fixed = value.tzinfo is not None and value.tzinfo.utcoffset(None) is not None
        return type(value), value.isoformat(), None if is_fixed else (value.tzinfo, value.fold)
    if isinstance(value, dict):
        return type(value), [describe(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(describe(item)) for item in value)
    if dataclasses.is_dataclass(value):
        return type(value), [describe(getattr(value, f.name)) for f in dataclasses.fields(value)]
    if isinstance(value, pydantic.BaseModel):
        return type(value), describe(dict(value)), sorted(value.model_fields_set)
    return type(value), repr(value)


def through_state(kind, value):
    state = StateStore("never-opened").state("boxes", box_of(kind))
    return state._load(state._dump(box_of(kind)(value), "key", None), "key").item


def method_of(function, **annotations):
    function.__annotations__ = annotations
    method = Method("method", function, None, False, False, False)
    method.start("bank")
    return method


def through_argument(kind, value):
    request = one_shot.call_request(Call("bank", "method", {"item": value}))
    method = method_of(lambda item: None, item=kind)
    return method.read_arguments(request.call.arguments_json)["item"]


def through_bound_argument(kind, value):
    text = codec.encode_bound({"item": value}, "The arguments")
    return method_of(lambda item: None, item=kind).read_arguments(text)["item"]


def through_result(kind, value):
    async def give():
        return value

    try:
        method_of(give, **{"return": kind}).run("{}").send(None)
    except StopIteration as end:
        return codec.decode_result(end.value, kind)
    except TypeError as error:
        assert "does not fit its annotation" in str(error)
        raise InvalidRequest(str(error)) from None


def through_replay(kind, value):
    return codec.decode_replay(codec.encode_for_replay(value, kind), kind)


WAYS = [through_state, through_argument, through_bound_argument, through_result, through_replay]
quickly = settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))


def check_same_or_refused(way, kind, value):
    try:
        read = way(kind, value)
    except (InvalidRequest, StateMismatch):
        return
    assert describe(read) == describe(value)


@quickly
@given(cases(*SAFE.items()))
def test_an_ordinary_value_of_its_declared_type_reads_back_the_same(case):
    for way in WAYS:
        assert describe(way(*case)) == describe(case[1]), way


@quickly
@given(
    st.just((Patch, PATCHES)).flatmap(containers).flatmap(lambda c: st.tuples(st.just(c[0]), c[1]))
)
def test_a_model_keeps_its_values_and_which_of_them_are_set(case):
    for way in WAYS:
        assert describe(way(*case)) == describe(case[1]), way


@quickly
@given(cases(*RISKY.items()))
def test_an_awkward_value_reads_back_the_same_or_is_refused(case):
    for way in WAYS:
        check_same_or_refused(way, *case)


@pytest.mark.parametrize("way", [through_state, through_replay])
@quickly
@given(ANYTHING)
@example(frozenset([Address(zip_code=None)]))
def test_a_value_with_no_annotation_reads_back_the_same_or_is_refused(way, value):
    check_same_or_refused(way, Any, value)
    check_same_or_refused(way, dict[str, Any], {"inside": value})
