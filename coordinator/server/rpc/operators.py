"""The services for operators. Each request is a command for the core."""

import asyncio
from typing import Any

from coordinator.core import Command
from coordinator.log.backup import snapshot
from coordinator.log.sqlite import SqliteLog
from coordinator.runtime.engine import Engine
from coordinator.runtime.epoch import EpochEnded
from coordinator.server.certificates import Certificates
from coordinator.server.gate import admitted
from coordinator.server.own_status import add_own_status
from coordinator.server.rpc.admission import actor
from coordinator.server.rpc.clients import Handler
from coordinator.server.rpc.status import Context, abort_in_doubt, abort_with
from txcoord.storage.sqlite_copy import CopyFailed
from txcoord.v1.operator_pb2 import BackupResponse
from txcoord.wire import limits
from txcoord.wire.failures import Failure, Refused, fail, reasons


async def command(engine: Engine, request: object, context: Context) -> Any:
    """Returns the core's answer, unless that is a failure."""
    if (epoch := engine.serving()) is None:
        await abort_with(context, fail(reasons.REASON_NOT_SERVING, engine.why_not_serving()))
    try:
        answer = await epoch.command(Command(request, admitted.get(), actor(context)))
    except EpochEnded:
        await abort_in_doubt(context)
    if isinstance(answer, Failure):
        await abort_with(context, answer)
    return answer


async def get_status(
    engine: Engine, certificates: Certificates | None, request: object, context: Context
) -> Any:
    report = await command(engine, request, context)
    add_own_status(report, engine, certificates)
    return report


def backup_handler(engine: Engine) -> Handler:
    """The copy goes to the caller, so nobody can make the daemon write anywhere."""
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
                copy = await snapshot(log, lambda: context.write(BackupResponse()))
            except CopyFailed as error:
                raise Refused(reasons.REASON_OVERLOADED, str(error)) from None
            with copy:
                while chunk := await asyncio.to_thread(copy.read, limits.BATCH_BYTES):
                    await context.write(BackupResponse(chunk=chunk))

    return backup
