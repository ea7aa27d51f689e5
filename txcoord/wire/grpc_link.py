"""Links over gRPC, and the channel settings that both ends rely on."""

import asyncio
import itertools
import os
import re
from collections.abc import Callable
from typing import Any, Generic, cast
from urllib.parse import quote

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from txcoord.process import forking
from txcoord.process.backoff import Backoff
from txcoord.process.racing import first_success
from txcoord.v1 import coordinator_pb2, participant_pb2
from txcoord.wire import pem, redirection
from txcoord.wire.addresses import DEFAULT_ADDRESS, split_addresses
from txcoord.wire.credentials import Credentials, Tls
from txcoord.wire.failures import fail, reasons
from txcoord.wire.link import In, Link, LinkClosed, LinkRefused, Out

CONNECT_TIMEOUT_S = 3.0
# Between two questions to a standby.
_PAUSE = Backoff(0.02, 0.1)
# In the initial metadata of a stream whose caller has passed the gate.
ADMITTED = "txcoord-admitted"
# What a participant calls itself, percent-encoded. Shown, and never trusted.
CLAIMED_NAME = "txcoord-participant"
# In a caller's metadata it asks for a heartbeat, and in the daemon's it promises one.
HEARTBEAT = "txcoord-heartbeat"
# Silence is counted in ticks, so that a stall of our own loop does not pass for the daemon's.
_TICK_S = 1.0
_DAEMON_BEAT_TICKS = 2
_CALLER_BEAT_TICKS = 10
# As with keepalive, a beat may be four seconds late.
_SILENCE_TICKS = 7

TRANSPORT_OPTIONS = (
    # Batches grow only while a write waits. Left to size its own window, gRPC lets megabytes of
    # tiny ones queue for a busy reader, who then pays for each and falls further behind.
    ("grpc.http2.bdp_probe", 0),
    # Without these a frozen idle peer is never noticed.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
)
_CHANNEL_OPTIONS = (
    *TRANSPORT_OPTIONS,
    # gRPC must never repeat a request by itself, nor be told to by DNS.
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
    # An http_proxy variable is meant for other traffic.
    ("grpc.enable_http_proxy", 0),
    # A shared connection would bring along another channel's reconnect back-off.
    ("grpc.use_local_subchannel_pool", 1),
)
_EXCHANGE = coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"].methods_by_name["Exchange"]
_ATTACH = participant_pb2.DESCRIPTOR.services_by_name["Participants"].methods_by_name["Attach"]


def open_channel(address: str, credentials: Credentials | None = None) -> grpc.aio.Channel:
    """Each call must still be given `credentials.metadata()`. Raises ValueError."""
    forking.note_dial()
    return (credentials or Credentials()).channel(address, _CHANNEL_OPTIONS)


def bind(channel: grpc.aio.Channel, method: MethodDescriptor) -> Any:
    """The callable for one RPC."""
    unary = channel.unary_stream if method.server_streaming else channel.unary_unary
    make: Any = channel.stream_stream if method.client_streaming else unary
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
        self._silent_ticks = 0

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
        self._silent_ticks = 0
        return cast(In, batch)

    async def close(self) -> None:
        # A server's stream ends when its handler returns.
        if self._channel is not None:
            await self._channel.close()


class BeatingLink(GrpcLink[Out, In]):
    """An HTTP/2 proxy answers keepalive pings itself, so only batches show who is behind it.

    The daemon does not judge a caller's silence, since an application may block its loop. A
    caller beats so that a proxy does not take its stream for idle.
    """

    async def beat(self, send_empty: Callable[[], None]) -> None:
        while self._channel is None:
            await asyncio.sleep(_TICK_S * _DAEMON_BEAT_TICKS)
            send_empty()
        for tick in itertools.count(1):
            await asyncio.sleep(_TICK_S)
            self._silent_ticks += 1
            if self._silent_ticks >= _SILENCE_TICKS:
                raise LinkClosed("its heartbeat has stopped")
            if tick % _CALLER_BEAT_TICKS == 0:
                send_empty()


_STREAM_ERRORS = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


def _closed(error: Exception) -> LinkClosed:
    details = error.details() if isinstance(error, grpc.aio.AioRpcError) else None
    return LinkClosed(details or "the stream broke")


def default_address() -> str:
    return os.environ.get("TXCOORD_ADDRESS", "").strip() or DEFAULT_ADDRESS


class GrpcDialer:
    """Dials every address at once, on new channels, and keeps the first that admits it."""

    def __init__(
        self,
        address: str | None = None,
        token: pem.File | None = None,
        tls: Tls | bool | None = None,
        participant: str = "",
    ) -> None:
        self._claim = (CLAIMED_NAME, quote(participant, errors="replace"))
        address = address or default_address()
        self._is_spared = redirection.current.spares(address)
        self._addresses = split_addresses(address)
        self._credentials = Credentials(token, tls)

    @property
    def _is_redirected(self) -> bool:
        return redirection.current.is_on and not self._is_spared

    def __str__(self) -> str:
        if self._is_redirected:
            return redirection.current.address or redirection.NOWHERE
        return ",".join(self._addresses)

    @property
    def process_id(self) -> str:
        return forking.process_id

    async def dial_client(
        self,
    ) -> Link[coordinator_pb2.ExchangeRequest, coordinator_pb2.ExchangeResponse]:
        return await self._dial(_EXCHANGE)

    async def dial_participant(
        self,
    ) -> Link[participant_pb2.AttachRequest, participant_pb2.AttachResponse]:
        return await self._dial(_ATTACH, self._claim)

    async def _dial(self, method: MethodDescriptor, *extra: tuple[str, str]) -> GrpcLink[Any, Any]:
        dialer = self
        if self._is_redirected:
            if not (address := redirection.current.address):
                raise LinkClosed("it runs only in a test that uses the `coordinator` fixture")
            dialer = GrpcDialer(address, token="", tls=False)
        elif not redirection.current.is_on:
            redirection.current.escaped = str(self)
        attempts = (dialer._dial_one(address, method, *extra) for address in dialer._addresses)
        try:
            return await first_success(attempts, GrpcLink.close, _is_final)
        except ExceptionGroup as group:
            raise LinkClosed("; ".join(map(str, group.exceptions))) from None

    async def _dial_one(
        self, address: str, method: MethodDescriptor, *extra: tuple[str, str]
    ) -> GrpcLink[Any, Any]:
        try:
            metadata = (*self._credentials.metadata(), (HEARTBEAT, "1"), *extra)
            channel = open_channel(address, self._credentials)
        except ValueError as error:
            # Its file may be in the middle of a rotation.
            raise LinkClosed(str(error)) from None
        cause, tries = "no answer", 0
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                while True:
                    call = bind(channel, method)(metadata=metadata)
                    if ADMITTED in (greeting := await call.initial_metadata()):
                        return (BeatingLink if HEARTBEAT in greeting else GrpcLink)(call, channel)
                    cause = await self._why_turned_away(call, address)
                    # A single address may be a load balancer, which needs a new connection.
                    if len(self._addresses) == 1:
                        raise LinkClosed(cause)
                    await asyncio.sleep(_PAUSE.delay_s(tries))
                    tries += 1
        except BaseException as error:
            await channel.close()
            if isinstance(error, TimeoutError):
                raise LinkClosed(cause) from None
            raise

    async def _why_turned_away(self, call: Any, address: str) -> str:
        """Raises LinkClosed, unless a daemon answered that may soon lead."""
        code, details = await call.code(), await call.details() or ""
        if reason := _REFUSALS.get(code):
            raise LinkRefused(fail(reason, details))
        if not is_definite(await call.trailing_metadata()):
            raise LinkClosed(connection_fault(details, self._credentials.uses_tls(address)))
        return details.partition(".")[0].lower()


def _is_final(error: BaseException) -> bool:
    return isinstance(error, LinkRefused) or not isinstance(error, LinkClosed)


def is_definite(trailing_metadata: Any) -> bool:
    """Whether a status is a coordinator's own, and not that of gRPC or a proxy."""
    return any(key == "grpc-status-details-bin" for key, _ in trailing_metadata or ())


_REFUSALS = {
    grpc.StatusCode.UNAUTHENTICATED: reasons.REASON_UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED: reasons.REASON_PERMISSION_DENIED,
}


def connection_fault(details: str, uses_tls: bool) -> str:
    """gRPC's account of a failed connection, in terms of what to change."""
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return "its certificate is not trusted, or has expired; see TXCOORD_CA_FILE"
    if re.search("hostname verification|not in peer certificate", details, re.IGNORECASE):
        return "its certificate is for another name; see TXCOORD_SERVER_NAME"
    if "WRONG_VERSION_NUMBER" in details:
        return "it does not speak TLS; TXCOORD_TLS=off asks for plaintext"
    if re.search(
        "Socket closed|reset by peer|Broken pipe|End of TCP|alert", details, re.IGNORECASE
    ):
        if uses_tls:
            return "it hung up, and may need another client certificate; see TXCOORD_CERT_FILE"
        return "it hung up, and may need TLS; see TXCOORD_CA_FILE"
    return "cannot connect"
