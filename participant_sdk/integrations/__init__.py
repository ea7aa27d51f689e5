"""Carries a transaction over the application's own calls: see `asgi`, `grpc` and `httpx`."""

from participant_sdk.integrations._outgoing import OutgoingCall

__all__ = ["OutgoingCall"]
