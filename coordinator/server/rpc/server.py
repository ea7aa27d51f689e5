"""Builds the gRPC server."""

import asyncio
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from coordinator.runtime.engine import Engine
from coordinator.server.certificates import Certificates
from coordinator.server.gate import Gate
from coordinator.server.rpc.access import access_handlers
from coordinator.server.rpc.admission import guarded
from coordinator.server.rpc.clients import Handler, client_handlers
from coordinator.server.rpc.operators import backup_handler, command, get_status
from coordinator.server.rpc.status import Context
from txcoord.v1 import (
    access_pb2,
    coordinator_pb2,
    monitor_pb2,
    operator_pb2,
    participant_pb2,
    saga_pb2,
)
from txcoord.wire.addresses import split_address
from txcoord.wire.grpc_link import HEARTBEAT, TRANSPORT_OPTIONS

_CONTRACT = (coordinator_pb2, participant_pb2, operator_pb2, monitor_pb2, saga_pb2, access_pb2)
_MAX_UNREAD_REQUESTS = 20_000
_OPTIONS = (
    *TRANSPORT_OPTIONS,
    # By default gRPC cancels some once 1,000 wait, so a short pause would leave callers in doubt.
    ("grpc.server.max_pending_requests", _MAX_UNREAD_REQUESTS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_UNREAD_REQUESTS),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
    # A socket that never speaks would keep its descriptor for two minutes.
    ("grpc.server_handshake_timeout_ms", 10_000),
    # By default a second daemon would share the port in silence.
    ("grpc.so_reuseport", 0),
)
# By whether the requests, and the responses, are streams.
_SHAPES: dict[tuple[bool, bool], Any] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


class RpcServer:
    def __init__(
        self,
        engine: Engine,
        gate: Gate,
        certificates: Certificates | None,
        *,
        has_heartbeat: bool = False,
    ) -> None:
        self._engine = engine
        self._gate = gate
        self._certificates = certificates
        self._has_heartbeat = has_heartbeat
        self._listening = ("", 0)
        self._server = grpc.aio.server(options=_OPTIONS)
        services = [s for module in _CONTRACT for s in module.DESCRIPTOR.services_by_name.values()]
        self._names = [service.full_name for service in services]
        self._health = health.aio.HealthServicer()
        self._reports: set[asyncio.Task[None]] = set()
        handlers = client_handlers(engine, self._beats) | access_handlers(engine)
        handlers["Backup"] = backup_handler(engine)
        handlers["GetStatus"] = partial(get_status, engine, certificates)
        for service in services:
            self._add(service, handlers)
        names = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        for module, servicer in (
            (health_pb2, self._health),
            (reflection_pb2, reflection.aio.ReflectionServicer(names)),
        ):
            [service] = module.DESCRIPTOR.services_by_name.values()
            self._add(service, {m.name: getattr(servicer, m.name) for m in service.methods})

    def _beats(self, context: Context) -> bool:
        """Only for a caller that asks, since another may not expect an empty batch."""
        return self._has_heartbeat and HEARTBEAT in dict(context.invocation_metadata() or ())

    def _add(self, service: ServiceDescriptor, handlers: dict[str, Handler]) -> None:
        """A method with no handler of its own is an operator's command for the core."""
        methods = {}
        for method in service.methods:
            handler = handlers.get(method.name, partial(command, self._engine))
            methods[method.name] = _SHAPES[method.client_streaming, method.server_streaming](
                guarded(self._gate, lambda: self._listening, self._beats, method, handler),
                request_deserializer=GetMessageClass(method.input_type).FromString,
                response_serializer=GetMessageClass(method.output_type).SerializeToString,
            )
        generic = grpc.method_handlers_generic_handler(service.full_name, methods)
        self._server.add_generic_rpc_handlers([generic])

    async def start(self, address: str) -> int:
        """Returns the port. Raises RuntimeError if the address cannot be bound."""
        if self._certificates is None:
            port = self._server.add_insecure_port(address)
        else:
            port = self._server.add_secure_port(address, self._certificates.grpc_credentials())
        self._listening = (split_address(address)[0], port)
        await self._report_health()
        await self._server.start()
        return port

    def readiness_changed(self) -> None:
        task = asyncio.create_task(self._report_health())
        self._reports.add(task)
        task.add_done_callback(self._reports.discard)

    async def _report_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            ready = self._engine.is_ready
            await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self._server.stop(grace=1)
