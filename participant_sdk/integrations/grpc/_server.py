"""Runs an RPC that has the header inside its transaction, and ends the call before the status."""

import asyncio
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
from participant_sdk._participant.relays import Elsewhere
from participant_sdk.integrations import _failure_header
from participant_sdk.integrations._incoming import Fault, NotJoined, joined
from participant_sdk.integrations._serving import relay
from participant_sdk.integrations.grpc._relaying import (
    Answer,
    Details,
    Recording,
    RelayedRpc,
    Serialized,
    facts_of,
    reusable,
)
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
        self._kind = relay.next_kind(participant, "grpc")
        # How the server finds a handler, and its loop if it has one. Its first RPC shows them.
        self._find: Callable[[Any], Any] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def _start_receiving(self, find: Callable[[Any], Any]) -> None:
        """Until then, the coordinator prefers other replicas for a transaction's first call."""
        self._find = find
        self._kind = relay.receive(self._participant, self._kind, self._serve_relayed)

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
        kind, recording = _shape(handler), Recording(handler)
        behaviour = getattr(handler, kind)
        rpc = _Rpc(
            self._participant, self._kind, headers, details.method, handler, behaviour, recording
        )
        wrapper: Any
        if inspect.isasyncgenfunction(behaviour) or inspect.iscoroutinefunction(behaviour):
            wrapper = rpc.serve
        else:
            wrapper = rpc.stream_blocking if handler.response_streaming else rpc.serve_blocking
        return getattr(grpc, f"{kind}_rpc_method_handler")(
            wrapper, recording.deserialize, recording.serialize
        )

    async def _serve_relayed(self, facts: dict[str, Any], body: bytes) -> Answer:
        serving = self._find_and_serve(self._find, facts, body)
        return await loop_thread.on_loop(serving, self._loop or asyncio.get_running_loop())

    async def _find_and_serve(self, find: Any, facts: dict[str, Any], body: bytes) -> Answer:
        details = Details.of(facts)
        found = await (find(details) if self._loop else relay.in_thread(find, details))
        if (handler := self._intercept(found, details)) is None:
            return Answer(code="UNIMPLEMENTED", details="The replica has no such method.")
        return await RelayedRpc(handler, facts, body).run(getattr(handler, _shape(handler)))


def _shape(handler: Any) -> str:
    sides = (handler.request_streaming, handler.response_streaming)
    return "_".join("stream" if streams else "unary" for streams in sides)


class ServerInterceptor(_Interceptor, grpc.aio.ServerInterceptor):
    """For `grpc.aio.server(interceptors=[...])`. An RPC without the header runs as it is.

    `require_header=True` refuses it. That may also be a function that says so for a method's name.
    """

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if self._find is None:
            self._loop = asyncio.get_running_loop()
            self._start_receiving(reusable(continuation, type(handler_call_details)))
        return self._intercept(await continuation(handler_call_details), handler_call_details)


class SyncServerInterceptor(_Interceptor, grpc.ServerInterceptor):
    """The same for `grpc.server`."""

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if self._find is None:
            self._start_receiving(continuation)
        return self._intercept(continuation(handler_call_details), handler_call_details)


@dataclass(eq=False)
class _Rpc:
    _participant: Participant
    _kind: str
    _headers: Sequence[str]
    _method: str
    _handler: Any
    _behaviour: Any
    _recording: Recording

    async def serve(self, request: Any, inner: Any) -> Any:
        context = _Context(inner)
        try:
            with contextlib.suppress(grpc.aio.AbortError):
                async with self._joined(context):
                    if not inspect.isasyncgenfunction(self._behaviour):
                        return await self._behaviour(request, context)
                    async with contextlib.aclosing(self._behaviour(request, context)) as responses:
                        async for response in responses:
                            await inner.write(response)
                return None
        except Elsewhere as elsewhere:
            if self._handler.request_streaming:
                async for _ in request:
                    if self._recording.is_full:
                        break
            answer = await self._relay(elsewhere, facts_of(self._method, inner), context)
            if answer.headers:
                await inner.send_initial_metadata(answer.headers)
            if self._handler.response_streaming:
                for message in answer.messages:
                    await inner.write(Serialized(message))
            if not context.has_failed:
                return None if self._handler.response_streaming else Serialized(answer.messages[0])
        return await context.send_status()

    def serve_blocking(self, request: Any, inner: Any) -> Any:
        context = _Context(inner)
        try:
            with contextlib.suppress(grpc.aio.AbortError), self._joined_blocking(context):
                return self._behaviour(request, context)
        except Elsewhere as elsewhere:
            responses = self._relay_blocking(elsewhere, request, inner, context)
            if not context.has_failed:
                return responses[0]
        return context.send_status()

    def stream_blocking(self, request: Any, inner: Any) -> Iterator[Any]:
        def respond() -> Any:
            # The status follows the stream's end. On a grpc.aio server, abort() could collide with
            # the write of the last response, and then no status would ever be sent.
            context = _Context(inner)
            try:
                with contextlib.suppress(grpc.aio.AbortError), self._joined_blocking(context):
                    yield from self._behaviour(request, context)
            except Elsewhere as elsewhere:
                yield from self._relay_blocking(elsewhere, request, inner, context)

        # gRPC may drop the stream halfway, which must not leave the transaction on its thread.
        own, responses = contextvars.copy_context(), respond()
        try:
            while (response := own.run(next, responses, None)) is not None:
                yield response
        finally:
            own.run(responses.close)

    def _relay_blocking(
        self, elsewhere: Elsewhere, request: Any, inner: Any, context: "_Context"
    ) -> list[Serialized]:
        for _ in request if self._handler.request_streaming else ():
            if self._recording.is_full:
                break
        relaying = self._relay(elsewhere, facts_of(self._method, inner), context)
        answer = loop_thread.run(relaying, host_of(self._participant).loop)
        if answer.headers:
            inner.send_initial_metadata(answer.headers)
        return [Serialized(message) for message in answer.messages]

    async def _relay(self, elsewhere: Elsewhere, facts: Any, context: "_Context") -> Answer:
        """Leaves the other replica's status in the context."""
        try:
            answer = await self._recording.relay(elsewhere, facts)
        except NotJoined as refusal:
            context.refuse(_CODES[refusal.fault], str(refusal), refusal.failure)
            return Answer()
        context.set_trailing_metadata(answer.trailers)
        if answer.code != "OK":
            context.set_code(grpc.StatusCode[answer.code])
            context.set_details(answer.details)
        return answer

    @contextlib.asynccontextmanager
    async def _joined(self, context: "_Context") -> AsyncIterator[None]:
        """Raises AbortError once the context holds an error status."""
        try:
            async with joined(self._participant, self._headers, self._kind) as call:
                self._recording.stop()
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
