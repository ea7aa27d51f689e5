"""httpx transports that carry the ambient transaction to the hosts that you name."""

from participant_sdk.integrations.httpx import _clients
from participant_sdk.integrations.httpx._transports import (
    AsyncTransactionTransport,
    TransactionTransport,
)

__all__ = ["AsyncTransactionTransport", "TransactionTransport"]

_clients.watch_new_clients()
