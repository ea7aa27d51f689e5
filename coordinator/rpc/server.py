"""Builds the gRPC server."""

import asyncio
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from coordinator.engine import Engine
from coordinator.rpc.clients import Handler, coordinator_handlers, participants_handlers
from coordinator.rpc.operators import operator_handlers
from coordinator.rpc.sagas import saga_handlers, saga_operator_handlers
from txcoord.grpc_link import KEEPALIVE_OPTIONS
from txcoord.v1 import coordinator_pb2, operator_pb2, participant_pb2, saga_pb2

_OPTIONS = (
    *KEEPALIVE_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
    # By default a second daemon would share the port in silence.
    ("grpc.so_reuseport", 0),
)


class RpcServer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._server = grpc.aio.server(options=_OPTIONS)
        services = {
            coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"]: coordinator_handlers,
            participant_pb2.DESCRIPTOR.services_by_name["Participants"]: participants_handlers,
            operator_pb2.DESCRIPTOR.services_by_name["Operator"]: operator_handlers,
            saga_pb2.DESCRIPTOR.services_by_name["Sagas"]: saga_handlers,
            saga_pb2.DESCRIPTOR.services_by_name["SagaOperator"]: saga_operator_handlers,
        }
        self._server.add_generic_rpc_handlers(
            [_service(service, handlers(engine)) for service, handlers in services.items()]
        )
        self._names = [service.full_name for service in services]
        self._health = health.aio.HealthServicer()
        self._reports: set[asyncio.Task[None]] = set()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def start(self, address: str) -> int:
        """Returns the port. Raises RuntimeError if the address cannot be bound."""
        port = self._server.add_insecure_port(address)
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


def _service(service: ServiceDescriptor, handlers: dict[str, Handler]) -> grpc.GenericRpcHandler:
    methods = {}
    for method in service.methods:
        make: Any = (
            grpc.stream_stream_rpc_method_handler
            if method.client_streaming
            else grpc.unary_unary_rpc_method_handler
        )
        methods[method.name] = make(
            handlers[method.name],
            request_deserializer=GetMessageClass(method.input_type).FromString,
            response_serializer=GetMessageClass(method.output_type).SerializeToString,
        )
    return grpc.method_handlers_generic_handler(service.full_name, methods)
