"""Arguments, results and state as JSON, within the limits."""

import math
from functools import lru_cache, partial
from typing import Any

import msgspec

from participant_sdk._base.errors import InvalidRequest, UnreadableResult
from participant_sdk._base.values import round_trip, shapes
from participant_sdk._base.values.decoder import Decoder
from participant_sdk._base.values.round_trip import EXACT, SAME
from txcoord.wire import limits
from txcoord.wire.failures import Refused


def _dump_model(value: Any) -> Any:
    """A model decides its own JSON, which may hide a secret or leave out a field."""
    kind = type(value)
    if not round_trip.is_model(kind):
        raise TypeError(f"Encoding objects of type {kind.__name__} is unsupported")
    plain = round_trip.mark_unset(round_trip.dump_model(value), value)
    try:
        read = decoder(kind).decode(_encode(plain).decode())
    except msgspec.DecodeError as error:
        raise WouldChange("", f"this {kind.__name__} would not read back: {error}") from None
    if change := SAME.change(value, read):
        raise WouldChange("", round_trip.loss(value) or f"in {kind.__name__}, {change}")
    return plain


class WouldChange(InvalidRequest):
    """The value would read back as something else."""

    def __init__(self, what: str, cause: str) -> None:
        super().__init__(f"{what}: {cause}.")
        self.cause = cause


_encode = msgspec.json.Encoder(enc_hook=_dump_model).encode
_to_builtins = partial(msgspec.to_builtins, enc_hook=round_trip.dump_model)
_decode_plain = msgspec.json.Decoder().decode


def encode(value: object, what: str, may_change: bool = False) -> str:
    """Raises InvalidRequest. Unless it `may_change`, also if it would read back as another."""
    try:
        data = _encode(value)
        text = data.decode()
        if len(data) > limits.MAX_JSON_DEPTH:
            limits.check_size(len(data), what)
            limits.check_depth(text, what)
        # msgspec writes NaN and the infinities as null.
        if "null" in text and not _is_finite(_to_builtins(value)):
            raise ValueError("JSON has no NaN or infinity")
    except WouldChange as change:
        raise WouldChange(what, change.cause) from None
    except Refused as refusal:
        raise InvalidRequest(str(refusal)) from None
    except RecursionError:
        raise InvalidRequest(
            f"{what}: nested deeper than the limit of {limits.MAX_JSON_DEPTH} levels."
        ) from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise InvalidRequest(f"{what}: cannot be written as JSON ({error}).") from None
    if not may_change and (loss := round_trip.loss(value)):
        raise WouldChange(what, loss)
    return text


def encode_bound(value: object, what: str) -> str:
    """For arguments that an operation id is bound to, which another process may repeat."""
    return _sort_sets(value, encode(value, what))


def encode_request(value: object, what: str) -> str:
    """For `request=`, which is only compared, and never read back."""
    return _sort_sets(value, encode(value, what, may_change=True))


def _sort_sets(value: object, text: str) -> str:
    return _encode(round_trip.with_sorted_sets(value)).decode() if "[" in text else text


def _is_finite(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


_cached_decoder = lru_cache(maxsize=1024)(Decoder)


def decoder(kind: Any) -> Decoder:
    """Raises InvalidRequest for a type that JSON cannot carry."""
    try:
        return _cached_decoder(kind)
    except (TypeError, NameError) as error:
        raise InvalidRequest(f"{kind!r} cannot be read from JSON: {error}") from None


def decode_result(result_json: str, returns: Any) -> Any:
    try:
        return (
            _decode_plain(result_json) if returns is Any else decoder(returns).decode(result_json)
        )
    except msgspec.DecodeError as error:
        raise _unreadable(returns, error) from None


def _unreadable(returns: Any, error: Exception) -> UnreadableResult:
    return UnreadableResult(
        f"The call succeeded, but its result does not fit {returns!r}: {error}."
    )


class _Shaped(msgspec.Struct, tag_field="$txcoord", tag=1):
    """A stored result that its annotation alone would not bring back."""

    value: Any
    shape: Any


_SHAPED = '{"$txcoord":1,"value":'
_decode_shaped = msgspec.json.Decoder(_Shaped).decode


def encode_for_replay(result: object, returns: Any) -> str:
    """The result of an operation, as it is stored for `decode_replay`, which gives it back."""
    what = "The result"
    text = encode(result, what)
    try:
        read = decoder(returns).decode(text)
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"The result does not fit {returns!r}: {error}.") from None
    if not (EXACT.change(result, read) or text.startswith(_SHAPED)):
        return text
    shaped = encode(_Shaped(result, shapes.shape_of(result)), what, may_change=True)
    try:
        change = SAME.change(result, decode_replay(shaped, Any))
    except UnreadableResult:
        change = "the objects in a set would read back as dicts"
    if change is None:
        return shaped
    if returns is not Any and not text.startswith(_SHAPED):
        change = SAME.change(result, read)
    if change is None:
        return text
    raise InvalidRequest(
        f"A repeat of this operation would get another result: {change}. The result is read as "
        "the function's return annotation, or as returns=."
    )


def decode_replay(result_json: str, returns: Any) -> Any:
    try:
        if not result_json.startswith(_SHAPED):
            return decoder(returns).decode_stored(result_json, whole=False)
        shaped = _decode_shaped(result_json)
    except msgspec.DecodeError as error:
        raise _unreadable(returns, error) from None
    try:
        return shapes.restore(shaped.value, shaped.shape)
    except (LookupError, TypeError, AttributeError, ValueError, msgspec.DecodeError) as error:
        raise _unreadable(shaped.shape, error) from None


def check_name(name: str, what: str) -> None:
    try:
        limits.check_name(name, what)
    except Refused as refusal:
        raise InvalidRequest(str(refusal)) from None
