"""Generated from the descriptors, so a new RPC or kind of request fails here until it is placed."""

import asyncio
import importlib
import pkgutil

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

import txcoord.v1
from coordinator.core import RULES, Principal, Role
from coordinator.core.access.guard import ACTIONS
from txcoord.v1 import coordinator_pb2, operator_pb2
from txcoord.wire.credentials import Credentials
from txcoord.wire.failures import reasons
from txcoord.wire.grpc_link import open_channel

MODULES = [
    importlib.import_module(f"txcoord.v1.{module.name}")
    for module in pkgutil.iter_modules(txcoord.v1.__path__)
    if module.name.endswith("_pb2")
]
METHODS = {
    f"{service.name}.{method.name}": method
    for module in (*MODULES, health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
KINDS = [kind.name for kind in coordinator_pb2.Request.DESCRIPTOR.oneofs_by_name["kind"].fields]
ROLES = ("client", "participant", "monitor", "backup", "admin")
CALLERS = {"client", "participant", "admin"}

# Written apart from the daemon's table, so that a slip in either shows. An RPC that is not named
# here must be for admins alone.
PUBLIC = {"Health.Check", "Health.List", "Health.Watch"}
BEYOND_ADMINS = {
    "Coordinator.Begin": CALLERS,
    "Coordinator.Call": CALLERS,
    "Coordinator.Commit": CALLERS,
    "Coordinator.Abort": CALLERS,
    "Coordinator.Transact": CALLERS,
    "Coordinator.GetOutcome": CALLERS,
    "Coordinator.IssueTicket": CALLERS,
    "Coordinator.Enlist": CALLERS,
    "Coordinator.Snapshot": CALLERS,
    "Coordinator.Exchange": CALLERS,
    "Sagas.StartSaga": CALLERS,
    "Sagas.SignalSaga": CALLERS,
    "Sagas.CancelOwnSaga": CALLERS,
    "Sagas.GetSaga": CALLERS | {"monitor"},
    "Participants.Attach": {"participant"},
    "Monitor.GetStatus": {"monitor", "admin"},
    "Monitor.ListTransactions": {"monitor", "admin"},
    "Monitor.GetTransaction": {"monitor", "admin"},
    "Monitor.Search": {"monitor", "admin"},
    "Operator.ListParticipants": {"monitor", "admin"},
    "Operator.Backup": {"backup", "admin"},
    "SagaOperator.ListSagas": {"monitor", "admin"},
    "Access.ListAuditRecords": {"monitor", "admin"},
    "ServerReflection.ServerReflectionInfo": set(ROLES),
}
REFUSALS = {
    grpc.StatusCode.UNAUTHENTICATED: "unknown",
    grpc.StatusCode.PERMISSION_DENIED: "denied",
}


async def attempt(channel, method, token):
    """Sends one empty message, and says how the caller was received."""
    path = f"/{method.containing_service.full_name}/{method.name}"
    message = GetMessageClass(method.input_type)().SerializeToString()
    metadata = Credentials(token).metadata()
    # The same on the wire for every kind. A separate write that loses the race with the refusal
    # would turn its status into INTERNAL.
    call = channel.unary_stream(path)(message, metadata=metadata)
    try:
        await call.read()
    except grpc.aio.AioRpcError as error:
        return REFUSALS.get(error.code(), "admitted")
    finally:
        call.cancel()
    return "admitted"


async def test_every_rpc_with_no_token_a_wrong_one_and_each_role(secured):
    tokens = {role: await secured.token(f"a-{role}", role) for role in ROLES}
    revoked = await secured.token("former", "admin")
    await secured.revoke(revoked)
    strangers = {
        "no token": None,
        "no token's form": "letmein",
        "a wrong secret": secured.admin[:-64] + "0" * 64,
        "revoked": revoked,
    }
    found, expected = {}, {}
    async with open_channel(secured.address) as channel:
        for name, method in METHODS.items():
            for who, token in (strangers | tokens).items():
                found[name, who] = await attempt(channel, method, token)
                if name in PUBLIC or who in BEYOND_ADMINS.get(name, {"admin"}):
                    expected[name, who] = "admitted"
                else:
                    expected[name, who] = "unknown" if who in strangers else "denied"
    assert found == expected


def test_the_table_names_every_rpc_and_nothing_else():
    assert {name for name in RULES if "." in name.split()[0]} == set(METHODS)


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_on_the_stream_follows_the_rule_of_its_rpc(secured, kind):
    # The stream's own rule keeps some roles out, so this asks the core directly.
    denied = set()
    for role in ROLES:
        request = coordinator_pb2.Request(**{kind: {}})
        reply = await secured.daemon.engine.epoch.ask(request, Principal("someone", Role(role)))
        if reply.failure.reason == reasons.REASON_PERMISSION_DENIED:
            denied.add(role)
    assert denied == set(ROLES) - BEYOND_ADMINS[ACTIONS[kind]]


async def test_rpc_or_kind_without_a_rule_is_refused_even_where_no_token_is_needed(
    world, client, monkeypatch
):
    monkeypatch.delitem(RULES, "Operator.ListParticipants")
    monkeypatch.delitem(RULES, "Coordinator.GetOutcome")
    method = operator_pb2.DESCRIPTOR.services_by_name["Operator"].methods_by_name[
        "ListParticipants"
    ]
    async with open_channel(world.address) as channel:
        assert await attempt(channel, method, None) == "denied"
    with pytest.raises(Exception, match="no rule"):
        await asyncio.wait_for(client.outcome(operation_id="x"), 60)
