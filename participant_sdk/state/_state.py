"""The application's view of state: typed values, reached only through callbacks."""

import contextlib
import dataclasses
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from functools import cached_property, partial
from types import CoroutineType
from typing import Any, Generic, TypeVar, overload

import msgspec

from participant_sdk._base.errors import InvalidRequest, StateMismatch
from participant_sdk._base.values import annotations, codec, round_trip
from participant_sdk._base.values.decoder import Decoder
from participant_sdk._context.scope import scope_variable
from participant_sdk.resource import Host, Work
from participant_sdk.state._listings import PAST_ALL_KEYS
from participant_sdk.state._open_store import OpenStore

T = TypeVar("T")
R = TypeVar("R")

MAX_PAGE_SIZE = 10_000


class State(Generic[T]):
    """One named state. `state[key]` is the entry for a key."""

    def __init__(
        self, name: str, kind: type[T], hosted: Callable[[], Host], opened: Callable[[], OpenStore]
    ) -> None:
        codec.check_name(name, "state name")
        if "/" in name:
            raise ValueError(f'The state name "{name}" must not contain "/".')
        _check_kind(kind)
        self.name = name
        self._hosted = hosted
        self._opened = opened
        self._kind = kind
        self._prefix = name + "/"

    def __getitem__(self, key: str) -> "Entry[T]":
        return Entry(self, key)

    # Without this, Python would iterate by asking for the keys 0, 1, 2 and so on for ever.
    __iter__ = None

    def keys(
        self, prefix: str = "", *, after: str = "", limit: int = 1000
    ) -> Coroutine[Any, Any, list[str]]:
        """A page of keys, in order. For the next page, pass its last key as `after`.

        In a transaction it has that one's writes, and nobody else can add or remove a key of the
        page until the decision. Outside one, it has the committed keys and takes no locks.
        """
        return self._list(self._ambient_work(), prefix, after, limit)

    def _ambient_work(self) -> AbstractAsyncContextManager[Work] | None:
        return None if scope_variable.get().transaction is None else self._hosted().work()

    async def _list(
        self, use: AbstractAsyncContextManager[Work] | None, prefix: str, after: str, limit: int
    ) -> list[str]:
        async with use or self._ambient_work() or contextlib.nullcontext() as work:
            for text, what in ((prefix, "prefix"), (after, "key")):
                if text != "":
                    codec.check_name(text, what)
            if not (isinstance(limit, int) and 0 < limit <= MAX_PAGE_SIZE):
                raise InvalidRequest(f"limit must be from 1 to {MAX_PAGE_SIZE:,}, not {limit!r}.")
            # Keys hold no control characters, so this is the first possible key past `after`.
            start = self._prefix + max(prefix, after and after + "\x01")
            end = self._prefix + prefix + PAST_ALL_KEYS
            store = self._opened()
            if work is None:
                keys = await store.committed_keys(start, end, limit)
            else:
                keys = await store.keys(work, start, end, limit)
            return [key.removeprefix(self._prefix) for key in keys]

    # These are made at first use, as the class may refer to ones that are defined after it.

    @cached_property
    def _decoder(self) -> Decoder:
        try:
            return Decoder(self._kind)
        except TypeError as error:
            raise TypeError(f"{self._kind!r} cannot be state: {error}") from None

    @cached_property
    def _unannotated(self) -> str | None:
        return annotations.unannotated_container(self._kind)

    @cached_property
    def _computes(self) -> bool:
        """Whether code of its classes runs when a value is read."""
        hooks = ("__post_init__", "__attrs_attrs__")
        return self._decoder.uses_pydantic or any(
            hasattr(part, hook) for part in annotations.parts(self._kind) for hook in hooks
        )

    def _load(self, text: str, key: str) -> T:
        try:
            # Whole, or a renamed field would turn into its default.
            value: T = self._decoder.decode_stored(text, whole=True) if text else self._kind()
        except msgspec.DecodeError as error:
            raise self._mismatch(key, "stored", str(error)) from None
        return value

    def _dump(self, value: T, key: str, before: round_trip.Before | None) -> str:
        try:
            text = codec.encode(value, "The state")
            read = self._decoder.decode(text)
            comparison = round_trip.Comparison(before=before) if before else round_trip.SAME
            change = comparison.change(value, read)
            if self._computes and not change:
                # As `_load` will, or the key could be neither read nor updated again.
                self._decoder.decode_stored(text, whole=True)
        except codec.WouldChange as error:
            change = error.cause
        except msgspec.DecodeError as error:
            change = str(error)
        if self._unannotated:
            change = (
                f"`{self._unannotated}` has no annotation, so changes to it would not be stored. "
                "Declare it as a field, or as a ClassVar"
            )
        if change:
            raise self._mismatch(key, "new", change)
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
        return self._use(self._state._hosted().work(), function, writes=False)

    def update(self, function: Callable[[T], R]) -> Coroutine[Any, Any, R]:
        """Lets `function` change the value in place, and returns its result."""
        return self._use(self._state._hosted().work(), function, writes=True)

    def delete(self) -> Coroutine[Any, Any, None]:
        """Removes the key, whatever it holds."""
        return self._use(self._state._hosted().work(), _delete, writes=True)

    async def _use(
        self, use: AbstractAsyncContextManager[Work], function: Callable[[T], Any], writes: bool
    ) -> Any:
        state = self._state
        async with use as work:
            codec.check_name(self._key, "key")
            key = state._prefix + self._key
            if writes:
                work.check_writable()
            store, exclusive = state._opened(), writes or work.exclusive
            text = store.peek(work, key, exclusive)
            if text is None:
                text = await store.fetch(work, key, exclusive)
            # Before the callback: nothing may be awaited between reading a value and writing it.
            if writes and store.listings.bounds:
                text = await store.pass_listers(work, key, text, deletes=function is _delete)
            if function is _delete:
                store.write(work.transaction_id, key, "")
                return None
            value = state._load(text, key)
            before = None
            if writes and state._computes:
                before = round_trip.Before(value, partial(state._load, text, key))
            result = function(value)
            if isinstance(result, CoroutineType):
                result.close()
                raise InvalidRequest("read and update take a plain function, not an `async def`.")
            if writes:
                if type(result) is state._kind and result != value == state._load(text, key):
                    raise InvalidRequest(
                        f"update must change {key!r} in place, but left it alone and returned "
                        f"another {type(value).__name__}, which would not be stored."
                    )
                store.write(work.transaction_id, key, state._dump(value, key, before))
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
    elif round_trip.is_model(type(value)):
        frozen = kind.model_config.get("frozen", False)
    elif isinstance(value, dict | list | set):
        frozen = False
    else:
        raise TypeError(
            f"State is a dataclass, msgspec.Struct, Pydantic model, dict, list or set, not {name}."
        )
    if frozen:
        raise TypeError(f"{name} is frozen, but update() changes state in place.")
