"""The participants' methods, and the interpreter of steps that they share with callers."""

import asyncio
from typing import Protocol

import msgspec

from participant_sdk import (
    Call,
    TransactionAborted,
    TransactionError,
    TransactionOption,
    current_transaction,
)
from tests.support.workloads.history import Row, Sighting, element_of, label_of
from tests.support.workloads.plans import Step

Sightings = list[Sighting]


class Planned(Exception):
    """The application's own error."""


class Overdrawn(Exception):
    """Its message is the sighting that the refusal rests on."""


class Lists(Protocol):
    """Where a participant keeps its rows, inside the ambient transaction."""

    async def read(self, key: str) -> Row: ...

    async def update(self, key: str, change) -> None:
        """Locks the row, lets `change` alter it in place, and stores it."""


class _StateLists:
    def __init__(self, store):
        self._rows = store.state("rows", Row)

    def read(self, key):
        return self._rows[key].read()

    def update(self, key, change):
        return self._rows[key].update(change)


def install(participant, store):
    install_on(participant, _StateLists(store))


def install_on(participant, lists: Lists):
    async def perform(plan: int, steps: list[Step]) -> Sightings:
        sightings = []
        await interpret(participant.client, lists, plan, steps, sightings)
        return sightings

    async def rows(keys: list[str]) -> list[Row]:
        return [await lists.read(key) for key in keys]

    for option in TransactionOption:
        participant.method(option, name=option.name.lower())(perform)
    participant.method(name="read_only", read_only=True)(perform)
    participant.method(name="exclusive", exclusive=True)(perform)
    # Exclusive, so that the audit also shows that no lock was left behind.
    participant.method(exclusive=True)(rows)


def call_of(step):
    return Call(step.target, step.method, {"plan": step.plan, "steps": step.steps}, Sightings)


async def interpret(client, lists, plan, steps, sightings):
    """Runs the steps in the ambient transaction, and adds what they see to `sightings`."""
    transaction = current_transaction()
    # Reading `id` would have the coordinator told of the transaction at once.
    label = label_of(transaction._local.id) if transaction else ""
    sightings.append(Sighting(plan, label))

    def append(step, row):
        if row.balance + step.amount < 0:
            sighting = Sighting(plan, label, step.number, step.target, row.elements)
            raise Overdrawn(msgspec.json.encode(sighting).decode())
        row.balance += step.amount
        row.elements.append(element_of(step.number, label))

    async def call(step):
        try:
            sightings.extend(await client.send(call_of(step)))
        except TransactionError as error:
            if transaction and step.plan == plan:
                raise
            # The method was no part of this transaction, which goes on.
            own = isinstance(error, TransactionAborted) and error.transaction_id
            if own and step.plan and label_of(own) != label:
                sightings.append(Sighting(step.plan, label_of(own), aborted=True))

    for step in steps:
        match step.kind:
            case "read":
                row = await lists.read(step.target)
                sightings.append(Sighting(plan, label, step.number, step.target, row.elements))
            case "append":
                await lists.update(step.target, lambda row, step=step: append(step, row))
            case "call":
                await call(step)
            case "parallel":
                for error in await asyncio.gather(*map(call, step.steps), return_exceptions=True):
                    if error is not None:
                        raise error
            case "pause":
                await asyncio.sleep(step.amount / 1e6)
            case "raise":
                raise Planned(f"plan {plan} raises")
            case "abort":
                transaction.abort()
