"""Reads JSON as the type that an annotation names, with all of its constraints."""

import contextlib
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec

from participant_sdk._base.values import annotations, round_trip

_encode = msgspec.json.Encoder().encode
_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode
_LONG_INT = re.compile(r"(?<![\d.])\d{16}")


class Decoder:
    """Raises TypeError or NameError for a bad annotation, and its methods msgspec.DecodeError."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._pydantic = None
        parts = annotations.parts(kind)
        self.uses_pydantic = any(map(annotations.needs_pydantic, parts))
        self.has_floats = any(part is float for part in parts)
        if self.uses_pydantic:
            try:
                from participant_sdk._base.values.pydantic_decoder import Reader
            except ModuleNotFoundError:
                raise TypeError(
                    "its constraints need Pydantic. Install it, or use msgspec.Meta"
                ) from None
            self._pydantic = Reader(kind, parts)
        reader: Any = self._pydantic or msgspec.json.Decoder(kind)
        self.decode = reader.decode
        if self._pydantic and not self._pydantic.converts and annotations.has_late_fields(parts):
            # Pydantic would reset such a field to its default, so it only checks the others.
            self.decode = partial(_check_and_read, reader.decode, msgspec.json.Decoder(kind).decode)
            self._pydantic = None

    def check_is_carried(self) -> None:
        """msgspec takes any class for an annotation, and refuses only its values."""
        if self._pydantic is None and (kind := annotations.foreign_class(self._kind)):
            raise TypeError(
                f"JSON cannot carry a {kind.__name__}. Use a dataclass, a model or a built-in type"
            )

    def decode_whole(self, text: str) -> Any:
        """Refuses an unknown field and a rounded number, which `decode` lets pass."""
        if self._pydantic is None:
            value = self.decode(text)
            if "{" in text and _encode(value).decode() != text:
                check_fields(text, value)
        else:
            value = self._pydantic.decode(text, whole=True)
            if round_trip.has_rounded_decimal(_decode_exactly(text), value):
                raise msgspec.ValidationError("Pydantic would round a Decimal. Send it as a string")
        if self.has_floats:
            check_floats(text, value)
        return value

    def decode_stored(self, text: str, *, whole: bool) -> Any:
        """Also reads what was stored unchecked, so that an update can mend it."""
        try:
            return self.decode_whole(text) if whole else self.decode(text)
        except msgspec.DecodeError:
            if self.uses_pydantic:
                with contextlib.suppress(msgspec.DecodeError, TypeError):
                    value = msgspec.json.decode(text, type=self._kind)
                    # A default that is a `pydantic.Field` cannot be written, and raises.
                    _encode(value)
                    if whole:
                        check_fields(text, value)
                    return value
            raise


def _check_and_read(check: Callable[[str], Any], read: Callable[[str], Any], text: str) -> Any:
    check(text)
    return read(text)


def check_fields(text: str, value: Any) -> None:
    if field := round_trip.unknown_field(round_trip.decode_plain(text), value):
        raise msgspec.ValidationError(f"Object contains unknown field `{field}`")


def check_floats(text: str, value: Any) -> None:
    if _LONG_INT.search(text) and round_trip.has_rounded_int(round_trip.decode_plain(text), value):
        raise msgspec.ValidationError("An int has more digits than a `float` can hold")
