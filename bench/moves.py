"""Changes to balances, as calls, as steps, and in what the banks offer beyond the demo."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from participant_sdk import (
    Call,
    Command,
    Flow,
    Participant,
    Transaction,
    TransactionOption,
    current_transaction,
)

# A bank, an account and the amount to add to it.
Move = tuple[str, int, int]

APPROVAL = "approval"


def change(move: Move) -> Call[Any]:
    bank, account, amount = move
    return Call(bank, "change", {"account": str(account), "amount": amount})


def saga_steps(moves: Sequence[Move]) -> list[Command]:
    # No step fails here, and the audit would show a compensation.
    return [
        Command(bank, "change", {"account": str(account), "amount": amount}, compensate="change")
        for bank, account, amount in moves
    ]


def offer_follow_ups(bank: Participant, add: Callable[..., Awaitable[int]]) -> None:
    """`add` is the function of the bank's method "change"."""

    @bank.method(TransactionOption.JOIN)
    async def change_and_enqueue(account: str, amount: int, then: Move) -> None:
        await add(account, amount)
        cast(Transaction, current_transaction()).enqueue(change(then))

    @bank.saga
    async def in_turn(flow: Flow, moves: list[Move]) -> None:
        for step in saga_steps(moves):
            await flow.step(step)

    @bank.saga
    async def once_approved(flow: Flow, moves: list[Move]) -> None:
        """Makes the first move at once."""
        first, *others = saga_steps(moves)
        await flow.step(first)
        await flow.wait(APPROVAL)
        for step in others:
            await flow.step(step)
