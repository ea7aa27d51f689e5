"""Makes an HTTP request with an Idempotency-Key take effect once, by way of an operation id."""

import hashlib
import inspect
import re
from collections.abc import Awaitable, Callable

import msgspec

from participant_sdk._block import Block
from participant_sdk._client import Client
from participant_sdk._context import TOP, current_transaction, scope_variable
from participant_sdk._errors import (
    AlreadyCommitted,
    CoordinatorUnavailable,
    OperationIdConflict,
    OperationInProgress,
    Overloaded,
    TransactionAborted,
    TransactionError,
    TransactionInDoubt,
)
from participant_sdk._interactive import check_timeout
from participant_sdk._options import TransactionOption
from participant_sdk.integrations.asgi._types import App, Message, Receive, Scope, Send
from txcoord import ids

MAX_KEY_BYTES = 255
# Headers and body together. In base64 that stays well within the limit of a stored result.
MAX_RESPONSE_BYTES = 512 << 10

_KEY = re.compile(rb'"((?:[ !#-\[\]-~]|\\["\\])*)"|([ !#-~]*)')
# With these an app could answer in ways that cannot be saved.
_UNSAVABLE = "http.response."
_REPEAT = "Repeat the request with the same Idempotency-Key."


class Response(msgspec.Struct):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes = b""
    version: int = 1

    async def send(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": self.headers})
        await send({"type": "http.response.body", "body": self.body})


class Rejected(Exception):
    """The middleware answers in place of the app."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        body = f"{text}\n".encode()
        headers = [
            (b"content-type", b"text/plain; charset=utf-8"),
            (b"content-length", str(len(body)).encode()),
        ]
        if status in (409, 503):
            headers.append((b"retry-after", b"1"))
        self.response = Response(status, headers, body)


class IdempotencyMiddleware:
    """Runs a request that has the header in a transaction, which also saves its response.

    `caller(scope)` names the authenticated user, to whom the key then belongs. `service` keeps
    apart applications that share a coordinator. It defaults to the name of the participant whose
    client this is; without either, a repeat must go to the same host. With `wait`, a repeat waits
    for the first request and is not answered with 409. `timeout` is the transaction's.
    """

    def __init__(
        self,
        app: App,
        client: Client,
        *,
        caller: Callable[[Scope], str | Awaitable[str | None] | None],
        service: str = "",
        wait: bool = False,
        timeout: float | None = None,
        max_request_bytes: int = 10 << 20,
    ) -> None:
        if not callable(caller):
            raise TypeError("caller must be a function that names the user of an ASGI scope.")
        check_timeout(timeout)
        self.app = app
        self._client = client
        self._caller = caller
        self._service = service or client._participant_name
        self._wait = wait
        self._timeout_s = timeout
        self._max_request_bytes = max_request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A server may hand one request's context on to the next on that connection.
        inherited = current_transaction()
        token = scope_variable.set(TOP if inherited and inherited._closed else scope_variable.get())
        try:
            values = _header_values(scope, b"idempotency-key") if scope["type"] == "http" else []
            if not values:
                await self.app(scope, receive, send)
            else:
                await self._once(values, scope, receive, send)
        finally:
            scope_variable.reset(token)

    async def _once(self, values: list[bytes], scope: Scope, receive: Receive, send: Send) -> None:
        try:
            operation_id = await self._operation_id(_parse_key(values), scope)
            body = await self._read_body(receive)
            if body is None:
                return
            block = self._client.transaction(
                TransactionOption.CREATE,
                operation_id=operation_id,
                request=self._fingerprint(scope, body),
                wait=self._wait,
                timeout=self._timeout_s,
            )
            await _begin(block)
        except Rejected as rejection:
            await rejection.response.send(send)
            return
        except AlreadyCommitted as committed:
            saved = msgspec.convert(committed.result, Response)
            saved.headers.append((b"idempotent-replayed", b"true"))
            await saved.send(send)
            return
        extensions = scope.get("extensions") or {}
        scope["extensions"] = {k: v for k, v in extensions.items() if not k.startswith(_UNSAVABLE)}
        await _Exchange(block, body, receive, send).run(self.app, scope)

    async def _operation_id(self, key: bytes, scope: Scope) -> str:
        if current_transaction() or _header_values(scope, ids.HEADER_NAME.encode()):
            # The saved response would outlast an abort of the writes that it reports.
            raise Rejected(
                400,
                "A request that joins a transaction cannot have an Idempotency-Key. "
                "Give that transaction an operation id.",
            )
        caller = self._caller(scope)
        if inspect.isawaitable(caller):
            caller = await caller
        if caller is None or caller == "":
            raise Rejected(403, "Only a caller who is signed in can send an Idempotency-Key.")
        if not isinstance(caller, str):
            raise TypeError(f"caller= must return a string, not {type(caller).__name__}.")
        return f"http/{_digest(self._service, caller, key)}"

    def _fingerprint(self, scope: Scope, body: bytes) -> str:
        # Only its address tells a nameless application from another. In the operation id, that
        # would let a repeat that reaches a replica by another address take effect again.
        hosts = [] if self._service else _header_values(scope, b"host")
        address = [*(host.lower() for host in hosts), scope.get("root_path")] if hosts else []
        return _digest(scope["method"], scope["path"], scope.get("query_string"), body, *address)

    async def _read_body(self, receive: Receive) -> bytes | None:
        """None if the caller has left."""
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._max_request_bytes:
                raise Rejected(
                    413,
                    "The body of a request with an Idempotency-Key is over the limit of "
                    f"{self._max_request_bytes:,} bytes.",
                )
            if not message.get("more_body"):
                return bytes(body)
        return None


async def _begin(block: Block) -> None:
    """Makes the transaction ambient."""
    try:
        scope_variable.set(await block.enter(TOP))
    except OperationIdConflict:
        text = "This Idempotency-Key was used with another host, method, path, query or body."
        raise Rejected(422, text) from None
    except OperationInProgress:
        raise Rejected(409, f"The first request is still running. {_REPEAT}") from None
    except (CoordinatorUnavailable, Overloaded, TransactionAborted, TransactionInDoubt):
        raise Rejected(503, f"The request could not be started. {_REPEAT}") from None


class _Exchange:
    """One run of the app. The transaction ends with the response's last byte, which it holds."""

    def __init__(self, block: Block, body: bytes, receive: Receive, send: Send) -> None:
        self._block: Block | None = block
        self._body: bytes | None = body
        self._receive = receive
        self._send = send
        self._response = Response(0, [])
        self._chunks = bytearray()
        self._room_bytes = MAX_RESPONSE_BYTES
        self._is_replaced = False

    async def run(self, app: App, scope: Scope) -> None:
        try:
            await app(scope, self._receive_body, self._capture)
        except BaseException as error:
            is_unanswered = self._block is not None
            await self._abort(error)
            if is_unanswered and isinstance(error, TransactionAborted) and error.retryable:
                await _rejection(error).response.send(self._send)
            elif not (self._is_replaced and isinstance(error, Exception)):
                raise
        else:
            await self._abort(RuntimeError("The app returned before its response was complete."))

    async def _receive_body(self) -> Message:
        body, self._body = self._body, None
        return await self._receive() if body is None else {"type": "http.request", "body": body}

    async def _capture(self, message: Message) -> None:
        if self._is_replaced:
            return
        if self._block is None:
            await self._send(message)
        elif message["type"] != "http.response.start":
            chunk = message.get("body", b"")
            await self._take_room(len(chunk))
            self._chunks += chunk
            if not message.get("more_body"):
                await self._commit(self._block)
        elif message["status"] >= 500:
            await self._abort(RuntimeError(f"The app answered {message['status']}."))
            await self._send(message)
        else:
            headers = [(bytes(name), bytes(value)) for name, value in message.get("headers", ())]
            self._response = Response(int(message["status"]), headers)
            await self._take_room(sum(len(name) + len(value) + 16 for name, value in headers))

    async def _take_room(self, size_bytes: int) -> None:
        self._room_bytes -= size_bytes
        if self._room_bytes < 0:
            rejection = Rejected(
                500,
                f"The response is over the limit of {MAX_RESPONSE_BYTES >> 10} KiB that can be "
                "saved for an Idempotency-Key, so the request changed nothing.",
            )
            await self._abort(rejection)
            await self._replace(rejection)

    async def _commit(self, block: Block) -> None:
        response = self._response
        response.body = bytes(self._chunks)
        block.store_result(response)
        self._block = None
        try:
            await block.end(None)
        except TransactionError as error:
            # The app's account of a failure that it caught is as true as any, but is not saved.
            is_final = isinstance(error, TransactionAborted) and not error.retryable
            if not (is_final and response.status >= 400):
                await self._replace(_rejection(error))
        await response.send(self._send)
        # For the background tasks that follow. Tasks that the handler left behind stay barred.
        scope_variable.set(TOP)

    async def _abort(self, cause: BaseException) -> None:
        block, self._block = self._block, None
        if block is not None:
            await block.end(cause)

    async def _replace(self, rejection: Rejected) -> None:
        """Raises into the app, which must not go on to its background tasks."""
        self._is_replaced = True
        await rejection.response.send(self._send)
        raise rejection


def _rejection(error: TransactionError) -> Rejected:
    if isinstance(error, TransactionInDoubt):
        return Rejected(503, f"The request may or may not have taken effect. {_REPEAT}")
    if not isinstance(error, TransactionAborted):
        return Rejected(503, f"The request changed nothing. {_REPEAT}")
    text = f"The transaction aborted: {error.reason.name}."
    return Rejected(503, f"{text} {_REPEAT}") if error.retryable else Rejected(500, text)


def _header_values(scope: Scope, wanted: bytes) -> list[bytes]:
    return [value for name, value in scope.get("headers", ()) if name.lower() == wanted]


def _parse_key(values: list[bytes]) -> bytes:
    """The quoted form of the IETF's draft and the bare form name the same key."""
    keys = set()
    for value in values:
        match = _KEY.fullmatch(value.strip(b" \t")[: 4 * MAX_KEY_BYTES])
        keys.add(match and (match[2] or re.sub(rb"\\(.)", rb"\1", match[1] or b"")))
    key = keys.pop()
    if keys:
        raise Rejected(400, "The request has several different Idempotency-Key headers.")
    if not key or len(key) > MAX_KEY_BYTES:
        raise Rejected(
            400, f"An Idempotency-Key is from 1 to {MAX_KEY_BYTES} printable ASCII characters."
        )
    return key


def _digest(*parts: str | bytes | None) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part or b""
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()
