"""What a statement leaves for a rollback to undo. In doubt, it has written."""

import re
from enum import IntEnum

from participant_sdk.sql._base.statements import cached_if_short


class Effect(IntEnum):
    # The server has been told to refuse writes.
    NONE = 0
    # Its text shows nothing more, but a function, a view or a row policy may write.
    QUERIES = 1
    # A lock, a setting or a savepoint, which its session relies on while it is open.
    HOLDS = 2
    WRITES = 3


_VERB = re.compile(r"(?:[\s(]|/\*(?!M?!)[^*]*\*/|--\s.*\n)*+(\w*)")
_QUERIES = {"select", "with", "values", "table", "show"}
_HOLDERS = {"set", "savepoint", "release", "rollback", "lock", "use"}
_LOCKING = re.compile(r"\bfor\s+(?:no\s+key\s+|key\s+)?(?:update|share)\b|\bshare\s+mode\b")
_HOLDING = re.compile(r"\b(?:set_config|get_lock|pg_\w*advisory\w+)\s*\(")
_WRITING = re.compile(
    r"""\b(?:insert|update|delete|merge|into|set\s+statement|pg_notify)\b
    | \blo(?:_\w+|write)\s*\( | ["`]\s*\( | \*/\s*\( | ;\s*\S""",
    re.VERBOSE,
)
_CALL = re.compile(r"(?<![\w$])([\w$]++)\s*\(")


@cached_if_short
def read(sql: str) -> tuple[Effect, frozenset[str]]:
    """The effect that its text shows, and the functions in which a write could still hide."""
    text, locks = _LOCKING.subn("", sql.lower())
    verb = match[1] if (match := _VERB.match(text)) else ""
    if verb not in _QUERIES | _HOLDERS or _WRITING.search(text):
        return Effect.WRITES, frozenset()
    holds = locks or verb in _HOLDERS or _HOLDING.search(text)
    return Effect.HOLDS if holds else Effect.QUERIES, frozenset(_CALL.findall(text))
