"""Middleware for any ASGI application."""

from participant_sdk.integrations.asgi._idempotency import IdempotencyMiddleware
from participant_sdk.integrations.asgi._transaction import TransactionMiddleware

__all__ = ["IdempotencyMiddleware", "TransactionMiddleware"]
