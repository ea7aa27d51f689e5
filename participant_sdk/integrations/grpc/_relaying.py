"""Takes an RPC to the replica that has the branch, and stands in for gRPC's server there."""

import copy
import functools
import inspect
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, NamedTuple

import grpc
import msgspec

from participant_sdk._base.errors import InvalidRequest, TransactionError, text_of, to_failure
from participant_sdk._participant.relays import Elsewhere
from participant_sdk.integrations import _failure_header
from participant_sdk.integrations._incoming import NotJoined
from participant_sdk.integrations._serving import relay

Metadata = list[tuple[str, Any]]


class Answer(msgspec.Struct):
    """All that an RPC's caller gets."""

    headers: Metadata = []
    messages: list[bytes] = []
    code: str = "OK"
    details: str = ""
    trailers: Metadata = []


class Serialized(bytes):
    """A response that another replica has serialized already."""


class Recording:
    """An RPC's requests as they arrived, kept until it is known where it runs."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._messages: list[bytes] | None = []
        self._size_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._size_bytes > relay.MAX_BYTES

    def stop(self) -> None:
        self._messages = None

    def deserialize(self, data: bytes) -> Any:
        if self._messages is not None:
            self._messages.append(data)
            self._size_bytes += len(data) + 1
        return (self._handler.request_deserializer or bytes)(data)

    def serialize(self, response: Any) -> Any:
        if isinstance(response, Serialized):
            return bytes(response)
        serializer = self._handler.response_serializer
        return serializer(response) if serializer else response

    async def relay(self, elsewhere: Elsewhere, facts: dict[str, object]) -> Answer:
        """Raises NotJoined."""
        try:
            packed = relay.pack(facts, msgspec.msgpack.encode(self._messages))
            return msgspec.msgpack.decode(await elsewhere.relay(packed), type=Answer)
        except InvalidRequest as error:
            cause = (_failure_header.NAME, _failure_header.encode(to_failure(error)))
            return Answer(code="RESOURCE_EXHAUSTED", details=str(error), trailers=[cause])
        except TransactionError as error:
            raise NotJoined(error) from None


def facts_of(method: str, context: Any) -> dict[str, object]:
    identities = context.peer_identities()
    return {
        "method": method,
        "metadata": [tuple(item) for item in context.invocation_metadata()],
        "time_remaining": context.time_remaining(),
        "peer": context.peer(),
        "peer_identities": identities and list(identities),
        "peer_identity_key": context.peer_identity_key(),
        "auth_context": {name: list(values) for name, values in context.auth_context().items()},
    }


def reusable(continuation: Any, details_class: Any) -> Callable[[Any], Any]:
    """That of `grpc.aio` uses up an iterator, and would skip the later interceptors next time."""

    def fresh(function: Any) -> Any:
        if not isinstance(function, functools.partial):
            return function
        arguments = (copy.copy(a) if isinstance(a, Iterator) else a for a in function.args)
        return functools.partial(function.func, *arguments)

    unused = fresh(continuation)
    # It also takes only details of its own class.
    return lambda details: fresh(unused)(details_class(*details))


class _Item(NamedTuple):
    key: str
    value: Any


class _Done:
    """For methods that async handlers await, and blocking ones do not."""

    def __await__(self) -> Generator[None]:
        yield from ()


class Details(NamedTuple):
    method: str
    invocation_metadata: tuple[_Item, ...]

    @classmethod
    def of(cls, facts: dict[str, Any]) -> "Details":
        return cls(facts["method"], tuple(_Item(*item) for item in facts["metadata"]))


class RelayedRpc:
    """The handler's context, which collects its answer."""

    def __init__(self, handler: Any, facts: dict[str, Any], body: bytes) -> None:
        self._handler = handler
        self._facts = facts
        self._began_s = time.monotonic()
        messages = msgspec.msgpack.decode(body, type=list[bytes])
        self._requests = map(handler.request_deserializer or bytes, messages)
        self._answer = Answer()
        self._size_bytes = 0
        self._callbacks: list[Callable[[], object]] = []
        self._is_done = False

    async def run(self, behaviour: Any) -> Answer:
        try:
            if inspect.iscoroutinefunction(behaviour):
                streams = self._handler.request_streaming
                request = self._stream() if streams else next(self._requests)
                self._add_result(await behaviour(request, self))
            else:
                await relay.in_thread(self._run_blocking, behaviour)
        except Exception as error:
            if self._answer.code == "OK":
                self.abort(grpc.StatusCode.UNKNOWN, f"{type(error).__name__}: {text_of(error)}")
        self._is_done = True
        for callback in self._callbacks:
            callback()
        return self._answer

    def _run_blocking(self, behaviour: Any) -> None:
        streams = self._handler.request_streaming
        result = behaviour(self._requests if streams else next(self._requests), self)
        if self._handler.response_streaming:
            for response in result:
                self.write(response)
        else:
            self._add_result(result)

    def _add_result(self, response: Any) -> None:
        if not self._handler.response_streaming and self._answer.code == "OK":
            self.write(response)

    async def _stream(self) -> AsyncIterator[Any]:
        for request in self._requests:
            yield request

    async def read(self) -> Any:
        return next(self._requests, grpc.aio.EOF)

    def write(self, response: Any) -> _Done:
        data = self._handler.response_serializer(response)
        data = data.encode() if isinstance(data, str) else data
        self._size_bytes += len(data) + 1
        relay.check_size(self._size_bytes)
        self._answer.messages.append(data)
        return _Done()

    def send_initial_metadata(self, metadata: Any) -> _Done:
        self._answer.headers = [(key, value) for key, value in metadata]
        return _Done()

    def abort(self, code: grpc.StatusCode, details: str) -> _Done:
        self.set_code(code)
        self.set_details(details)
        return _Done()

    def set_code(self, code: grpc.StatusCode) -> None:
        self._answer.code = code.name

    def set_details(self, details: str) -> None:
        self._answer.details = details

    def set_trailing_metadata(self, metadata: Any) -> None:
        self._answer.trailers = [(key, value) for key, value in metadata]

    def trailing_metadata(self) -> tuple[Any, ...]:
        return tuple(self._answer.trailers)

    def invocation_metadata(self) -> tuple[_Item, ...]:
        return Details.of(self._facts).invocation_metadata

    def time_remaining(self) -> float | None:
        left_s = self._facts["time_remaining"]
        return left_s and max(0.0, float(left_s) - (time.monotonic() - self._began_s))

    def add_callback(self, callback: Callable[[], object]) -> bool:
        self._callbacks.append(callback)
        return True

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self.add_callback(functools.partial(callback, self))

    def done(self) -> bool:
        return self._is_done

    def is_active(self) -> bool:
        return not self._is_done

    def cancelled(self) -> bool:
        return False

    def set_compression(self, *_: object) -> None:
        """That is up to the replica which has the connection."""

    disable_next_message_compression = set_compression

    def __getattr__(self, name: str) -> Callable[[], Any]:
        if name in ("peer", "peer_identities", "peer_identity_key", "auth_context"):
            return lambda: self._facts[name]
        raise AttributeError(f"The context of a relayed RPC has no {name}.")
