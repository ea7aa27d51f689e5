"""Reads what no server can tell in time about the application's SQL.

PostgreSQL would obey a COMMIT, and MariaDB an XA END, so those are found here, as are savepoints,
whose owners only txcoord knows. The rest are hints: the server is asked what a statement did.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

T = TypeVar("T")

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
    # It names a function that takes a PostgreSQL session lock.
    locks_session: bool = False
    # It begins with ROLLBACK TO, which is all that may follow an error.
    recovers: bool = False
    # "SAVEPOINT", "RELEASE" or "ROLLBACK", each with a name.
    savepoints: tuple[tuple[str, str], ...] = ()
    # On MySQL, the tables that it plainly writes.
    targets: frozenset[str] = frozenset()
    # On MySQL, it may lock rows and read their latest values, even in a read-only transaction.
    reads_latest: bool = False


_ENDS = {"BEGIN", "START", "COMMIT", "END", "ROLLBACK", "ABORT"}
_WRITES = {"INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE", "LOAD", "NOTIFY"}
# PostgreSQL 15 lets these run in a read-only transaction.
_WRITING_FUNCTIONS = {
    *("PG_NOTIFY", "LO_CREAT", "LO_CREATE", "LO_FROM_BYTEA", "LO_IMPORT", "LO_PUT"),
    *("LOWRITE", "LO_TRUNCATE", "LO_TRUNCATE64", "LO_UNLINK"),
}
_SESSION_LOCK = re.compile(r"PG_(TRY_)?ADVISORY_LOCK(_SHARED)?").fullmatch
# A write to one table, whose name may follow its database's.
_PLAIN_WRITE = re.compile(
    r"(?:(?:INSERT|REPLACE) (?:IGNORE )?INTO|DELETE FROM|UPDATE) (?:\S+ \. )?(\S+)"
    r"(?: (?:\(|VALUES?|SET|SELECT|WHERE)(?: |$)|$)",
    re.IGNORECASE,
).match
# InnoDB locks what any other statement reads, such as a procedure's SET x = (SELECT ...).
_PLAIN_READ = re.compile(
    r"(?:SET STATEMENT .*? FOR )?(?:SELECT|WITH|VALUES|TABLE|SHOW|EXPLAIN|DESC(?:RIBE)?|USE)\b"
    r"|SET (?!STATEMENT )[^(]*$"
).match
_SHARED_LOCK = re.compile(r" (?:FOR SHARE|LOCK IN SHARE MODE)\b").search
# Both servers take any character beyond ASCII for a letter.
_LETTER = r"[\w\x80-\U0010ffff]"
_COMMENT_EDGE = re.compile(r"/\*|\*/")

ENDS_TRANSACTION = (
    "would begin or end the database's transaction, which txcoord does. "
    "To undo a part, use a savepoint. To undo it all, raise an exception."
)
READS_LATEST = (
    "On MariaDB and MySQL a snapshot runs only plain queries, since others lock rows and read past "
    "it. Use SELECT, with no FOR SHARE or LOCK IN SHARE MODE, in place of CALL, DO or SET."
)


def cached_if_short(read: Callable[..., T]) -> Callable[..., T]:
    cached = functools.lru_cache(maxsize=1024)(read)
    return lambda sql, *rest: (cached if len(sql) <= _MAX_CACHED_CHARACTERS else read)(sql, *rest)


@cached_if_short
def read(sql: str, syntax: Syntax) -> Statement:
    result = Statement()
    for number, spelled in enumerate(_statements(sql, syntax)):
        words = [word.upper() for word in spelled]
        verb = words[0]
        if verb in ("SAVEPOINT", "RELEASE") or (verb == "ROLLBACK" and "TO" in words[1:3]):
            result = result._replace(
                savepoints=(*result.savepoints, (verb, words[-1].strip('"`'))),
                recovers=result.recovers or (number == 0 and verb == "ROLLBACK"),
            )
        elif syntax.is_mysql:
            if verb == "XA":
                return Statement(f"{verb} {ENDS_TRANSACTION}")
            if not _PLAIN_READ(text := " ".join(words)) or _SHARED_LOCK(text):
                result = result._replace(reads_latest=True)
            if plain := _PLAIN_WRITE(" ".join(spelled[:8])):
                result = result._replace(targets=result.targets | {plain[1].strip('"`')})
        elif verb in _ENDS or (words[:2] == ["PREPARE", "TRANSACTION"] and "AS" not in words):
            return Statement(f"{verb} {ENDS_TRANSACTION}")
        elif any(map(_SESSION_LOCK, words)):
            result = result._replace(locks_session=True)
        if verb in _WRITES or not _WRITING_FUNCTIONS.isdisjoint(words):
            result = result._replace(writes=True)
    return result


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
    """Words, quoted names, ";", "(" and ".". A string is "'", and a comment is nothing."""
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
        ]
    else:
        dollars = rf"(?P<tag>\$(?:(?!\d){_LETTER}+)?\$).*?(?:(?P=tag)|\Z)"
        # A string goes on, by the same rules, after a line break.
        part = quoted("'", True)
        escaped = rf"{part}(?:(?:\s|--[^\r\n]*+)++{part})*+"
        choices = [
            r"(?P<comment>--[^\r\n]*)|(?P<nesting>/\*)",
            f"(?P<string>[eE]{escaped}|{string}|{dollars})",
            quoted('"', False),
        ]
    return re.compile("|".join([*choices, rf"{_LETTER}(?:{_LETTER}|\$)*+|[;(.]"]), re.DOTALL)
