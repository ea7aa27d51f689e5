"""Django's databases as participants. Set each ENGINE to `.postgresql` or `.mysql` in here."""

# isort: off
# First, since the rest uses private parts of one version.
from participant_sdk.integrations.django import _version  # noqa: F401

# isort: on
from participant_sdk.integrations.django._atomic import atomic
from participant_sdk.integrations.django._hooks import install as _install
from participant_sdk.integrations.django._middleware import (
    IdempotencyMiddleware,
    TransactionMiddleware,
)
from participant_sdk.integrations.django._participants import client, participant, start
from participant_sdk.integrations.django._snapshot import snapshot

__all__ = [
    "IdempotencyMiddleware",
    "TransactionMiddleware",
    "atomic",
    "client",
    "participant",
    "snapshot",
    "start",
]

_install()
