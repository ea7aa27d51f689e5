"""Links over gRPC, and the channel settings that both ends rely on."""

import asyncio
import os
import re
from typing import Any, Generic, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from txcoord import forking
from txcoord.link import In, Link, LinkClosed, Out
from txcoord.v1 import coordinator_pb2, participant_pb2

DEFAULT_ADDRESS = "127.0.0.1:7420"
CONNECT_TIMEOUT_S = 3.0

# Without these a frozen idle peer is never noticed.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
)
_CHANNEL_OPTIONS = (
    *KEEPALIVE_OPTIONS,
    # gRPC must never repeat a request by itself, nor be told to by DNS.
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
    # An http_proxy variable is meant for other traffic.
    ("grpc.enable_http_proxy", 0),
    # A shared connection would bring along another channel's reconnect back-off.
    ("grpc.use_local_subchannel_pool", 1),
)
_ADDRESS = re.compile(r"(?P<host>[\w.:%-]+|\[[\w.:%-]+\]):(?P<port>[0-9]{1,5})")
_EXCHANGE = coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"].methods_by_name["Exchange"]
_ATTACH = participant_pb2.DESCRIPTOR.services_by_name["Participants"].methods_by_name["Attach"]


def split_address(address: str) -> tuple[str, int]:
    """Host and port. Raises ValueError."""
    match = _ADDRESS.fullmatch(address.strip().lower())
    if match is None or int(match["port"]) > 65535:
        raise ValueError(f"{address!r} is not an address. Write host:port, like {DEFAULT_ADDRESS}.")
    return match["host"].strip("[]"), int(match["port"])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_channel(address: str) -> grpc.aio.Channel:
    forking.note_dial()
    return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)


def bind(channel: grpc.aio.Channel, method: MethodDescriptor) -> Any:
    """The callable for one RPC."""
    make: Any = channel.stream_stream if method.client_streaming else channel.unary_unary
    return make(
        f"/{method.containing_service.full_name}/{method.name}",
        request_serializer=GetMessageClass(method.input_type).SerializeToString,
        response_deserializer=GetMessageClass(method.output_type).FromString,
    )


class GrpcLink(Generic[Out, In]):
    """Either end of a streaming call: a client's call object, or a server's context."""

    def __init__(self, call: Any, channel: grpc.aio.Channel | None = None) -> None:
        self._call = call
        self._channel = channel

    async def send(self, batch: Out) -> None:
        try:
            await self._call.write(batch)
        except _STREAM_ERRORS as error:
            raise _closed(error) from None

    async def receive(self) -> In:
        try:
            batch = await self._call.read()
        except _STREAM_ERRORS as error:
            raise _closed(error) from None
        if batch is grpc.aio.EOF:
            raise LinkClosed("the stream ended")
        return cast(In, batch)

    async def close(self) -> None:
        # A server's stream ends when its handler returns.
        if self._channel is not None:
            await self._channel.close()


_STREAM_ERRORS = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


def _closed(error: Exception) -> LinkClosed:
    details = error.details() if isinstance(error, grpc.aio.AioRpcError) else None
    return LinkClosed(details or "the stream broke")


class GrpcDialer:
    """Dials the given addresses in turn, each time on a new channel."""

    def __init__(self, address: str | None = None, token: str | None = None) -> None:
        address = address or os.environ.get("TXCOORD_ADDRESS", "").strip() or DEFAULT_ADDRESS
        token = (token or os.environ.get("TXCOORD_TOKEN", "")).strip()
        self._addresses = [join_address(*split_address(a)) for a in address.strip(", ").split(",")]
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._dials = 0

    def __str__(self) -> str:
        return ",".join(self._addresses)

    async def dial_client(
        self,
    ) -> Link[coordinator_pb2.ExchangeRequest, coordinator_pb2.ExchangeResponse]:
        return await self._dial(_EXCHANGE)

    async def dial_participant(
        self,
    ) -> Link[participant_pb2.AttachRequest, participant_pb2.AttachResponse]:
        return await self._dial(_ATTACH)

    async def _dial(self, method: MethodDescriptor) -> GrpcLink[Any, Any]:
        channel = open_channel(self._addresses[self._dials % len(self._addresses)])
        self._dials += 1
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                state = channel.get_state(try_to_connect=True)
                while state is not grpc.ChannelConnectivity.READY:
                    if state is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                        raise LinkClosed("cannot connect")
                    await channel.wait_for_state_change(state)
                    state = channel.get_state(try_to_connect=True)
        except BaseException as error:
            await channel.close()
            if isinstance(error, TimeoutError):
                raise LinkClosed("no answer") from None
            raise
        return GrpcLink(bind(channel, method)(metadata=self._metadata), channel)
