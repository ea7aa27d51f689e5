"""The application's view of state: typed values, reached only through callbacks."""

import dataclasses
import inspect
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import msgspec

from participant_sdk import _fidelity, _json
from participant_sdk._errors import InvalidRequest, StateMismatch
from participant_sdk.resource import Work

if TYPE_CHECKING:
    from participant_sdk.state._store import StateStore

T = TypeVar("T")
R = TypeVar("R")

MAX_PAGE_SIZE = 10_000
_encode = msgspec.json.Encoder().encode


class State(Generic[T]):
    """One named state. `state[key]` is the entry for a key."""

    def __init__(self, store: "StateStore", name: str, kind: type[T]) -> None:
        _json.check_name(name, "state name")
        if "/" in name:
            raise ValueError(f'The state name "{name}" must not contain "/".')
        _check_kind(kind)
        self.name = name
        self._store = store
        self._kind = kind
        self._prefix = name + "/"
        self._decoder: Callable[[str], T] | None = None

    def __getitem__(self, key: str) -> "Entry[T]":
        return Entry(self, key)

    # Without this, Python would iterate by asking for the keys 0, 1, 2 and so on for ever.
    __iter__ = None

    async def keys(self, prefix: str = "", *, after: str = "", limit: int = 1000) -> list[str]:
        """A page of committed keys, in order. For the next page, pass its last key as `after`.

        It takes no locks and is no part of any transaction.
        """
        for text, what in ((prefix, "prefix"), (after, "key")):
            if text != "":
                _json.check_name(text, what)
        if not (isinstance(limit, int) and 0 < limit <= MAX_PAGE_SIZE):
            raise InvalidRequest(f"limit must be from 1 to {MAX_PAGE_SIZE:,}, not {limit!r}.")
        # Keys hold no control characters, so this is the first possible key past `after`.
        start = self._prefix + max(prefix, after and after + "\x01")
        keys = await self._store._opened().keys(self._prefix + prefix, start, limit)
        return [key.removeprefix(self._prefix) for key in keys]

    def _decode(self, text: str, key: str, what: str) -> T:
        if self._decoder is None:
            # Not earlier: the class may refer to ones that are defined after it.
            self._decoder = msgspec.json.Decoder(self._kind).decode
        try:
            return self._decoder(text)
        except msgspec.DecodeError as error:
            raise self._mismatch(key, what, str(error)) from None

    def _load(self, text: str, key: str) -> T:
        if not text:
            return self._kind()
        value = self._decode(text, key, "stored")
        # Decoding skips unknown fields, which would turn a renamed field into its default.
        if _encode(value).decode() != text and (
            field := _fidelity.unknown_field(msgspec.json.decode(text), value)
        ):
            raise self._mismatch(key, "stored", f"it has a field `{field}` that the class lacks")
        return value

    def _dump(self, value: T, key: str) -> str:
        text = _json.encode(value, "The state")
        if change := _fidelity.conversion(value, self._decode(text, key, "new")):
            raise self._mismatch(key, "new", f"{change}. Annotate it with its exact type")
        return text

    def _mismatch(self, key: str, what: str, cause: str) -> StateMismatch:
        kind = getattr(self._kind, "__name__", self._kind)
        return StateMismatch(f"The {what} value of {key!r} does not fit {kind}: {cause}.")


class Entry(Generic[T]):
    """One key of a state. Each callback gets a private copy of the value."""

    __slots__ = ("_key", "_state")

    def __init__(self, state: State[T], key: str) -> None:
        self._state = state
        self._key = key

    @overload
    def read(self) -> Coroutine[Any, Any, T]: ...

    @overload
    def read(self, function: Callable[[T], R]) -> Coroutine[Any, Any, R]: ...

    def read(self, function: Callable[[T], Any] = lambda value: value) -> Coroutine[Any, Any, Any]:
        """Returns what `function` makes of the value, under a shared lock."""
        return self._use(self._state._store._hosted().work(), function, writes=False)

    def update(self, function: Callable[[T], R]) -> Coroutine[Any, Any, R]:
        """Lets `function` change the value in place, and returns its result."""
        return self._use(self._state._store._hosted().work(), function, writes=True)

    def delete(self) -> Coroutine[Any, Any, None]:
        """Removes the key, whatever it holds."""
        return self._use(self._state._store._hosted().work(), _delete, writes=True)

    async def _use(
        self, use: AbstractAsyncContextManager[Work], function: Callable[[T], Any], writes: bool
    ) -> Any:
        state = self._state
        async with use as work:
            _json.check_name(self._key, "key")
            key = state._prefix + self._key
            if writes:
                work.check_writable()
            store, exclusive = state._store._opened(), writes or work.exclusive
            text = store.peek(work, key, exclusive)
            if text is None:
                text = await store.fetch(work, key, exclusive)
            if function is _delete:
                store.write(work.transaction_id, key, "")
                return None
            value = state._load(text, key)
            result = function(value)
            if inspect.iscoroutine(result):
                result.close()
                raise InvalidRequest("read and update take a plain function, not an `async def`.")
            if writes:
                if type(result) is state._kind and result != value == state._load(text, key):
                    raise InvalidRequest(
                        f"update must change {key!r} in place, but left it alone and returned "
                        f"another {type(value).__name__}, which would not be stored."
                    )
                store.write(work.transaction_id, key, state._dump(value, key))
            return result


def _delete(_: object) -> None:
    """Stands in for the callback of `delete`."""


def _check_kind(kind: Any) -> None:
    name = getattr(kind, "__name__", kind)
    try:
        value = kind()
    except TypeError as error:
        raise TypeError(f"{name}() must work with no arguments, for new keys: {error}") from None
    if isinstance(value, msgspec.Struct):
        frozen = value.__struct_config__.frozen
    elif dataclasses.is_dataclass(value):
        frozen = kind.__dataclass_params__.frozen
    elif isinstance(value, dict | list | set):
        frozen = False
    else:
        raise TypeError(f"State is a dataclass, msgspec.Struct, dict, list or set, not {name}.")
    if frozen:
        raise TypeError(f"{name} is frozen, but update() changes state in place.")
