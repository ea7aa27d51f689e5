"""Reads JSON with Pydantic. Imported only for an annotation that needs it."""

from typing import Any

import annotated_types
import msgspec
import pydantic

from participant_sdk._base.values import annotations, round_trip

_OLDEST_VERSION = (2, 12)


class Reader:
    """Raises TypeError for an annotation of which Pydantic would ignore or misread a part."""

    def __init__(self, kind: Any, parts: list[Any]) -> None:
        if tuple(map(int, pydantic.VERSION.split(".")[:2])) < _OLDEST_VERSION:
            raise TypeError(f"it needs Pydantic 2.12 or later, and this is {pydantic.VERSION}")
        for part in parts:
            _check(part)
        # As msgspec writes them.
        config = pydantic.ConfigDict(val_json_bytes="base64")
        try:
            # In a tuple, since an adapter for a class takes no config.
            self._validate = pydantic.TypeAdapter(tuple[kind], config=config).validate_json
        except pydantic.PydanticUserError as error:
            raise TypeError(error.message) from None
        # Models and validators choose what they convert. A mere constraint converts nothing.
        self.converts = any(
            annotations.needs_pydantic(part)
            and (isinstance(part, type) or hasattr(part, "__get_pydantic_core_schema__"))
            for part in parts
        )
        self._strict = None if self.converts else True
        self._keeps_extras = any(_config(part).get("extra") == "allow" for part in parts)

    def decode(self, text: str, *, whole: bool = False) -> Any:
        """With `whole`, refuses unknown fields. Raises msgspec.ValidationError."""
        try:
            [value] = self._validate(
                f"[{text}]",
                strict=self._strict,
                extra="forbid" if whole and not self._keeps_extras else None,
                by_name=True,
            )
        except pydantic.ValidationError as error:
            # Pydantic's own message quotes the value, which may be a secret.
            first = error.errors()[0]
            path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"][1:])
            raise msgspec.ValidationError(first["msg"] + (path and f" - at `${path}`")) from None
        round_trip.restore_unset(text, value)
        return value


def _config(part: Any) -> Any:
    return getattr(part, "model_config", None) or getattr(part, "__pydantic_config__", {})


def _check(part: Any) -> None:
    if isinstance(part, annotated_types.Timezone):
        raise TypeError("Pydantic ignores `Timezone`. Use AwareDatetime or NaiveDatetime")
    is_class = isinstance(part, type)
    if isinstance(part, msgspec.Meta) or (
        is_class and (issubclass(part, msgspec.Struct) or hasattr(part, "__attrs_attrs__"))
    ):
        raise TypeError(
            f"Pydantic's types and constraints do not mix with {part!r}. "
            "Use either msgspec.Meta for every constraint, or dataclasses and models throughout"
        )
    if (
        is_class
        and pydantic.dataclasses.is_pydantic_dataclass(part)
        and _config(part).get("val_json_bytes") != "base64"
        and any(each is bytes or each is bytearray for each in annotations.parts(part))
    ):
        raise TypeError(
            f"{part.__name__} holds bytes, which travel as base64. "
            'Declare it with config=ConfigDict(val_json_bytes="base64")'
        )
