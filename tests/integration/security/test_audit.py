import time
from datetime import datetime

import grpc
import pytest

from coordinator.core import Heuristic
from coordinator.core.access import audit
from participant_sdk import StateStore
from txcoord.v1 import access_pb2, operator_pb2

LOST = f"{'1' * 16}-{'0' * 12}-{'2' * 20}"


async def records(world, **fields):
    request = access_pb2.ListAuditRecordsRequest(**fields)
    return (await world.ask(world.admin, "Access.ListAuditRecords", request)).records


async def test_each_change_by_an_operator_leaves_a_durable_record(secured):
    began_s = int(time.time())
    await secured.stop(await secured.start(await secured.counter_of("a")))
    await secured.start(secured.counter("a", StateStore(secured.folder / "new")), attached=False)
    secured.core.confirmations.add_heuristic(Heuristic(LOST, "a", committed=True))
    ida = await secured.token("ida", "admin")
    for method, request in (
        ("AcceptParticipant", operator_pb2.AcceptParticipantRequest(name="a")),
        ("Resolve", operator_pb2.ResolveRequest(transaction_id=LOST, commit=True)),
        ("ClearHeuristic", operator_pb2.ClearHeuristicRequest(transaction_id=LOST)),
    ):
        await secured.ask(ida, f"Operator.{method}", request)
    with pytest.raises(grpc.aio.AioRpcError):
        await secured.ask(ida, "Operator.Resolve", operator_pb2.ResolveRequest(transaction_id=LOST))
    await secured.revoke(ida)
    await secured.start_daemon()

    found = await records(secured)
    assert [(r.identity, r.action, r.subject) for r in reversed(found)] == [
        ("admin", "token bootstrap", "admin"),
        ("admin", "token create", "a"),
        ("admin", "token create", "ida"),
        ("ida", "participants accept", "a"),
        ("ida", "resolve", LOST),
        ("ida", "clear", LOST),
        ("admin", "token revoke", "ida"),
    ]
    assert began_s <= datetime.fromisoformat(found[0].time).timestamp() <= time.time()
    assert found[0].origin.startswith("127.0.0.1:")
    assert found[1].token_id == ida.split("_")[1]


async def test_only_the_newest_records_are_kept(secured, monkeypatch):
    monkeypatch.setattr(audit, "MAX_AUDIT_RECORDS", 4)
    for number in range(9):
        await secured.token(f"client-{number}")
    monkeypatch.undo()
    await secured.start_daemon()

    assert [r.number for r in await records(secured)] == [10, 9, 8, 7]
    assert [r.number for r in await records(secured, before=9, limit=1)] == [8]
