"""Reads just enough of the application's SQL to see whether it would end the transaction."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

_MAX_CACHED_CHARACTERS = 8_000


class Syntax(NamedTuple):
    is_mysql: bool
    backslash_escapes: bool


class Statement(NamedTuple):
    """What one string, which may hold several statements, would do."""

    # Why it may not run in a branch.
    refusal: str = ""
    # False does not prove that it only reads.
    writes: bool = False
    changes_session: bool = False
    # Leaves something on the connection that outlasts the transaction.
    leaves_state: bool = False
    # Asks for a read-write transaction.
    unlocks: bool = False
    # It begins with ROLLBACK TO, which is all that may follow an error.
    recovers: bool = False
    # "SAVEPOINT", "RELEASE" or "ROLLBACK", each with a name.
    savepoints: tuple[tuple[str, str], ...] = ()
    # On MySQL, the words among which are the tables that it writes.
    targets: frozenset[str] = frozenset()


_ENDS = {"BEGIN", "START", "COMMIT", "END", "ROLLBACK", "ABORT", "XA"}
_COMMITS_ON_MYSQL = {
    *("ALTER", "ANALYZE", "BACKUP", "CACHE", "CHANGE", "CHECK", "CREATE", "DROP", "FLUSH", "GRANT"),
    *("INSTALL", "LOCK", "OPTIMIZE", "RENAME", "REPAIR", "RESET", "REVOKE", "STOP", "TRUNCATE"),
    *("UNINSTALL", "UNLOCK"),
}
_WRITES = {"INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE", "LOAD", "NOTIFY"}
_AFTER_TARGETS = {"SET", "VALUES", "VALUE", "SELECT", "WITH", "WHERE", "RETURNING", "("}
_AFTER_JOINED_TARGETS = {"UPDATE": {"SET"}, "DELETE": {"WHERE", "RETURNING"}}
_SESSION_LOCKS = re.compile(r"GET_LOCK|PG_(TRY_)?ADVISORY_LOCK(_SHARED)?").fullmatch
# These would change how later statements are read, or when they commit.
_FIXED_SETTINGS = {"AUTOCOMMIT", "PASSWORD", "SQL_MODE", "STANDARD_CONFORMING_STRINGS"}
_COMMENT_EDGE = re.compile(r"/\*|\*/")


def read(sql: str, syntax: Syntax) -> Statement:
    return (_read_cached if len(sql) <= _MAX_CACHED_CHARACTERS else _read)(sql, syntax)


def _read(sql: str, syntax: Syntax) -> Statement:
    result = Statement()
    for number, spelled in enumerate(_statements(sql, syntax)):
        words = [word.upper() for word in spelled]
        if syntax.is_mysql and words[:2] == ["SET", "STATEMENT"] and "FOR" in words:
            start = words.index("FOR") + 1
            spelled, words = spelled[start:] or spelled, words[start:] or words
        verb = words[0]
        if verb in ("SAVEPOINT", "RELEASE") or (verb == "ROLLBACK" and "TO" in words[1:3]):
            result = result._replace(
                savepoints=(*result.savepoints, (verb, words[-1].strip('"`'))),
                recovers=result.recovers or (number == 0 and verb == "ROLLBACK"),
            )
        elif refusal := _refusal(words, syntax):
            return Statement(refusal)
        if verb in _WRITES or (not syntax.is_mysql and "PG_NOTIFY" in words):
            targets = _targets(spelled) if syntax.is_mysql else ()
            result = result._replace(writes=True, targets=result.targets.union(targets))
        if _leaves_state(words, syntax):
            result = result._replace(leaves_state=True)
        if verb in ("SET", "RESET") or "SET_CONFIG" in words:
            unlocks = words[-2:] == ["READ", "WRITE"] or "TRANSACTION_READ_ONLY" in words
            result = result._replace(changes_session=True, unlocks=result.unlocks or unlocks)
    return result


_read_cached = functools.lru_cache(maxsize=1024)(_read)


def _refusal(words: list[str], syntax: Syntax) -> str:
    verb = words[0]
    if verb in _ENDS or (words[:2] == ["PREPARE", "TRANSACTION"] and "AS" not in words):
        return (
            f"{verb} would begin or end the database's transaction, which txcoord does. "
            "To undo a part, use a savepoint. To undo it all, raise an exception."
        )
    if (
        syntax.is_mysql
        and verb in _COMMITS_ON_MYSQL
        and not (verb in ("CREATE", "DROP") and "TEMPORARY" in words[1:4])
    ):
        return f"{verb} commits implicitly on MariaDB and MySQL. Run it outside the transaction."
    if verb == "SET" and (fixed := _FIXED_SETTINGS.intersection(words[1:3])):
        return f"{min(fixed).lower()} cannot be set inside a transaction."
    return ""


def _leaves_state(words: list[str], syntax: Syntax) -> bool:
    verb = words[0]
    if any(map(_SESSION_LOCKS, words)):
        return True
    if syntax.is_mysql:
        # The only CREATE that may run makes a temporary table.
        return verb in ("SET", "USE", "CREATE")
    if verb == "SET":
        return words[1:2] not in (["LOCAL"], ["TRANSACTION"], ["CONSTRAINTS"])
    return (
        verb in ("RESET", "LISTEN")
        or (verb == "DECLARE" and "HOLD" in words)
        # Its last argument makes it local.
        or words.count("SET_CONFIG") > words.count("TRUE")
    )


def _targets(words: list[str]) -> Iterator[str]:
    # In a join, a subquery may come before a table that is written.
    ends = _AFTER_JOINED_TARGETS.get(words[0].upper(), _AFTER_TARGETS)
    for word in words[1:]:
        if word.upper() in ends:
            return
        if word != "'":
            yield word.strip('"`')


def _statements(sql: str, syntax: Syntax) -> Iterator[list[str]]:
    words: list[str] = []
    # The body of a PostgreSQL function may be BEGIN ATOMIC, statements, and END.
    in_body = False
    for token in _tokens(sql, syntax):
        if token != ";":
            if words or token != "(":
                words.append(token)
        elif in_body:
            in_body = [word.upper() for word in words[-2:]] != [";", "END"]
            words.append(token)
        elif _opens_body(words):
            in_body = True
            words.append(token)
        if token == ";" and words and not in_body:
            yield words
            words = []
    if words:
        yield words


def _opens_body(words: list[str]) -> bool:
    if not words or words[0].upper() != "CREATE":
        return False
    text = f"{' '.join(words).upper()} "
    return " BEGIN ATOMIC " in text and not text.endswith(" BEGIN ATOMIC END ")


def _tokens(sql: str, syntax: Syntax) -> Iterator[str]:
    """Words, quoted names, ";" and "(". A string is "'", and a comment is nothing."""
    search, position = _pattern(syntax).search, 0
    while match := search(sql, position):
        position = match.end()
        if match.lastgroup == "nesting":
            depth = 1
            while depth and (edge := _COMMENT_EDGE.search(sql, position)):
                depth += 1 if edge[0] == "/*" else -1
                position = edge.end()
        elif match.lastgroup != "comment":
            yield "'" if match.lastgroup == "string" else match[0]


@functools.cache
def _pattern(syntax: Syntax) -> re.Pattern[str]:
    def quoted(mark: str, escapes: bool) -> str:
        inside = rf"[^{mark}\\]++|\\." if escapes else f"[^{mark}]++"
        return f"{mark}(?:{inside}|{mark}{mark})*+{mark}?"

    string = quoted("'", syntax.backslash_escapes)
    if syntax.is_mysql:
        choices = [
            # What stands inside /*! */ is run.
            r"(?P<comment>(?:#|--(?=[\x00- ]))[^\n]*|/\*M?!\d*|/\*.*?(?:\*/|\Z))",
            f"(?P<string>{string})",
            quoted('"', syntax.backslash_escapes),
            quoted("`", False),
            # A user's variable, which is no setting whatever its name.
            r"(?<!@)@\w+",
        ]
    else:
        dollars = r"(?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?:(?P=tag)|\Z)"
        escaped = quoted("'", True)
        choices = [
            r"(?P<comment>--[^\r\n]*)|(?P<nesting>/\*)",
            f"(?P<string>[eE]{escaped}|{string}|{dollars})",
            quoted('"', False),
        ]
    return re.compile("|".join([*choices, r"\w[\w$]*|[;(]"]), re.DOTALL)
