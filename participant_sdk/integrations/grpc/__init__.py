"""gRPC interceptors that carry the ambient transaction, for `grpc.aio` and for blocking gRPC."""

from participant_sdk.integrations.grpc._client import SyncClientInterceptor, client_interceptors
from participant_sdk.integrations.grpc._server import ServerInterceptor, SyncServerInterceptor

__all__ = [
    "ServerInterceptor",
    "SyncClientInterceptor",
    "SyncServerInterceptor",
    "client_interceptors",
]
