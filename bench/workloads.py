"""Transfers between banks: which accounts they pick, and in which form they are sent."""

import bisect
import itertools
import json
import random
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache

import grpc

from bench.load import Operation, closed_loop, open_loop
from bench.moves import Move, change, saga_steps
from bench.repeats import Contender
from bench.sites import Site
from participant_sdk import AbortReason, Call, Overloaded, TransactionAborted
from txcoord.v1.coordinator_pb2 import MethodCall, TransactRequest

Send = Callable[[Site, Sequence[Move]], Awaitable[None]]

_ZIPF_EXPONENT = 0.99
_UNARY_TIMEOUT_S = 60.0


async def _one_shot(site: Site, moves: Sequence[Move]) -> None:
    await site.client.transact([change(move) for move in moves], attempts=1)


async def _interactive(site: Site, moves: Sequence[Move]) -> None:
    async with site.client.transaction():
        for bank, account, amount in moves:
            await site.client.call(bank, "change", account=str(account), amount=amount)


async def _read_only(site: Site, moves: Sequence[Move]) -> None:
    calls = [Call(bank, "balance", {"account": str(account)}) for bank, account, _ in moves]
    await site.client.transact(calls, read_only=True, attempts=1)


async def _unary(site: Site, moves: Sequence[Move]) -> None:
    """As another language would: one plain RPC, and no SDK."""
    request = TransactRequest(
        calls=[
            MethodCall(
                participant=bank,
                method="change",
                arguments_json=json.dumps({"account": str(account), "amount": amount}),
            )
            for bank, account, amount in moves
        ]
    )
    try:
        await site.transact_rpc(request, metadata=site.metadata, timeout=_UNARY_TIMEOUT_S)
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.ABORTED:
            raise TransactionAborted(AbortReason.REQUESTED, error.details() or "") from None
        if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise Overloaded(error.details()) from None
        raise


async def _saga(site: Site, moves: Sequence[Move]) -> None:
    await (await site.client.start_saga(saga_steps(moves))).result()


async def _function(site: Site, moves: Sequence[Move]) -> None:
    await (await site.client.start_saga(Call(moves[0][0], "in_turn", {"moves": moves}))).result()


MODES: dict[str, Send] = {
    "interactive": _interactive,
    "one-shot": _one_shot,
    "read-only": _read_only,
    "unary": _unary,
    "saga": _saga,
    "function": _function,
}


@cache
def _zipf_weights(accounts: int) -> Sequence[float]:
    return array("d", itertools.accumulate(r**-_ZIPF_EXPONENT for r in range(1, accounts + 1)))


def _uniform(accounts: int, _is_last: bool) -> int:
    return int(random.random() * accounts)


def _zipf(accounts: int, _is_last: bool) -> int:
    weights = _zipf_weights(accounts)
    return bisect.bisect_left(weights, random.random() * weights[-1])


def _hot(accounts: int, is_last: bool) -> int:
    return 0 if is_last else _uniform(accounts, is_last)


KEYS = {"uniform": _uniform, "zipf": _zipf, "hot": _hot}


@dataclass(frozen=True)
class Workload:
    """The first bank pays 1 to each of the others. Aborts are not retried."""

    mode: str = "one-shot"
    keys: str = "uniform"
    participants: int = 2
    # Each transfer picks its banks from all of the site's, where otherwise it takes the first.
    scattered: bool = False

    def __str__(self) -> str:
        keys = [] if self.keys == "uniform" else [f"{self.keys} keys"]
        banks = [] if self.participants == 2 else [f"{self.participants} participants"]
        return ", ".join([self.mode, *keys, *banks])

    def operation(self, site: Site, send: Send | None = None) -> Operation:
        send = send or MODES[self.mode]
        pick, count = KEYS[self.keys], self.participants
        banks, scattered = list(site.ledgers.items()), self.scattered
        amounts = [0] * count if self.mode == "read-only" else [1 - count, *[1] * (count - 1)]

        async def transfer() -> None:
            chosen = random.sample(banks, count) if scattered else banks
            moves = []
            for number in range(count):
                bank, ledger = chosen[number]
                moves.append((bank, pick(ledger.accounts, number == count - 1), amounts[number]))
            await send(site, moves)
            for bank, account, amount in moves:
                site.ledgers[bank].balances[account] += amount

        return transfer

    def closed(self, site: Site, concurrency: int) -> Contender:
        callers = [self.operation(site)] * concurrency
        return Contender(lambda seconds: closed_loop(callers, seconds))

    def open(self, site: Site, rate: float) -> Contender:
        operation = self.operation(site)
        return Contender(lambda seconds: open_loop(operation, rate, seconds))
