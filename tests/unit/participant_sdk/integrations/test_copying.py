"""What a relayed request's handler gets is right, or raises."""

import collections
import contextvars
import dataclasses
import datetime
import io
import zoneinfo

import msgspec
import pytest

from participant_sdk.integrations._serving import copying


@dataclasses.dataclass
class User:
    name: str
    current = contextvars.ContextVar("current", default="nobody")


ANONYMOUS = User("")


def sent(packed):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(packed))


def copy(value):
    return copying.unpack(sent(copying.pack({"it": value})))["it"]


def test_a_constant_keeps_its_identity():
    assert copy([ANONYMOUS])[0] is ANONYMOUS
    assert copy(User("")) is not ANONYMOUS


def test_a_global_that_differs_there_is_not_taken_for_the_requests_own(monkeypatch):
    packed = sent(copying.pack({"it": ANONYMOUS}))
    monkeypatch.setattr(ANONYMOUS, "name", "xiao")
    assert type(copying.unpack(packed)["it"]) is copying.NotRelayed


@pytest.mark.parametrize(
    "value",
    [
        io.BytesIO(),
        collections.defaultdict(list),
        datetime.datetime(2026, 1, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("use", [bool, lambda v: isinstance(v, User), lambda v: setattr(v, "a", 1)])
def test_any_use_of_what_cannot_be_copied_raises(value, use):
    with pytest.raises(RuntimeError, match="could not be copied"):
        use(copy(value))


def test_a_context_variable_of_a_class_is_copied():
    here, there = contextvars.Context(), contextvars.Context()
    here.run(User.current.set, "ida")
    there.run(copying.unpack_context, sent(here.run(copying.pack_context)))
    assert there[User.current] == "ida"


def test_changes_go_back_but_a_replaced_object_is_left_as_it_was():
    ida, xiao, file = User("ida"), User("xiao"), io.BytesIO()
    here = {"changed": ida, "replaced": xiao, "file": file}
    there = copying.unpack(sent(copying.pack(here)))
    changes = copying.Changes(there)
    there["changed"].name, there["replaced"], there["new"] = "Ida", User("admin"), 1
    changed = copying.apply(sent(changes.to(there)), here)
    assert changed == {"changed": User("Ida"), "replaced": User("admin"), "new": 1}
    assert (ida.name, xiao.name) == ("Ida", "xiao")
