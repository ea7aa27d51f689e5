"""One owner of a bridged store meets a fault at a chosen request, and another takes over.

The second owner undoes the first one's work, as that is when a late write does harm.
"""

import asyncio
import contextlib
import math

from participant_sdk import ResourceUnusable
from participant_sdk.state.storage import Changes
from tests.simulation.bridge import small_bridge
from tests.support.key_values import MemoryKeyValues

# After an error the owner goes on. A request that is held lands when the other owner has made a
# chosen number of requests: "late" has reported an error by then, and "frozen" is still waiting.
FAULTS = ("lost", "landed", "killed before", "killed after", "late", "frozen")
_JOURNAL_BYTES = 130
_LONG = "x" * 33_000
_FIRST = (
    {"values": {"a": "1", "b": "1"}, "branches": {"t": "prepared"}},
    {"values": {"a": "2", "b": None, "c": "2"}, "branches": {"t": None, "u": "prepared" * 20}},
    {"values": {"c": None, "d": _LONG}, "ended": ["t"]},
    {"values": {"a": "3", "d": "3"}, "ended": ["u"]},
)
_SECOND = (
    {"values": {"a": "1", "b": "1", "c": None, "d": None}, "branches": {"t": "prepared"}},
    {"values": {"e": "y" * _JOURNAL_BYTES}, "ended": ["u"]},
)


class _Requests(MemoryKeyValues):
    """Calls `meet(number, is_write, action)` in place of each request."""

    def __init__(self, data, meet):
        super().__init__(data)
        self._meet = meet
        self.count = 0

    async def reading(self, action, is_write=False):
        self.count += 1
        return await self._meet(self.count, is_write, action)

    async def writing(self, key, action):
        return await self.reading(action, True)


class _Model:
    def __init__(self, position=0, values=(), branches=()):
        self.position, self.values, self.branches = position, dict(values), dict(branches)

    def after(self, changes):
        values = {k: v for k, v in (self.values | changes.values).items() if v is not None}
        branches = (self.branches | changes.branches).items()
        return _Model(changes.position, values, (b for b in branches if b[0] not in changes.ended))

    def __eq__(self, other):
        return vars(self) == vars(other)

    def __repr__(self):
        return repr(vars(self)).replace(_LONG, "...")


async def _opened(storage):
    stored = await storage.open("id")
    values = await storage.read("abcde")
    assert list(await storage.keys("", 10)) == sorted(values)
    return _Model(stored.position, values, stored.branches)


class Takeover:
    """Raises AssertionError if the store is ever other than what its owners were told."""

    def __init__(self, fault=None, at=math.inf, released_at=math.inf):
        self._fault, self._at, self._released_at = fault, at, released_at
        self._data = {}
        self.first = _Requests(self._data, self._meet_first)
        self.second = _Requests(self._data, self._meet_second)
        # The numbers of the first owner's requests that were writes.
        self.writes = []
        # What the store may hold: all that was acknowledged, and perhaps the write in flight.
        self._possible = [_Model()]
        self._stopped, self._released = asyncio.Event(), asyncio.Event()
        self._late = None
        self._had_opened = self._is_taken = False

    async def run(self):
        first = asyncio.create_task(self._run_first())
        try:
            await self._stopped.wait()
            if self._fault in ("killed before", "killed after"):
                first.cancel()
            expected = await self._run_second()
            await self._release()
            await asyncio.wait([first])
            if not first.cancelled():
                first.result()
        finally:
            first.cancel()
        # Twice, since the first opening applies the journal that may hide a damaged row.
        for _ in range(2):
            found = await _opened(small_bridge(MemoryKeyValues(self._data), _JOURNAL_BYTES))
            assert found == expected, f"The store holds {found}, not {expected}."
        rows = {key for key, value in self._data.items() if b":" in value}
        needed = {f"v.{key}" for key in found.values} | {f"b.{t}" for t in found.branches}
        assert rows - {"head", "meta", "evicted"} == needed, f"Rows were left behind: {rows}"

    async def _run_first(self):
        storage = small_bridge(self.first, _JOURNAL_BYTES)
        with contextlib.suppress(ResourceUnusable):
            await storage.open("id")
            # If it was frozen while it started, it may rightly be the newer owner.
            self._had_opened = not self.second.count
            possible = self._possible
            for write in _FIRST if self._had_opened else ():
                is_deposed = self._is_taken
                changes = Changes(possible[0].position + 1, **write)
                possible.append(possible[0].after(changes))
                await storage.write(changes)
                assert not is_deposed, "A deposed owner's write was acknowledged."
                del possible[0]
        self._stopped.set()

    async def _run_second(self):
        while True:
            with contextlib.suppress(ResourceUnusable):
                storage = small_bridge(self.second, _JOURNAL_BYTES)
                model = await _opened(storage)
                self._is_taken = True
                assert model in self._possible, f"It opens as {model}, not {self._possible}."
                for write in _SECOND:
                    changes = Changes(model.position + 1, **write)
                    self._possible = [model, model := model.after(changes)]
                    await storage.write(changes)
                return model
            assert not self._had_opened, "The newer owner was deposed."

    async def _meet_first(self, number, is_write, action):
        await asyncio.sleep(0)
        if is_write:
            self.writes.append(number)
        fault = self._fault
        if fault in ("lost", "landed", "late") and number == self._at:
            if fault == "landed":
                action()
            elif fault == "late":
                self._late = action
            raise OSError("simulated error")
        if fault in ("killed before", "killed after", "frozen") and number >= self._at:
            if fault == "killed after" and number == self._at:
                action()
            self._stopped.set()
            await self._released.wait()
        return action()

    async def _meet_second(self, number, is_write, action):
        await asyncio.sleep(0)
        if number == self._released_at:
            await self._release()
        return action()

    async def _release(self):
        if not self._released.is_set():
            self._released.set()
            if self._late is not None:
                self._late()
            # The first owner gets as far as it can.
            await asyncio.sleep(1)
