"""Runs an RPC that has the header inside its transaction, and ends the call before the status."""

import contextlib
import contextvars
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from participant_sdk._base.errors import text_of, to_abort
from participant_sdk._context import loop_thread
from participant_sdk._participant.joining import Joining
from participant_sdk._participant.participant import Participant, host_of
from participant_sdk.integrations import _failure_header
from participant_sdk.integrations._incoming import Fault, NotJoined, joined
from txcoord.wire.failures import Failure
from txcoord.wire.ids import HEADER_NAME

_CODES = {
    Fault.NO_HEADER: grpc.StatusCode.FAILED_PRECONDITION,
    Fault.BAD_HEADER: grpc.StatusCode.INVALID_ARGUMENT,
    Fault.ABORTED: grpc.StatusCode.ABORTED,
    Fault.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}


class _Interceptor:
    def __init__(
        self, participant: Participant, *, require_header: bool | Callable[[str], bool] = False
    ) -> None:
        self._participant = participant
        self._require_header = require_header

    def _needs_header(self, method: str) -> bool:
        required = self._require_header
        # gRPC's own services, such as health checks and reflection, share this prefix.
        return (
            required(method) if callable(required) else required and not method.startswith("/grpc.")
        )

    def _intercept(self, handler: Any, details: Any) -> Any:
        headers = [value for key, value in details.invocation_metadata or () if key == HEADER_NAME]
        if handler is None or not (headers or self._needs_header(details.method)):
            return handler
        sides = (handler.request_streaming, handler.response_streaming)
        kind = "_".join("stream" if streams else "unary" for streams in sides)
        behaviour = getattr(handler, kind)
        rpc = _Rpc(self._participant, headers, details.method, behaviour)
        wrapper: Any
        if inspect.isasyncgenfunction(behaviour) or inspect.iscoroutinefunction(behaviour):
            wrapper = rpc.serve
        else:
            wrapper = rpc.stream_blocking if handler.response_streaming else rpc.serve_blocking
        return getattr(grpc, f"{kind}_rpc_method_handler")(
            wrapper, handler.request_deserializer, handler.response_serializer
        )


class ServerInterceptor(_Interceptor, grpc.aio.ServerInterceptor):
    """For `grpc.aio.server(interceptors=[...])`. An RPC without the header runs as it is.

    `require_header=True` refuses it. That may also be a function that says so for a method's name.
    """

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        return self._intercept(await continuation(handler_call_details), handler_call_details)


class SyncServerInterceptor(_Interceptor, grpc.ServerInterceptor):
    """The same for `grpc.server`."""

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        return self._intercept(continuation(handler_call_details), handler_call_details)


@dataclass(eq=False)
class _Rpc:
    _participant: Participant
    _headers: Sequence[str]
    _method: str
    _behaviour: Any

    async def serve(self, request: Any, inner: Any) -> Any:
        context = _Context(inner)
        with contextlib.suppress(grpc.aio.AbortError):
            async with self._joined(context):
                if not inspect.isasyncgenfunction(self._behaviour):
                    return await self._behaviour(request, context)
                async with contextlib.aclosing(self._behaviour(request, context)) as responses:
                    async for response in responses:
                        await inner.write(response)
            return None
        return await context.send_status()

    def serve_blocking(self, request: Any, inner: Any) -> Any:
        context = _Context(inner)
        with contextlib.suppress(grpc.aio.AbortError), self._joined_blocking(context):
            return self._behaviour(request, context)
        return context.send_status()

    def stream_blocking(self, request: Any, inner: Any) -> Iterator[Any]:
        def respond() -> Any:
            # The status follows the stream's end. On a grpc.aio server, abort() could collide with
            # the write of the last response, and then no status would ever be sent.
            context = _Context(inner)
            with contextlib.suppress(grpc.aio.AbortError), self._joined_blocking(context):
                yield from self._behaviour(request, context)

        # gRPC may drop the stream halfway, which must not leave the transaction on its thread.
        own, responses = contextvars.copy_context(), respond()
        try:
            while (response := own.run(next, responses, None)) is not None:
                yield response
        finally:
            own.run(responses.close)

    @contextlib.asynccontextmanager
    async def _joined(self, context: "_Context") -> AsyncIterator[None]:
        """Raises AbortError once the context holds an error status."""
        try:
            async with joined(self._participant, self._headers) as call:
                try:
                    yield
                except Exception as error:
                    await self._finish(call, context, error)
                    if not isinstance(error, grpc.aio.AbortError):
                        _check_printable(error)
                        raise
                else:
                    await self._finish(call, context, None)
        except NotJoined as refusal:
            context.refuse(_CODES[refusal.fault], str(refusal), refusal.failure)
        if context.has_failed:
            raise grpc.aio.AbortError

    def _joined_blocking(self, context: "_Context") -> contextlib.AbstractContextManager[None]:
        return loop_thread.entered(self._joined(context), host_of(self._participant).loop)

    async def _finish(self, call: Joining, context: "_Context", error: Exception | None) -> None:
        if context.has_failed:
            code, text = context.code(), context.details()
            failure = await call.fail(f"{self._method} ended with {code.name}: {text}")
        else:
            failure = await call.finish(error)
        if failure is None:
            return
        if context.has_failed or error is not None:
            context.add_cause(failure)
        else:
            text = f"The transaction aborted: {to_abort(failure).reason.name}."
            context.refuse(_CODES[Fault.ABORTED], text, failure)


def _check_printable(error: Exception) -> None:
    """gRPC puts the error's text in the status, and sends none at all if that fails."""
    try:
        str(error)
    except Exception:
        raise RuntimeError(f"{type(error).__name__}: {text_of(error)}") from error


class _Context:
    """A handler's context, whose status waits until the call has finished."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._code: Any = None
        self._details = ""
        self._trailers: tuple[Any, ...] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    @property
    def has_failed(self) -> bool:
        return self.code() not in (None, grpc.StatusCode.OK)

    def code(self) -> Any:
        # An outer interceptor may have set one.
        return self._code or getattr(self._inner, "code", lambda: None)()

    def invocation_metadata(self) -> tuple[Any, ...]:
        # The header is spent, and forwarding it would abort the transaction.
        return tuple(item for item in self._inner.invocation_metadata() if item[0] != HEADER_NAME)

    def details(self) -> str:
        return self._details

    def set_code(self, code: grpc.StatusCode) -> None:
        self._code = code
        self._inner.set_code(code)

    def set_details(self, details: str) -> None:
        self._details = details
        self._inner.set_details(details)

    def set_trailing_metadata(self, metadata: Any) -> None:
        self._trailers = tuple(metadata)
        self._inner.set_trailing_metadata(self._trailers)

    def abort(self, code: grpc.StatusCode, details: str = "", trailing_metadata: Any = ()) -> Any:
        self.set_code(grpc.StatusCode.UNKNOWN if code is grpc.StatusCode.OK else code)
        self.set_details(details or self._details)
        self.set_trailing_metadata(trailing_metadata or self._trailers)
        raise grpc.aio.AbortError

    def abort_with_status(self, status: grpc.Status) -> Any:
        return self.abort(status.code, status.details, status.trailing_metadata)

    def add_cause(self, failure: Failure) -> None:
        cause = (_failure_header.NAME, _failure_header.encode(failure))
        self.set_trailing_metadata((*self._trailers, cause))

    def refuse(self, code: grpc.StatusCode, text: str, failure: Failure) -> None:
        self.set_code(code)
        self.set_details(text)
        self.add_cause(failure)

    def send_status(self) -> Any:
        return self._inner.abort(self.code(), self._details)
