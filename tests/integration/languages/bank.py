"""The SDK's participant for `txcoord conform`: bank.py [DATABASE_URL]"""

import os
import sys
from dataclasses import dataclass

from participant_sdk import Participant, StateStore, TransactionOption


@dataclass
class Account:
    balance: int = 0


def on_state():
    store = StateStore(os.environ["TXCOORD_CONFORM_DIR"])
    accounts = store.state("accounts", Account)

    async def read(account):
        return await accounts[account].read(lambda state: state.balance)

    async def add(account, amount):
        def change(state):
            state.balance += amount
            return state.balance

        return await accounts[account].update(change)

    return store, read, add


def on_sql(url):
    from sqlalchemy import text
    from sqlalchemy.ext.asyncio import create_async_engine

    from participant_sdk.sql import SQLAlchemy

    database = SQLAlchemy(create_async_engine(url))
    upsert = "on conflict (name) do" if url.startswith("postgres") else "on duplicate key"
    upsert += " update set" if url.startswith("postgres") else " update"

    async def read(account):
        async with database.connection() as connection:
            query = text("select balance from accounts where name = :account")
            return await connection.scalar(query, {"account": account}) or 0

    async def add(account, amount):
        async with database.connection() as connection:
            change = "balance = accounts.balance + :amount"
            statement = text(f"insert into accounts values (:account, :amount) {upsert} {change}")
            await connection.execute(statement, {"account": account, "amount": amount})
        return await read(account)

    return database, read, add


if __name__ == "__main__":
    resource, read, add = on_sql(sys.argv[1]) if sys.argv[1:] else on_state()
    bank = Participant("bank", resource)

    @bank.method(TransactionOption.JOIN)
    async def balance(account: str) -> int:
        return await read(account)

    @bank.method(TransactionOption.JOIN)
    async def deposit(account: str, amount: int) -> int:
        return await add(account, amount)

    @bank.method(TransactionOption.JOIN)
    async def withdraw(account: str, amount: int) -> int:
        if (left := await add(account, -amount)) < 0:
            raise ValueError(f"{account} has less than {amount}")
        return left

    bank.run()
