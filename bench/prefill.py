"""Writes accounts and history straight into the files, in seconds where load would take minutes."""

import random
from pathlib import Path

import msgspec

from coordinator.cli.demo.bank import Account
from coordinator.core import Decision, LogWrite, Settings
from coordinator.log import DecisionLog
from participant_sdk.state._sqlite import SqliteStorage
from participant_sdk.state.storage import Changes
from txcoord.wire import ids

_ROWS_PER_WRITE = 50_000
_RECORDS_PER_MS = 10


async def prefill_accounts(folder: Path, accounts: int, balance: int) -> None:
    storage, value = SqliteStorage(folder), msgspec.json.encode(Account(balance)).decode()
    try:
        await storage.open(ids.new_identity(random.Random()))
        for start in range(0, accounts, _ROWS_PER_WRITE):
            numbers = range(start, min(start + _ROWS_PER_WRITE, accounts))
            await storage.write(Changes(values={f"accounts/{n}": value for n in numbers}))
    finally:
        await storage.close()


async def prefill_history(log: DecisionLog, records: int, banks: list[str]) -> None:
    """One finished epoch of confirmed transfers, all still within their retention."""
    source = random.Random()
    epoch_id, retention_ms = ids.new_identity(source), round(Settings().retention_s * 1000)

    def decision(stamp_ms: int) -> Decision:
        transaction_id = ids.new_transaction_id(ids.id_prefix(epoch_id, stamp_ms), source)
        return Decision(transaction_id, banks, ("999", "1001"), expires_ms=stamp_ms + retention_ms)

    try:
        await log.open(epoch_id, ids.new_identity(source))
        for position, start in enumerate(range(0, records, _ROWS_PER_WRITE), 1):
            end = min(start + _ROWS_PER_WRITE, records)
            decisions = [decision(number // _RECORDS_PER_MS) for number in range(start, end)]
            await log.write(LogWrite(position, end // _RECORDS_PER_MS + 1, decisions))
    finally:
        await log.close()
