"""Clients, participants and transactional state for txcoord."""

from participant_sdk._base.errors import (
    AbortReason,
    AlreadyCommitted,
    CoordinatorUnavailable,
    Declined,
    InvalidRequest,
    OperationIdConflict,
    OperationInProgress,
    Overloaded,
    PermissionDenied,
    ResourceUnusable,
    SagaCompensated,
    SagaFinished,
    StateMismatch,
    TransactionAborted,
    TransactionEnded,
    TransactionError,
    TransactionInDoubt,
    TransactionNotAllowed,
    TransactionRequired,
    Unauthenticated,
    UnknownMethod,
    UnknownParticipant,
    UnknownSaga,
    UnreadableResult,
)
from participant_sdk._base.interfaces import method
from participant_sdk._base.options import Call, Outcome, TransactionOption
from participant_sdk._base.partitions import Partitions
from participant_sdk._base.saga_values import (
    Command,
    Parallel,
    Query,
    SagaEvent,
    SagaEventKind,
    SagaFailure,
    SagaReport,
    SagaStatus,
    Sleep,
    Wait,
)
from participant_sdk._client.client import Client
from participant_sdk._client.proxies import PartitionedProxy
from participant_sdk._client.sagas import Saga
from participant_sdk._context.scope import Transaction, current_transaction
from participant_sdk._context.steps import Step, UndoneStep, current_step
from participant_sdk._participant.flows.flow import Flow
from participant_sdk._participant.participant import Participant
from participant_sdk._participant.process import run_all
from participant_sdk.state import Entry, State, StateStore
from txcoord.wire.credentials import Tls

__all__ = [
    "AbortReason",
    "AlreadyCommitted",
    "Call",
    "Client",
    "Command",
    "CoordinatorUnavailable",
    "Declined",
    "Entry",
    "Flow",
    "InvalidRequest",
    "OperationIdConflict",
    "OperationInProgress",
    "Outcome",
    "Overloaded",
    "Parallel",
    "Participant",
    "PartitionedProxy",
    "Partitions",
    "PermissionDenied",
    "Query",
    "ResourceUnusable",
    "Saga",
    "SagaCompensated",
    "SagaEvent",
    "SagaEventKind",
    "SagaFailure",
    "SagaFinished",
    "SagaReport",
    "SagaStatus",
    "Sleep",
    "State",
    "StateMismatch",
    "StateStore",
    "Step",
    "Tls",
    "Transaction",
    "TransactionAborted",
    "TransactionEnded",
    "TransactionError",
    "TransactionInDoubt",
    "TransactionNotAllowed",
    "TransactionOption",
    "TransactionRequired",
    "Unauthenticated",
    "UndoneStep",
    "UnknownMethod",
    "UnknownParticipant",
    "UnknownSaga",
    "UnreadableResult",
    "Wait",
    "current_step",
    "current_transaction",
    "method",
    "run_all",
]
