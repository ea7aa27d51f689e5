"""Middleware for any WSGI application."""

from participant_sdk.integrations.wsgi._idempotency import IdempotencyMiddleware
from participant_sdk.integrations.wsgi._transaction import TransactionMiddleware

__all__ = ["IdempotencyMiddleware", "TransactionMiddleware"]
