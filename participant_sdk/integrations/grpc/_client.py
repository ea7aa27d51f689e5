"""Sends the header with each RPC, and dooms the transaction unless its status is OK."""

from typing import Any

import grpc

from participant_sdk._context.loop_thread import at_once
from participant_sdk._context.scope import ambient_transaction
from participant_sdk.integrations import _failure_header
from participant_sdk.integrations._outgoing import OutgoingCall
from txcoord.wire.ids import HEADER_NAME


def _metadata(details: Any, call: OutgoingCall) -> list[tuple[str, Any]]:
    kept = [(key, value) for key, value in details.metadata or () if key != HEADER_NAME]
    return [*kept, *call.headers.items()]


def _end(call: OutgoingCall, method: str | bytes, code: Any, text: Any, trailers: Any) -> None:
    if code is grpc.StatusCode.OK:
        call.end()
    else:
        title = method.decode() if isinstance(method, bytes) else method
        cause = next((value for key, value in trailers or () if key == _failure_header.NAME), None)
        call.fail(f"{title} ended with {code.name}: {text}", cause)


def client_interceptors() -> list[grpc.aio.ClientInterceptor]:
    """For a `grpc.aio` channel's `interceptors=`, which takes one for each kind of RPC."""
    return [_UnaryUnary(), _UnaryStream(), _StreamUnary(), _StreamStream()]


async def _intercept(_: object, continuation: Any, details: Any, request: Any) -> Any:
    if ambient_transaction() is None:
        return await continuation(details, request)
    call = OutgoingCall()

    def on_done(rpc: Any) -> None:
        # An ended RPC's status needs no waiting. A task would learn it after the caller committed.
        status = map(at_once, (rpc.code(), rpc.details(), rpc.trailing_metadata()))
        _end(call, details.method, *status)

    try:
        metadata = grpc.aio.Metadata(*_metadata(details, call))
        rpc = await continuation(details._replace(metadata=metadata), request)
    except grpc.aio.AioRpcError as error:
        _end(call, details.method, error.code(), error.details(), error.trailing_metadata())
        raise
    except BaseException as error:
        call.end(error)
        raise
    if rpc.done():
        on_done(rpc)
    else:
        rpc.add_done_callback(on_done)
    return rpc


class _UnaryUnary(grpc.aio.UnaryUnaryClientInterceptor):
    intercept_unary_unary: Any = _intercept


class _UnaryStream(grpc.aio.UnaryStreamClientInterceptor):
    intercept_unary_stream: Any = _intercept


class _StreamUnary(grpc.aio.StreamUnaryClientInterceptor):
    intercept_stream_unary: Any = _intercept


class _StreamStream(grpc.aio.StreamStreamClientInterceptor):
    intercept_stream_stream: Any = _intercept


class SyncClientInterceptor(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """For `grpc.intercept_channel`."""

    def _intercept(self, continuation: Any, details: Any, request: Any) -> Any:
        if ambient_transaction() is None:
            return continuation(details, request)
        call = OutgoingCall()
        try:
            rpc = continuation(_Details(details, _metadata(details, call)), request)
        except BaseException as error:
            call.end(error)
            raise
        watched = _Watched(rpc, call, details.method)
        return rpc if watched.check() else watched

    intercept_unary_unary: Any = _intercept
    intercept_unary_stream: Any = _intercept
    intercept_stream_unary: Any = _intercept
    intercept_stream_stream: Any = _intercept


class _Details(grpc.ClientCallDetails):
    def __init__(self, details: Any, metadata: Any) -> None:
        self._details = details
        self.metadata = metadata

    def __getattr__(self, name: str) -> Any:
        return getattr(self._details, name)


class _Watched:
    """A running RPC. gRPC wakes its caller before its callbacks, so each use checks for the end."""

    def __init__(self, rpc: Any, call: OutgoingCall, method: str) -> None:
        self._rpc = rpc
        self._call = call
        self._method = method

    def check(self) -> bool:
        if is_done := bool((rpc := self._rpc).done()):
            _end(self._call, self._method, rpc.code(), rpc.details(), rpc.trailing_metadata())
        return is_done

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._rpc, name)

        def use(*arguments: Any, **keywords: Any) -> Any:
            try:
                return method(*arguments, **keywords)
            finally:
                self.check()

        return use if callable(method) else method

    def add_done_callback(self, callback: Any) -> None:
        self._rpc.add_done_callback(lambda _: (self.check(), callback(self)))

    def __iter__(self) -> "_Watched":
        return self

    def __next__(self) -> Any:
        return self.__getattr__("__next__")()
