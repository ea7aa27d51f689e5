"""The daemon as another language sees it: generated stubs, and no SDK on the caller's side."""

import asyncio
import json

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from participant_sdk import TransactionOption
from txcoord.v1 import coordinator_pb2, coordinator_pb2_grpc


class Api:
    def __init__(self, channel):
        self._stub = coordinator_pb2_grpc.CoordinatorStub(channel)

    def __call__(self, rpc, /, **fields):
        return getattr(self._stub, rpc)(getattr(coordinator_pb2, f"{rpc}Request")(**fields))

    async def error(self, rpc, /, **fields):
        """Makes a call that must fail. Returns "STATUS/REASON", the message and the metadata."""
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await self(rpc, **fields)
        error, info = raised.value, error_details_pb2.ErrorInfo()
        if trailer := error.trailing_metadata().get("grpc-status-details-bin"):
            status = status_pb2.Status.FromString(trailer)
            assert (status.code, status.message) == (error.code().value[0], error.details())
            assert status.details[0].Unpack(info) and info.domain == "txcoord"
        return f"{error.code().name}/{info.reason}", error.details(), dict(info.metadata)

    async def status(self, rpc, /, **fields):
        return (await self.error(rpc, **fields))[0]

    async def begin(self, **fields):
        """The new transaction's id, as a field for later requests."""
        return {"transaction_id": (await self("Begin", **fields)).transaction_id}

    async def outcome(self, **fields):
        outcome = (await self("GetOutcome", **fields)).outcome
        return coordinator_pb2.Outcome.Name(outcome).removeprefix("OUTCOME_")

    async def values(self):
        calls = [{"participant": name, "method": "get"} for name in "ab"]
        return list(map(json.loads, (await self("Transact", calls=calls)).results_json))


@pytest.fixture
async def channel(world):
    async with grpc.aio.insecure_channel(world.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


@pytest.fixture
def api(channel):
    return Api(channel)


@pytest.fixture
async def a(world):
    """Starts counters "a" and "b". `a.hold` sets `a.holding`, and waits for `a.gate`."""
    a = world.counter("a")
    a.gate, a.holding = asyncio.Event(), asyncio.Event()

    @a.method(TransactionOption.JOIN)
    async def hold() -> None:
        a.holding.set()
        await a.gate.wait()

    @a.method(TransactionOption.JOIN)
    async def add_to_b(amount: int) -> int:
        return await a.client.call("b", "add", amount=amount)

    @a.method(TransactionOption.NOT_ALLOWED)
    async def complain(text: str) -> None:
        raise type("É" * 5000, (Exception,), {})(text)

    await world.start(a, world.counter("b"))
    yield a
    a.gate.set()
