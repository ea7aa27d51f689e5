"""A real daemon, clients and participants inside the test's own event loop."""

import contextlib
from dataclasses import dataclass

from coordinator.core import Settings
from coordinator.log.sqlite import SqliteLog
from coordinator.runtime.engine import Engine
from coordinator.server.daemon import Daemon
from coordinator.server.security import Security
from participant_sdk import Client, Participant, StateStore, TransactionOption
from tests.support.insides import Insides
from tests.support.waiting import until


@dataclass
class Number:
    value: int = 0


class World:
    """Everything that it starts is stopped when the test ends."""

    def __init__(self, folder):
        self.folder = folder
        self.address = "127.0.0.1:0"
        self.daemon = None
        self.security = Security()
        self.has_heartbeat = False
        self._participants = []
        self._stack = contextlib.AsyncExitStack()

    @property
    def core(self):
        return Insides(self.daemon.engine.epoch.core)

    async def start_daemon(self, log=None, *, restored=False, **settings):
        """Starts, or restarts on the same address. Keywords are fields of `Settings`."""
        await self.stop_daemon()
        log = log or SqliteLog(self.folder / "log")
        engine = Engine(log, Settings(**settings), restored=restored)
        daemon = Daemon(
            engine, self.address, "127.0.0.1:0", 0, self.security, has_heartbeat=self.has_heartbeat
        )
        self.daemon = await daemon.__aenter__()
        self.address = self.daemon.address

    async def stop_daemon(self):
        daemon, self.daemon = self.daemon, None
        if daemon is not None:
            await daemon.__aexit__()

    async def client(self):
        return await self._stack.enter_async_context(Client(self.address))

    def participant(self, name, resource=None):
        """Not yet started, so that the test can declare methods."""
        return Participant(name, resource or StateStore(self.folder / name), address=self.address)

    def counter(self, name, store=None, **store_settings):
        """A participant with integers by key, and `get`, `set` and `add`. Not yet started."""
        store = store or StateStore(self.folder / name, **store_settings)
        participant = self.participant(name, store)
        numbers = participant.numbers = store.state("numbers", Number)

        @participant.method(read_only=True)
        async def get(key: str = "k") -> int:
            return await numbers[key].read(lambda number: number.value)

        @participant.method(TransactionOption.CREATE_OR_JOIN, name="set")
        async def set_(value: int, key: str = "k") -> None:
            await numbers[key].update(lambda number: setattr(number, "value", value))

        @participant.method(TransactionOption.JOIN)
        async def add(amount: int, key: str = "k", then_raise: bool = False) -> int:
            def change(number):
                number.value += amount
                return number.value

            result = await numbers[key].update(change)
            if then_raise:
                raise ValueError(f"{name} refuses")
            return result

        return participant

    async def start(self, *participants, attached=True):
        for participant in participants:
            await participant.__aenter__()
            self._participants.append(participant)
            if attached:
                await until(lambda p=participant: p.is_attached)
        return participants[0] if len(participants) == 1 else participants

    async def stop(self, participant):
        self._participants.remove(participant)
        await participant.__aexit__()

    async def settled(self):
        """Waits until nothing is open, unconfirmed or held anywhere."""
        await until(
            lambda: (
                not self.core.transactions.open
                and not self.core.confirmations.pending
                and not any(p._host.branches.table for p in self._participants)
            )
        )

    async def close(self):
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.stop_daemon)
            for participant in self._participants:
                stack.push_async_callback(participant.__aexit__)
            stack.push_async_callback(self._stack.aclose)
            if self.daemon and (epoch := self.daemon.engine.serving()):
                epoch.core.check_invariants()
