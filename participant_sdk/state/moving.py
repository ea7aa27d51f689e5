"""Copies stopped stores to another storage, or to another count of partitions."""

# The targets are marked and filled, then the sources are retired, and only then are the targets
# released. So at no moment can both serve, and after a crash the same call finishes the move.

import contextlib
import hashlib
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from random import SystemRandom
from typing import Protocol, runtime_checkable

import msgspec

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk._base.partitions import Partitions
from participant_sdk._base.values import codec
from participant_sdk.resource import Origin
from participant_sdk.state._locations import Location, locate
from participant_sdk.state._move_mark import MARK_ID, MoveMark, take_mark
from participant_sdk.state._sqlite import SqliteStorage
from participant_sdk.state.storage import Changes, Stored
from txcoord.wire import ids

__all__ = ["move_store", "repartition"]

_PAGE_KEYS = 256
# What is written at once, to all targets together. A key weighs more than its text.
_BATCH_BYTES = 4 << 20
_KEY_BYTES = 256


async def move_store(name: str, source: Location, target: Location) -> int:
    """Copies the store of the stopped participant `name` to an empty place, and retires the source.

    It keeps its identity, its position and its prepared branches. Returns the number of keys that
    this call copied. Raises ResourceUnusable if it refuses. After any other error, call it again.
    """
    codec.check_name(name, "participant name")
    old, new = _Store(name, source), _Store(name, target)
    return await _move([old], [new], f'{new.place.title}, as "{name}"', None)


async def repartition(
    old: Partitions | str,
    new: Partitions,
    location: Callable[[str], Location],
    *,
    key: Callable[[str, str], str] = lambda state, key: key,
) -> int:
    """Like `move_store`, but deals the keys out to new stores. `old` may be a plain name.

    `location` gives what StateStore takes, for a participant's name. `key` gives the partition's
    key, for a state's name and a key in it.
    """
    if old == new:
        raise ValueError(f'"{new.name}" already has {new.count} partitions.')
    names = [old] if isinstance(old, str) else old.names
    sources = [_Store(name, location(name)) for name in names]
    targets = [_Store(name, location(name)) for name in new.names]

    def route(source: _Store, stored_key: str) -> _Store:
        state, _, own = stored_key.partition("/")
        chosen = key(state, own)
        if isinstance(old, Partitions) and old.of(chosen) != source.name:
            raise ResourceUnusable(
                f'"{source.name}" holds the key {own!r} of state "{state}", but {chosen!r} belongs '
                f'to "{old.of(chosen)}". Pass key= to say which key chooses its partition.'
            )
        return targets[new.index(chosen)]

    return await _move(sources, targets, f'the {new.count} partitions of "{new.name}"', route)


@runtime_checkable
class _Peekable(Protocol):
    """A storage whose `open` would stop the process that has it."""

    async def peek(self, transaction_id: str) -> Stored:
        """The store's id, its position and that one branch. It changes nothing."""


class _Store:
    def __init__(self, name: str, location: Location) -> None:
        self.name = name
        self.place = locate(location)
        self.storage = self.place.storage_for(name)
        self.title = f'The store of "{name}" in {self.place.title}'
        self.stored: Stored
        self.mark: MoveMark | None
        self.origins: list[Origin]
        self._is_open = False

    async def look(self) -> None:
        if isinstance(self.storage, _Peekable):
            self.stored, self.mark = take_mark(await self.storage.peek(MARK_ID))
        else:
            await self.open()

    async def open(self) -> None:
        if not self._is_open:
            stored = await self.storage.open(ids.new_identity(SystemRandom()))
            self.stored, self.mark = take_mark(stored)
            # Once it has a log, the coordinator has checked them.
            self.origins = self.mark.origins if self.mark and not stored.log.log_id else []
            self._is_open = True

    @property
    def stage(self) -> str:
        return self.mark.stage if self.mark else ""

    async def write(self, changes: Changes) -> None:
        """Leaves the position alone, or a move would carry an older copy past its quarantine."""
        changes.position, changes.log = self.stored.position, self.stored.log
        await self.storage.write(changes)

    async def set_mark(self, like: MoveMark, stage: str) -> None:
        self.mark = msgspec.structs.replace(
            like, stage=stage, store_id=self.stored.store_id, origins=self.origins
        )
        await self.write(Changes(branches={MARK_ID: msgspec.json.encode(self.mark).decode()}))

    async def pages(self) -> AsyncIterator[Sequence[str]]:
        start = ""
        while keys := await self.storage.keys(start, _PAGE_KEYS):
            yield keys
            start = keys[-1] + "\x01"


Route = Callable[[_Store, str], _Store]


async def _move(
    sources: list[_Store], targets: list[_Store], destination: str, route: Route | None
) -> int:
    """With no route, the one target becomes the one source."""
    async with contextlib.AsyncExitStack() as stack:
        for store in (*sources, *targets):
            stack.push_async_callback(store.storage.close)
        # A mistake is refused before any store is taken from its owner.
        for source in sources:
            if isinstance(source.storage, SqliteStorage) and not source.storage.path.exists():
                raise ResourceUnusable(f"There is no state store in {source.place.title}.")
            await source.look()
        _check_sources(sources, _plan(sources, targets), keeps_branches=route is None)
        for target in targets:
            await target.look()
        _check_targets(sources, targets)
        # One that has arrived may be serving.
        unfinished = [target for target in targets if target.stage != "arrived"]
        for store in (*unfinished, *sources):
            await store.open()
        plan = _plan(sources, targets)
        _check_sources(sources, plan, keeps_branches=route is None)
        _check_targets(sources, targets)

        count, mark = 0, _whole_copy(sources)
        if mark is None:
            mark = MoveMark("arriving", "", plan, secrets.token_hex(8), destination)
            origins = _origins(sources) if route else sources[0].origins
            for target in targets:
                await _prepare(target, mark, origins, None if route else sources[0].stored)
            for source in sources:
                count += await _copy(source, route or (lambda *_: targets[0]))
            for source in sources:
                await source.set_mark(mark, "leaving")
        for target in unfinished:
            await target.set_mark(mark, "arrived")
        for source in sources:
            await source.set_mark(mark, "left")
    return count


def _plan(sources: list[_Store], targets: list[_Store]) -> str:
    names = [*(source.stored.store_id for source in sources), *(t.name for t in targets)]
    return hashlib.sha256("\n".join(names).encode()).hexdigest()[:16]


def _origins(sources: list[_Store]) -> list[Origin]:
    """The coordinator does not know a source that has never served, but knows where it is from."""
    each = (s.origins or [Origin(s.name, s.stored.store_id, s.stored.position)] for s in sources)
    return sorted({origin for origins in each for origin in origins})


def _check_sources(sources: list[_Store], plan: str, *, keeps_branches: bool) -> None:
    is_unfinished = any(source.stage == "leaving" for source in sources)
    for source in sources:
        if (mark := source.mark) and mark.stage != "arrived":
            if mark.stage == "left" and not (is_unfinished and mark.plan == plan):
                raise ResourceUnusable(f"{source.title} has already moved to {mark.destination}.")
            if mark.stage == "arriving" or mark.plan != plan:
                raise ResourceUnusable(
                    f"{source.title} is in the middle of a move to {mark.destination}. "
                    "Finish that one first."
                )
        if not source.stored.position:
            raise ResourceUnusable(
                f"{source.title} has never been used, so there is nothing to move. "
                "Check the name and the place."
            )
        # Without its evidence, an applied commit would be reported as one to make up for (rule 13).
        if not keeps_branches and source.stored.branches:
            raise ResourceUnusable(
                f"{source.title} has unfinished commits. Run its participant with no callers "
                "until `txcoord participants` has shown none unconfirmed or in doubt for a few "
                "seconds, and stop it again."
            )


def _check_targets(sources: list[_Store], targets: list[_Store]) -> None:
    plan, whole = _plan(sources, targets), _whole_copy(sources)
    for target in targets:
        mark = target.mark if target.stage in ("arriving", "arrived") else None
        if whole and not (mark and mark.attempt == whole.attempt):
            raise ResourceUnusable(
                f"{target.title} is not where the move went. Run it again to {whole.destination}."
            )
        is_ours = whole or (mark and mark.stage == "arriving" and mark.plan == plan)
        if target.stored.position and not is_ours:
            raise ResourceUnusable(
                f"{target.title} is not empty, and is never replaced. Choose another place."
            )


def _whole_copy(sources: list[_Store]) -> MoveMark | None:
    """The mark of an earlier attempt, if that retired them all. Else one may have served since."""
    attempts = {s.mark and s.stage in ("leaving", "left") and s.mark.attempt for s in sources}
    return sources[0].mark if len(attempts) == 1 and all(attempts) else None


async def _prepare(
    target: _Store, mark: MoveMark, origins: list[Origin], original: Stored | None
) -> None:
    """Marks it, and empties what an earlier attempt left."""
    stale = list(target.stored.branches)
    target.stored = original or Stored(target.stored.store_id, 1, target.stored.log, {})
    target.origins = origins
    await target.set_mark(mark, "arriving")
    async for keys in target.pages():
        await target.write(Changes(values=dict.fromkeys(keys)))
    await target.write(Changes(ended=stale))
    await target.write(Changes(branches=dict(target.stored.branches)))


async def _copy(source: _Store, route: Route) -> int:
    count = size_bytes = 0
    shares = defaultdict[_Store, Changes](Changes)

    async def flush() -> None:
        while shares:
            target, changes = shares.popitem()
            await target.write(changes)

    async for keys in source.pages():
        for key, value in (await source.storage.read(keys)).items():
            shares[route(source, key)].values[key] = value
            size_bytes += _KEY_BYTES + len(value)
            if size_bytes >= _BATCH_BYTES:
                size_bytes = 0
                await flush()
        count += len(keys)
    await flush()
    return count
