"""The limits of the wire, and the checks that both ends make."""

import hashlib
import re
from itertools import accumulate

import msgspec

from txcoord.wire import ids
from txcoord.wire.failures import Refused, reasons

MAX_VALUE_BYTES = 1 << 20
MAX_NAME_BYTES = 256
# Of a lock's key in a report of waits.
MAX_SHOWN_KEY_BYTES = 320
MAX_CALLS = 1_000
MAX_TRACESTATE_LENGTH = 512
MAX_CALL_DEPTH = 16
MAX_JSON_DEPTH = 64
MAX_SNAPSHOT_PARTICIPANTS = 256
MAX_METHODS = 1_000
MAX_IDS_PER_MESSAGE = 10_000
# Of one branch, under early release.
MAX_PREDECESSORS = 1_000
# Of a request that one replica hands to another, and of its answer.
MAX_RELAY_BYTES = 2 << 20
# Of one participant.
MAX_RELAYS = 1_000
MAX_RELAY_KINDS = 100
MAX_TIMEOUT_S = 24 * 3600.0
# How long a commit waits for its writes to be readable in a shared database (rule 16).
CONFIRMATION_WAIT_S = 2.0
# Of a list, and of one group.
MAX_STEPS = 100
MAX_FUNCTION_STEPS = 1_000
MAX_SIGNALS = 1_000
# Enqueued calls and sagas of one transaction.
MAX_FOLLOW_UPS = 1_000
# Of a sleep, a wait's timeout and a call's delay.
MAX_DELAY_S = 366 * 24 * 3600.0
DEFAULT_SAGA_TIMEOUT_S = 24 * 3600.0
MAX_SAGA_TIMEOUT_S = 30 * 24 * 3600.0

# A batch is closed once it passes BATCH_BYTES, which keeps it under gRPC's default of 4 MiB.
BATCH_BYTES = 1 << 20
MAX_BACKLOG_BYTES = 512 << 20

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKET = re.compile(r"[\[\]{}]")
_skim = msgspec.json.Decoder(msgspec.Raw).decode


def invalid(message: str) -> Refused:
    return Refused(reasons.REASON_INVALID_REQUEST, message)


def check_name(name: str, what: str) -> None:
    if not isinstance(name, str):
        raise invalid(f"The {what} must be a string, not {type(name).__name__}.")
    if not name:
        raise invalid(f"The {what} is empty.")
    if not name.isprintable() and _CONTROL.search(name):
        raise invalid(f"The {what} {name[:64]!r} contains a control character.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise invalid(f"The {what} {name[:32]!r}... is over the limit of {MAX_NAME_BYTES} bytes.")


def abridged(key: str) -> str:
    """The key, or if it is very long, its two ends and a digest that keeps it apart from others."""
    data = key.encode(errors="backslashreplace")
    if len(data) > MAX_SHOWN_KEY_BYTES:
        digest = hashlib.sha256(data).hexdigest()[:12].encode()
        data = b"%s[...%s...]%s" % (data[:150], digest, data[-150:])
    return data.decode(errors="ignore")


def check_transaction_id(transaction_id: str) -> None:
    if not ids.is_transaction_id(transaction_id):
        raise invalid(f"{transaction_id[:64]!r} is not a transaction id.")


def check_saga_id(saga_id: str) -> None:
    if not ids.is_saga_id(saga_id):
        raise invalid(f"{saga_id[:64]!r} is not a saga id.")


def check_size(size_bytes: int, what: str) -> None:
    if size_bytes > MAX_VALUE_BYTES:
        raise invalid(f"{what}: {size_bytes:,} bytes is over the limit of 1 MiB.")


def check_relayed(size_bytes: int, what: str) -> None:
    if size_bytes > MAX_RELAY_BYTES:
        raise invalid(
            f"{what} is over 2 MiB, too large to relay between the replicas of a service. Send "
            "less in each request."
        )


def check_depth(text: str, what: str) -> None:
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return
    brackets = _BRACKET.findall(_STRING.sub("", text))
    if max(accumulate(1 if b in "[{" else -1 for b in brackets), default=0) > MAX_JSON_DEPTH:
        raise invalid(f"{what}: nested deeper than the limit of {MAX_JSON_DEPTH} levels.")


def check_json(text: str, what: str) -> None:
    if len(text) > MAX_JSON_DEPTH:
        check_depth(text, what)
    try:
        _skim(text)
    except msgspec.DecodeError as error:
        raise invalid(f"{what}: not valid JSON ({error}).") from None
