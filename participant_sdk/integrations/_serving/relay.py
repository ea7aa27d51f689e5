"""A request and its response, on their way to and from the replica that has the branch."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from participant_sdk._participant.participant import Participant, serve_relayed
from participant_sdk.integrations._incoming import is_relayed
from participant_sdk.integrations._serving import copying
from txcoord.wire import limits

T = TypeVar("T")

MAX_BYTES = limits.MAX_RELAY_BYTES

_kinds: WeakKeyDictionary[Participant, Counter[str]] = WeakKeyDictionary()

# The loop's own executor is small, and resolves host names for the participant.
_threads = ThreadPoolExecutor(64, thread_name_prefix="txcoord-relayed")


class _Request(msgspec.Struct):
    facts: dict[str, Any]
    context: dict[str, Any]
    body: bytes


def pack(facts: Mapping[str, object], body: bytes) -> bytes:
    return msgspec.msgpack.encode(_Request(copying.pack(facts), copying.pack_context(), body))


def next_kind(participant: Participant, kind: str) -> str:
    """The kind to join with. Replicas make their middleware in the same order."""
    counts = _kinds.setdefault(participant, Counter())
    counts[kind] += 1
    return f"{kind}/{counts[kind]}"


def receive(
    participant: Participant, kind: str, serve: Callable[[dict[str, Any], bytes], Awaitable[object]]
) -> str:
    """Returns the kind, or nothing if it cannot be served."""

    async def handle(_header: str, packed: bytes) -> bytes:
        request = msgspec.msgpack.decode(packed, type=_Request)
        copying.unpack_context(request.context)
        is_relayed.set(True)
        return msgspec.msgpack.encode(await serve(copying.unpack(request.facts), request.body))

    try:
        serve_relayed(participant, kind, handle)
    except ValueError:
        # Only tests build so many apps on one participant, and they have no replicas.
        return ""
    return kind


def check_size(response_bytes: int) -> None:
    if response_bytes > MAX_BYTES:
        raise ValueError(f"The response is over the limit of {MAX_BYTES >> 20} MiB for relaying.")


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_threads, copy_context().run, function, *arguments)
