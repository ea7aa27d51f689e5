"""The bank of the demo and the benchmarks: python -m coordinator.cli.demo.bank NAME FOLDER"""

import sys
from dataclasses import dataclass

from participant_sdk import Participant, StateStore, TransactionOption

OPENING_BALANCE = 1_000


@dataclass
class Account:
    balance: int = OPENING_BALANCE


@dataclass
class Receipt:
    amount: int = 0


def make_bank(name: str, store: StateStore, address: str | None = None) -> Participant:
    accounts = store.state("accounts", Account)
    receipts = store.state("receipts", Receipt)
    bank = Participant(name, store, address=address)

    @bank.method(TransactionOption.JOIN)
    async def change(account: str, amount: int, receipt: str = "") -> int:
        """Adds to a balance. A receipt records in the same transaction that it happened."""

        def add(state: Account) -> int:
            if state.balance + amount < 0:
                raise ValueError(f"{account} has only {state.balance}")
            state.balance += amount
            return state.balance

        def record(state: Receipt) -> None:
            state.amount += amount

        balance = await accounts[account].update(add)
        if receipt:
            await receipts[receipt].update(record)
        return balance

    @bank.method(read_only=True)
    async def balance(account: str) -> int:
        return await accounts[account].read(lambda state: state.balance)

    return bank


if __name__ == "__main__":
    make_bank(sys.argv[1], StateStore(sys.argv[2])).run()
