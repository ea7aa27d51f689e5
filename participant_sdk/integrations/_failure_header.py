"""The header in which a service tells its caller why their transaction is doomed.

Without it, a deadlock's victim would see a plain error status, and would not be run again.
"""

import base64

from google.protobuf.message import DecodeError

from txcoord.wire.failures import Failure, as_abort, fail, is_abort, reasons

NAME = "txcoord-failure"


def encode(failure: Failure) -> str:
    return base64.b64encode(as_abort(failure).SerializeToString()).decode()


def decode(value: str) -> Failure | None:
    try:
        sent = Failure.FromString(base64.b64decode(value, validate=True))
    except (ValueError, DecodeError):
        return None
    # A service can name a cause. It cannot make claims about the decision.
    if not (sent.reason and is_abort(sent)) or sent.reason == reasons.REASON_NEEDS_SEPARATE_PREPARE:
        return None
    failure = fail(sent.reason, sent.message, retryable=sent.retryable, error_type=sent.error_type)
    failure.age = sent.age
    return failure
