"""Option types: durations and addresses, as people type them."""

import importlib.util
import re

import click

from txcoord.wire.addresses import join_address, split_address, split_addresses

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


class Duration(click.ParamType[float]):
    name = "duration"

    def __init__(self, max_s: float = _MAX_S) -> None:
        self._max_s = max_s

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            seconds = parse_duration(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if seconds > self._max_s:
            self.fail(f"{value!r} is over the limit of {self._max_s / 3600:g}h.", param, ctx)
        return seconds


class PostgresUrl(click.ParamType[str]):
    name = "url"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> str:
        scheme, separator, rest = str(value).strip().partition("://")
        # Not quoted, since it may hold a password anywhere.
        if not separator or scheme.lower() not in ("postgresql", "postgres"):
            self.fail("give a URL like postgresql://user@host/database.", param, ctx)
        if importlib.util.find_spec("asyncpg") is None:
            self.fail('it needs asyncpg. Install it with: pip install ".[postgres]"', param, ctx)
        return f"postgresql://{rest}"


class Addresses(click.ParamType[str]):
    name = "host:port,..."

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> str:
        try:
            return ",".join(split_addresses(str(value)))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Address(click.ParamType[str]):
    name = "host:port"

    def __init__(self, *, to_bind: bool = False) -> None:
        self._to_bind = to_bind

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> str:
        try:
            host, port = split_address(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)
        # What the name resolves to is not ours to rely on.
        return join_address("127.0.0.1" if self._to_bind and host == "localhost" else host, port)
