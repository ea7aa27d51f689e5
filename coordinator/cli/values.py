"""Option types: durations and addresses, as people type them."""

import importlib.util
import re
from collections.abc import Callable
from typing import TypeVar

import click

from txcoord.wire.addresses import join_address, split_address, split_addresses
from txcoord.wire.limits import MAX_TIMEOUT_S

T = TypeVar("T")

_UNITS_S = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_PART = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*(ms|s|m|h|d)\s*+")
_MAX_S = 3650 * 86400.0


def parse_duration(text: str) -> float:
    """Seconds, from `500ms`, `10s`, `24h` or `1h30m`. Raises ValueError."""
    if not re.fullmatch(f"(?:{_PART.pattern})+", text.lower()[:100]) or len(text) > 100:
        raise ValueError(f"{text!r} is not a duration. Write it with a unit: 500ms, 10s, 5m, 24h.")
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in _PART.findall(text.lower()))
    if not 0.001 <= seconds <= _MAX_S:
        raise ValueError(f"{text!r} is not between 1ms and 3650d.")
    return seconds


def _timeout(text: str) -> float:
    if (seconds := parse_duration(text)) > MAX_TIMEOUT_S:
        raise ValueError(f"{text!r} is over the limit of {MAX_TIMEOUT_S / 3600:g}h.")
    return seconds


def _postgres_url(text: str) -> str:
    scheme, separator, rest = text.strip().partition("://")
    # Not quoted, since it may hold a password anywhere.
    if not separator or scheme.lower() not in ("postgresql", "postgres"):
        raise ValueError("give a URL like postgresql://user@host/database.")
    if importlib.util.find_spec("asyncpg") is None:
        raise ValueError('it needs asyncpg. Install it with: pip install ".[postgres]"')
    return f"postgresql://{rest}"


def _address_to_bind(text: str) -> str:
    host, port = split_address(text)
    # What the name resolves to is not ours to rely on.
    return join_address("127.0.0.1" if host == "localhost" else host, port)


def parsed(name: str, parse: Callable[[str], T]) -> click.ParamType[T]:
    """What a function makes of an option's text. Its ValueError says what is wrong."""
    kind: click.ParamType[T] = click.types.FuncParamType(lambda value: parse(str(value)))
    kind.name = name
    return kind


DURATION = parsed("duration", parse_duration)
TIMEOUT = parsed("duration", _timeout)
POSTGRES_URL = parsed("url", _postgres_url)
ADDRESS = parsed("host:port", lambda text: join_address(*split_address(text)))
ADDRESS_TO_BIND = parsed("host:port", _address_to_bind)
ADDRESSES = parsed("host:port,...", lambda text: ",".join(split_addresses(text)))
