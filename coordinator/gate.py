"""Where every gRPC call and HTTP request shows its token."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import structlog

from coordinator.bootstrap import Inbox
from coordinator.core import access
from coordinator.core.access import ANONYMOUS, Principal
from coordinator.core.audit import Actor
from coordinator.core.keyring import Tokens
from coordinator.engine import Engine
from coordinator.security import Auth
from txcoord.failures import Refused, reasons

_COLLECT_INTERVAL_S = 1.0

_MISSING = (
    "The coordinator needs a token, and none was given. Set TXCOORD_TOKEN to one from "
    "`txcoord token create`. `txcoord token bootstrap` makes the first."
)
_WRONG = "The token is wrong, revoked or for another coordinator. See `txcoord token list`."


class Gate:
    def __init__(self, engine: Engine, auth: Auth, bootstrap_folder: Path | None) -> None:
        self._engine = engine
        self._auth = auth
        self._inbox = Inbox(bootstrap_folder) if bootstrap_folder else None
        self._live: dict[asyncio.Timeout, Principal] = {}
        engine.on_tokens_changed = self._end_unwelcome

    @property
    def requires_tokens(self) -> bool:
        if self._auth is Auth.AUTO:
            keyring = self._engine.keyring
            return keyring is not None and bool(keyring.tokens)
        return self._auth is Auth.REQUIRED

    @property
    def is_locked_out(self) -> bool:
        keyring = self._engine.keyring
        return self.requires_tokens and keyring is not None and not keyring.tokens

    def admit(self, token: str | None, action: str) -> Principal:
        """Raises Refused."""
        try:
            who = self._identify(token)
            access.authorize(who, action)
        except Refused as refusal:
            self._engine.stats.refusals[refusal.failure.reason] += 1
            raise
        return who

    def _identify(self, token: str | None) -> Principal:
        if token is None and not self.requires_tokens:
            return ANONYMOUS
        if token is not None:
            if who := self._recognise(token):
                return who
            self.collect()
            if who := self._recognise(token):
                return who
            # The log may hold the token, so the caller should try again.
            self.check_serving()
        raise Refused(reasons.REASON_UNAUTHENTICATED, _MISSING if token is None else _WRONG)

    def check_serving(self) -> None:
        """Raises Refused."""
        if self._engine.serving() is None:
            raise Refused(reasons.REASON_NOT_SERVING, self._engine.why_not_serving())

    def _recognise(self, token: str) -> Principal | None:
        keyring = self._engine.keyring
        return keyring.recognise(token) if keyring is not None else None

    # Revoking

    @contextlib.asynccontextmanager
    async def while_welcome(self, who: Principal) -> AsyncIterator[None]:
        """Cancels the block, and raises Refused, once the caller would no longer be admitted."""
        try:
            async with asyncio.timeout(None) as lease:
                self._live[lease] = who
                try:
                    yield
                finally:
                    self._live.pop(lease, None)
        except TimeoutError:
            if not lease.expired():
                raise
            message = "The token was revoked." if who.token_id else _MISSING
            raise Refused(reasons.REASON_UNAUTHENTICATED, message) from None

    def _end_unwelcome(self, keyring: Tokens) -> None:
        for lease, who in list(self._live.items()):
            if who.token_id not in keyring.tokens if who.token_id else self.requires_tokens:
                del self._live[lease]
                lease.reschedule(0)

    # Bootstrapping

    def collect(self) -> None:
        """Takes in what `txcoord token bootstrap` has left."""
        epoch = self._engine.serving()
        if self._inbox is None or epoch is None or not self._engine.is_ready:
            return

        def adopt(inbox: Inbox) -> None:
            for token in inbox.collect():
                actor = Actor(token.identity, token.id, "the data folder", token.created_ms)
                try:
                    epoch.core.keyring.add(token, actor, "token bootstrap")
                except Refused as refusal:
                    structlog.get_logger().error("ignored a bootstrap token", cause=str(refusal))

        epoch.step(adopt, self._inbox)

    async def keep_collecting(self) -> None:
        while True:
            await asyncio.sleep(_COLLECT_INTERVAL_S)
            self.collect()
