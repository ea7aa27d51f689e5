"""Looks after prepared branches: rescans, inquiries and the in-doubt report (rules 10 and 12)."""

import asyncio
from dataclasses import replace

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk._base.logs import logger
from participant_sdk._participant.attachment import Attacher
from participant_sdk._participant.branches import Stage, acknowledge
from participant_sdk._participant.host import ParticipantHost
from participant_sdk.resource import Inventory
from txcoord.process.backoff import Backoff
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.limits import MAX_IDS_PER_MESSAGE

# A branch that is prepared at two ticks in a row is overdue, so it is asked about within 1 s.
_TICK_S = 0.45
_ASK_AGAIN_S = 1.0
_RESCAN_S = 2.0
_LOG_AFTER_S = 3.0
_LOG_EVERY_S = 60.0


async def inquire(host: ParticipantHost) -> None:
    loop = asyncio.get_running_loop()
    since_s: dict[str, float] = {}
    asked: set[str] = set()
    repeats, ask_s, log_s = 0, 0.0, 0.0
    while True:
        await asyncio.sleep(_TICK_S)
        now_s = loop.time()
        prepared = [b.id for b in host.branches.table.copy().values() if b.stage is Stage.PREPARED]
        overdue = [t for t in prepared if t in since_s]
        since_s = {t: since_s.get(t, now_s) for t in prepared}
        host.metrics.in_doubt.set(len(overdue))
        if host.standing.send and (set(overdue) != asked or (asked and now_s >= ask_s)):
            repeats = repeats + 1 if asked.issuperset(overdue) else 0
            pause_s = Backoff(_ASK_AGAIN_S, host.standing.ping_interval_s).delay_s(repeats)
            asked, ask_s = set(overdue), now_s + pause_s - _TICK_S
            message = wire.Inquire(transaction_ids=overdue[: MAX_IDS_PER_MESSAGE * 4])
            host.standing.send(wire.FromParticipant(inquire=message))
        if overdue and now_s >= log_s and now_s - since_s[overdue[0]] >= _LOG_AFTER_S:
            log_s = now_s + _LOG_EVERY_S
            logger.warning(
                'Participant "%s" has %d branches in doubt, which keep their locks until the '
                "coordinator decides. One is %s.",
                host.name,
                len(overdue),
                overdue[0],
            )


async def rescan(host: ParticipantHost, attacher: Attacher) -> None:
    """A prepare can land late, a replica can die, and a Forget can be lost."""
    seen: set[str] = set()
    while True:
        await asyncio.sleep(_RESCAN_S)
        if host.standing.send:
            host.left_behind.resend(host.standing.send)
        try:
            inventory = await _scan(host)
        except ResourceUnusable as error:
            host.restart(error)
        except Exception as error:
            logger.debug('"%s" could not scan: %r', host.name, error)
        else:
            host.branches.adopt(inventory.prepared)
            if attacher.attachment is not None:
                attacher.attachment.on_scan(inventory.log)
            if host.standing.send:
                acknowledge(host.standing.send, [t for t in inventory.applied if t in seen])
            seen = set(inventory.applied)


async def _scan(host: ParticipantHost) -> Inventory:
    """Leaves out what a replica has only just prepared, which is not in doubt."""
    inventory = await host.resource.scan()
    first, table = set(inventory.prepared), host.branches.table
    if not host.resource.shared or first <= table.keys():
        return inventory
    await asyncio.sleep(_TICK_S)
    inventory = await host.resource.scan()
    return replace(inventory, prepared=[t for t in inventory.prepared if t in first or t in table])
