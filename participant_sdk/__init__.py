"""Clients, participants and transactional state for txcoord."""

from participant_sdk._client import Client
from participant_sdk._context import Transaction, current_transaction
from participant_sdk._errors import (
    AbortReason,
    AlreadyCommitted,
    CoordinatorUnavailable,
    InvalidRequest,
    OperationIdConflict,
    OperationInProgress,
    Overloaded,
    ResourceUnusable,
    StateMismatch,
    TransactionAborted,
    TransactionEnded,
    TransactionError,
    TransactionInDoubt,
    TransactionNotAllowed,
    TransactionRequired,
    UnknownMethod,
    UnknownParticipant,
    UnreadableResult,
)
from participant_sdk._options import Call, Outcome, TransactionOption
from participant_sdk._participant import Participant
from participant_sdk.state import Entry, State, StateStore

__all__ = [
    "AbortReason",
    "AlreadyCommitted",
    "Call",
    "Client",
    "CoordinatorUnavailable",
    "Entry",
    "InvalidRequest",
    "OperationIdConflict",
    "OperationInProgress",
    "Outcome",
    "Overloaded",
    "Participant",
    "ResourceUnusable",
    "State",
    "StateMismatch",
    "StateStore",
    "Transaction",
    "TransactionAborted",
    "TransactionEnded",
    "TransactionError",
    "TransactionInDoubt",
    "TransactionNotAllowed",
    "TransactionOption",
    "TransactionRequired",
    "UnknownMethod",
    "UnknownParticipant",
    "UnreadableResult",
    "current_transaction",
]
