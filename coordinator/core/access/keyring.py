"""The tokens, kept in the log as hashes."""

import hashlib
import hmac
import re
from collections.abc import Iterable, Sequence
from random import Random
from typing import NamedTuple

import msgspec

from coordinator.core.access.audit import Actor, Audit
from coordinator.core.base.effects import Effects
from coordinator.core.base.principals import Principal, Role
from coordinator.core.base.records import Entry
from coordinator.core.base.settings import MAX_PARTICIPANTS_PER_TOKEN, MAX_TOKENS
from txcoord.wire import limits

TOKEN_KIND = "token"
# The prefix lets a secret scanner spot a token. The id is no secret.
_TEXT = re.compile(r"txc_([0-9a-f]{12})_[0-9a-f]{64}")


class Token(msgspec.Struct, array_like=True, frozen=True):
    id: str
    # A fast hash is enough, since 256 random bits cannot be guessed.
    sha256: str
    identity: str
    role: Role
    # The participants that it may use. Empty for all.
    participants: tuple[str, ...] = ()
    created_ms: int = 0

    def principal(self) -> Principal:
        own = [self.identity] if self.role is Role.PARTICIPANT else []
        reach = frozenset([*self.participants, *own]) if self.participants else None
        return Principal(self.identity, self.role, reach, self.id)


def mint(
    random: Random, identity: str, role: Role, participants: Sequence[str], time_ms: int
) -> tuple[str, Token]:
    """A token's text, which only its holder keeps, and its record. Raises Refused."""
    limits.check_name(identity, "token's name")
    if participants and role not in (Role.CLIENT, Role.PARTICIPANT):
        raise limits.invalid("Only a client or a participant can be limited to participants.")
    if len(participants) > MAX_PARTICIPANTS_PER_TOKEN:
        raise limits.invalid(f"A token names at most {MAX_PARTICIPANTS_PER_TOKEN} participants.")
    for name in participants:
        limits.check_name(name, "participant name")
    token_id = random.randbytes(6).hex()
    text = f"txc_{token_id}_{random.randbytes(32).hex()}"
    reach = tuple(sorted(set(participants)))
    return text, Token(token_id, _hash(text), identity, role, reach, time_ms)


def adopt(text: str, identity: str, role: Role, time_ms: int) -> Token | None:
    """The record of a token that was made elsewhere, or None if the text is no token."""
    token_id = id_in(text)
    return Token(token_id, _hash(text), identity, role, (), time_ms) if token_id else None


def id_in(text: str) -> str | None:
    """The id inside a token's text, or None if the text is no token."""
    match = _TEXT.fullmatch(text)
    return match[1] if match else None


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Tokens(NamedTuple):
    """The tokens at one instant, by id. It is all that a server or a standby needs of them."""

    tokens: dict[str, Token]

    @classmethod
    def read(cls, entries: Iterable[Entry]) -> "Tokens":
        found = [msgspec.json.decode(e.body, type=Token) for e in entries if e.kind == TOKEN_KIND]
        return cls({token.id: token for token in found})

    def recognise(self, text: str) -> Principal | None:
        token = self.tokens.get(id_in(text) or "")
        if token is None or not hmac.compare_digest(token.sha256, _hash(text)):
            return None
        return token.principal()


class Keyring:
    """A change holds at once. Whoever asked for it is answered only when it is durable."""

    def __init__(self, entries: Iterable[Entry], effects: Effects, audit: Audit) -> None:
        self.tokens = Tokens.read(entries).tokens
        self._effects = effects
        self._audit = audit

    def copy(self) -> Tokens:
        return Tokens(dict(self.tokens))

    def add(self, token: Token, actor: Actor, action: str = "token create") -> None:
        if token.id in self.tokens:
            raise limits.invalid(f"A token with the id {token.id} exists. Make another.")
        # A few places are kept for admins, so that a full keyring cannot lock them out.
        if len(self.tokens) >= MAX_TOKENS + (100 if token.role is Role.ADMIN else 0):
            raise limits.invalid(f"The limit of {MAX_TOKENS:,} tokens is reached. Revoke some.")
        for other in self.tokens.values():
            if other.identity == token.identity and other.role is not token.role:
                raise limits.invalid(
                    f'"{token.identity}" has the role {other.role}, and a name has only one. '
                    "Choose another name."
                )
        self.tokens[token.id] = token
        body = msgspec.json.encode(token).decode()
        self._effects.put_entry(Entry(f"token/{token.id}", TOKEN_KIND, body))
        limit = f", limited to {', '.join(token.participants)}" if token.participants else ""
        self._audit.record(actor, action, token.identity, f"{token.id}, {token.role}{limit}")
        self._effects.out.tokens_changed = True

    def revoke(self, token_id: str, actor: Actor) -> Token:
        token = self.tokens.get(token_id)
        if token is None:
            # Not quoted, since it may be a mistyped secret.
            raise limits.invalid("No token has that id. See: txcoord token list")
        if [t for t in self.tokens.values() if t.role is Role.ADMIN] == [token]:
            # With no tokens left, a daemon on loopback would open to everyone.
            raise limits.invalid("That is the last admin token. Create its successor first.")
        del self.tokens[token_id]
        self._effects.put_entry(Entry(f"token/{token_id}", "revoked token", expires_ms=0))
        self._audit.record(actor, "token revoke", token.identity, f"{token.id}, {token.role}")
        self._effects.out.tokens_changed = True
        return token
