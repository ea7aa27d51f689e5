"""`Operator.Backup`. The copy goes to the caller, so nobody can make the daemon write anywhere."""

import asyncio

from coordinator.log.backup import snapshot
from coordinator.log.sqlite import SqliteLog
from coordinator.runtime.engine import Engine
from coordinator.server.rpc.clients import Handler
from coordinator.server.rpc.operators import command
from coordinator.server.rpc.status import Context
from txcoord.storage.sqlite_copy import CopyFailed
from txcoord.v1.operator_pb2 import BackupResponse
from txcoord.wire import limits
from txcoord.wire.failures import Refused, reasons


def backup_handler(engine: Engine) -> Handler:
    # Each backup keeps a copy of the log on the log's own disk until it has been sent.
    running = asyncio.Lock()

    async def backup(request: object, context: Context) -> None:
        log = engine.log
        if not isinstance(log, SqliteLog):
            raise limits.invalid(
                "This log is in a database. Back it up with that database's tools, such as "
                "pg_dump, and after a restore run `txcoord mark-restored URL` before any daemon."
            )
        if running.locked():
            message = "Another backup is under way. Try again when it has ended."
            raise Refused(reasons.REASON_OVERLOADED, message)
        async with running:
            await command(engine, request, context)
            try:
                copy = await snapshot(log)
            except CopyFailed as error:
                raise Refused(reasons.REASON_OVERLOADED, str(error)) from None
            with copy:
                while chunk := await asyncio.to_thread(copy.read, limits.BATCH_BYTES):
                    await context.write(BackupResponse(chunk=chunk))

    return backup
