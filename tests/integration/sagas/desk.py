"""A participant whose steps a test can script."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from participant_sdk import Command, StateStore, TransactionOption, current_step
from tests.support.waiting import until

HANG = object()


@dataclass
class Journal:
    lines: list[str] = field(default_factory=list)


class Desk:
    """`do` and `undo` write a line to a transactional journal. `charge` and `refund` are external.

    `script["do a"]` lists what the next calls do after their work: raise an error, or HANG.
    """

    def __init__(self, world, name):
        self.name = name
        self.script = defaultdict(list)
        # Every call, committed or not: its line, and its `current_step()`.
        self.calls = []
        store = StateStore(world.folder / name)
        self._journal = store.state("journal", Journal)
        self.participant = participant = world.participant(name, store)

        for verb in ("do", "undo", "charge", "refund"):
            is_external = verb in ("charge", "refund")
            declare = participant.method(
                TransactionOption.CREATE_OR_JOIN, name=verb, external=is_external
            )
            declare(self._method(verb))

        @participant.method
        async def read() -> list[str]:
            return await self._journal["k"].read(lambda journal: list(journal.lines))

    def _method(self, verb):
        async def method(what: str, size: int = 0) -> str:
            line = f"{verb} {what}"
            self.calls.append((line, current_step()))
            if verb in ("do", "undo"):
                await self._journal["k"].update(lambda journal: journal.lines.append(line))
            if self.script[line]:
                ending = self.script[line].pop(0)
                if ending is HANG:
                    await asyncio.Event().wait()
                raise ending
            return line + "." * size

        return method

    def step(self, what, compensate="undo", **options):
        return Command(self.name, "do", {"what": what}, compensate=compensate, **options)

    def charge(self, compensate="refund", **options):
        return Command(self.name, "charge", {"what": "card"}, compensate=compensate, **options)

    def seen(self, line):
        return [step for called, step in self.calls if called == line]

    async def journal(self):
        return await self.participant.client.call(self.name, "read")


async def reaches(saga, status):
    async def is_there():
        return await saga.status() is status

    await until(is_there)
