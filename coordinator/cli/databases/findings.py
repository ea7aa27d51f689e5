"""What `txcoord doctor` says of one thing that it checked."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

_MAX_NAMED = 5

# With "fail", a participant or a daemon cannot work on the database.
Level = Literal["ok", "warn", "fail"]


class Finding(Struct):
    check: str
    level: Level
    detail: str
    fix: str = ""


def judge(
    check: str, is_good: bool, detail: str, fix: str, level: Literal["warn", "fail"] = "fail"
) -> Finding:
    return Finding(check, "ok", detail) if is_good else Finding(check, level, detail, fix)


def some(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
