"""Snapshots: read-only branches that get their connection first, and their view in the hold.

From then on they are branches like any other, which pass the same gates (rule 26).
"""

from participant_sdk._base.errors import AbortReason, TransactionAborted
from participant_sdk.resource import Work
from participant_sdk.sql._resource.open_database import OpenDatabase


async def open_snapshot(database: OpenDatabase, work: Work) -> None:
    branch = database.occupy(work)
    branch.is_snapshot = branch.forbids_writes = True
    try:
        await database.connect(branch)
    finally:
        database.vacate(branch)


async def take_snapshot(database: OpenDatabase, transaction_id: str) -> None:
    branch = database.branches.get(transaction_id)
    if branch is None or branch.connection is None:
        message = f'Participant "{database.name}" has closed its database.'
        raise TransactionAborted(AbortReason.PARTICIPANT_UNAVAILABLE, message)
    branch.claim()
    try:
        await database.dialect.take_snapshot(branch.connection)
    except BaseException as error:
        branch.is_broken, branch.failure = True, error
        if not isinstance(error, Exception):
            raise
        message = database.explainer.describe(error)
        raise TransactionAborted(AbortReason.RESOURCE_ERROR, message) from None
    finally:
        branch.running.release()
