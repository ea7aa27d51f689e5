"""Decides which transaction an HTTP request runs in, and in which replica."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec

from participant_sdk._base.calls import check_timeout
from participant_sdk._base.errors import InvalidRequest, TransactionError, to_failure
from participant_sdk._base.logs import logger
from participant_sdk._base.options import TransactionOption
from participant_sdk._context.loop_thread import drive, on_loop
from participant_sdk._context.scope import TOP, ambient_transaction
from participant_sdk._participant.participant import Participant, host_of, ready
from participant_sdk._participant.relays import Elsewhere as Elsewhere
from participant_sdk.integrations._http import SAFE_METHODS
from participant_sdk.integrations._incoming import NotJoined, join
from participant_sdk.integrations._serving import copying, relay
from participant_sdk.integrations._serving.answers import Rejected, Response
from participant_sdk.integrations._serving.attempt import Attempt
from participant_sdk.integrations._serving.joined import JoinedAttempt
from participant_sdk.integrations._serving.own import AtomicAttempt

_ATOMIC_METHODS = frozenset({"POST", "PUT", "PATCH", "DELETE"})

# It leaves in the facts what the application has made of them.
Serve = Callable[[dict[str, Any], bytes], Awaitable[Response]]


class _Answer(msgspec.Struct):
    response: Response
    changes: list[tuple[str, bool, Any]]


class Gate:
    """`serve_relayed` runs another replica's request through the same middleware, by its `kind`."""

    def __init__(
        self,
        participant: Participant,
        kind: str,
        serve_relayed: Serve,
        *,
        require_header: bool | Callable[[Any], bool] = False,
        atomic_requests: bool | Callable[[Any], bool] = False,
        timeout_s: float | None = None,
    ) -> None:
        check_timeout(timeout_s)
        if not isinstance(participant, Participant):
            raise TypeError(f"Expected a Participant, not {type(participant).__name__}.")
        if atomic_requests and require_header is True:
            raise ValueError(
                "require_header=True refuses every request that atomic_requests=True is for. "
                "Pass one of them, or a function that says which requests need the header."
            )
        self._participant = participant
        self._require_header = require_header
        self._atomic_requests = atomic_requests
        self._timeout_s = timeout_s
        self._serve_relayed = serve_relayed
        self._kind = relay.receive(participant, relay.next_kind(participant, kind), self._answer)

    def may_apply(self, method: str) -> bool:
        """A quick look, for a request with no header."""
        return method not in SAFE_METHODS or callable(self._require_header)

    def applies(self, method: str, headers: Sequence[str], subject: object) -> bool:
        """False if the request runs as it is. Raises Rejected if it lacks a required header."""
        if headers:
            return True
        if ambient_transaction():
            return False
        required = self._require_header
        if required(subject) if callable(required) else required and method not in SAFE_METHODS:
            raise _rejected(NotJoined.for_no_header(self._participant))
        atomic = self._atomic_requests
        return method in _ATOMIC_METHODS and (atomic(subject) if callable(atomic) else atomic)

    async def open(self, headers: Sequence[str], title: str) -> Attempt:
        """Joins, or begins the request's own transaction. Raises Rejected or Elsewhere."""
        loop = (await ready(self._participant)).loop
        return await on_loop(self._join(headers, title) if headers else self._begin(), loop)

    def open_blocking(self, headers: Sequence[str], title: str) -> Attempt:
        loop = host_of(self._participant).loop
        return drive(on_loop(self._join(headers, title), loop) if headers else self._begin(), loop)

    async def _join(self, headers: Sequence[str], title: str) -> Attempt:
        try:
            call, scope = await join(self._participant, headers, self._kind)
        except NotJoined as refusal:
            raise _rejected(refusal) from None
        return JoinedAttempt(call, scope, f"{title} at {self._participant.name}")

    async def _begin(self) -> Attempt:
        block = self._participant.client.transaction(
            TransactionOption.CREATE, timeout=self._timeout_s
        )
        try:
            return AtomicAttempt(block, await block.enter(TOP))
        except TransactionError as error:
            logger.warning("A request's transaction could not begin: %s", error)
            raise Rejected(503, "The request could not be started. Repeat it.") from None

    async def relay(
        self, elsewhere: Elsewhere, facts: Mapping[str, object], body: bytes
    ) -> tuple[Response, dict[str, Any]]:
        """The other replica's response, or why there is none, and the facts that it changed."""
        try:
            answer = await elsewhere.relay(relay.pack(facts, body))
        except InvalidRequest as error:
            return Rejected(413, str(error), to_failure(error)).response, {}
        except TransactionError as error:
            return _rejected(NotJoined(error)).response, {}
        answered = msgspec.msgpack.decode(answer, type=_Answer)
        return answered.response, copying.apply(answered.changes, facts)

    async def _answer(self, facts: dict[str, Any], body: bytes) -> _Answer:
        changes = copying.Changes(facts)
        return _Answer(await self._serve_relayed(facts, body), changes.to(facts))


def _rejected(refusal: NotJoined) -> Rejected:
    return Rejected(refusal.fault.value, str(refusal), refusal.failure)
