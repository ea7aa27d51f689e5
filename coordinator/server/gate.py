"""Where every gRPC call and HTTP request shows its token, or else which local user made it."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from pathlib import Path

from coordinator.core import ANONYMOUS, RULES, Principal, Token, Tokens, authorize, id_in
from coordinator.runtime.engine import Engine
from coordinator.server.bootstrap import Inbox
from coordinator.server.local_users import Connection, owner_finder
from coordinator.server.refusals import RefusalLog
from coordinator.server.security import Auth
from txcoord.wire.failures import Refused, reasons

# Who made the call or the request that the running task serves.
admitted: ContextVar[Principal] = ContextVar("admitted")

_COLLECT_INTERVAL_S = 1.0
_TURNED_AWAY = (reasons.REASON_UNAUTHENTICATED, reasons.REASON_PERMISSION_DENIED)

_MISSING = (
    "The coordinator needs a token, and none was given. Set TXCOORD_TOKEN to one from "
    "`txcoord token create`. `txcoord token bootstrap` makes the first."
)
_WRONG = "The token is wrong, revoked or for another coordinator. See `txcoord token list`."
_STRANGER = (
    "With no token, the coordinator serves only its own user and root. Run this as one of those, "
    "or set TXCOORD_TOKEN to one from `txcoord token create`. `txcoord token bootstrap`, run as "
    "one of those, makes the first."
)
_UNSEEN = "The coordinator cannot learn which user calls: {}. Try again, or use a token."
_UNTOLD = (
    "This system does not tell the coordinator which user calls, so {} needs an admin's token. "
    "Set TXCOORD_TOKEN to one from `txcoord token bootstrap`."
)


def _host(connection: Callable[[], Connection]) -> str:
    """Empty if the caller has hung up."""
    try:
        (host, _), _ = connection()
    except (OSError, ValueError):
        return ""
    return host


class Gate:
    def __init__(
        self,
        engine: Engine,
        auth: Auth,
        bootstrap_folder: Path | None,
        first_admin: Token | None = None,
    ) -> None:
        self._engine = engine
        self._auth = auth
        self._inbox = Inbox(bootstrap_folder) if bootstrap_folder else None
        self._first_admin = first_admin
        self._find_owner = None if auth is Auth.REQUIRED else owner_finder()
        self._refusals = RefusalLog()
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

    @property
    def admits_every_user(self) -> bool:
        """To transactions and status, with no token."""
        return not self.requires_tokens and (self._auth is Auth.OPTIONAL or not self._find_owner)

    def admit(
        self, token: str | None, action: str, connection: Callable[[], Connection]
    ) -> Principal:
        """Raises Refused."""
        try:
            who = self._identify(token)
            if who is ANONYMOUS:
                self._check_user(action, connection)
            authorize(who, action)
        except Refused as refusal:
            self._engine.stats.refusals[refusal.failure.reason] += 1
            if refusal.failure.reason in _TURNED_AWAY:
                self._refusals.note(
                    _host(connection), id_in(token or "") or "", action, str(refusal)
                )
            raise
        admitted.set(who)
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
            self.check_serving(is_stranger=True)
        raise Refused(reasons.REASON_UNAUTHENTICATED, _MISSING if token is None else _WRONG)

    def _check_user(self, action: str, connection: Callable[[], Connection]) -> None:
        if self.admits_every_user and not (action in RULES and RULES[action].is_operating):
            return
        if self._find_owner is None:
            raise Refused(reasons.REASON_UNAUTHENTICATED, _UNTOLD.format(action))
        try:
            owner = self._find_owner(connection())
        except OSError as error:
            raise Refused(reasons.REASON_OVERLOADED, _UNSEEN.format(error)) from None
        if owner is None:
            # Most likely it has hung up, which must not show as a stranger who was turned away.
            raise Refused(reasons.REASON_OVERLOADED, _UNSEEN.format("its socket was not found"))
        if owner not in (0, os.geteuid()):
            raise Refused(reasons.REASON_UNAUTHENTICATED, _STRANGER)

    def note_turned_away(self, origin: str, name: str, token: str | None) -> None:
        """Lets `status` show a participant that was not let in."""
        if epoch := self._engine.serving():
            epoch.step(epoch.core.on_turned_away, origin, name, id_in(token or "") or "")

    def check_serving(self, *, is_stranger: bool = False) -> None:
        """Raises Refused."""
        if self._engine.serving() is None:
            cause = self._engine.why_not_serving(is_stranger=is_stranger)
            raise Refused(reasons.REASON_NOT_SERVING, cause)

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
        """Takes in what `txcoord token bootstrap` has left, or else the first admin token."""
        epoch = self._engine.serving()
        if epoch is None or not self._engine.is_ready:
            return

        def adopt(inbox: Inbox) -> None:
            for token in inbox.collect():
                epoch.core.on_bootstrap_token(token)

        if self._inbox is not None:
            epoch.step(adopt, self._inbox)
        # The file may hold a revoked token. A log keeps its last admin token, and one that
        # replaces a lost log has just been given one.
        if self._first_admin and not epoch.core.tokens().tokens:
            epoch.step(epoch.core.on_bootstrap_token, self._first_admin, "the admin token file")

    async def keep_collecting(self) -> None:
        while True:
            await asyncio.sleep(_COLLECT_INTERVAL_S)
            self.collect()
