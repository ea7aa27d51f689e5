"""Arguments, results and state as JSON, within the limits."""

import math
from functools import lru_cache
from typing import Any

import msgspec

from participant_sdk import _fidelity
from participant_sdk._errors import InvalidRequest, UnreadableResult
from txcoord import limits
from txcoord.failures import Refused

_encode = msgspec.json.Encoder().encode
_decode_plain = msgspec.json.Decoder().decode


def encode(value: object, what: str) -> str:
    """Raises InvalidRequest."""
    try:
        data = _encode(value)
        text = data.decode()
        if len(data) > limits.MAX_JSON_DEPTH:
            limits.check_size(len(data), what)
            limits.check_depth(text, what)
        # msgspec writes NaN and the infinities as null.
        if "null" in text and not _is_finite(msgspec.to_builtins(value)):
            raise ValueError("JSON has no NaN or infinity")
    except Refused as refusal:
        raise InvalidRequest(str(refusal)) from None
    except RecursionError:
        raise InvalidRequest(
            f"{what}: nested deeper than the limit of {limits.MAX_JSON_DEPTH} levels."
        ) from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise InvalidRequest(f"{what}: cannot be written as JSON ({error}).") from None
    return text


def encode_request(value: object, what: str) -> str:
    """For what an operation id is bound to, which another process may repeat."""
    text = encode(value, what)
    return encode(_fidelity.with_sorted_sets(value), what) if "[" in text else text


def _is_finite(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


@lru_cache(maxsize=1024)
def decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    """Raises InvalidRequest for a type that JSON cannot carry."""
    try:
        return msgspec.json.Decoder(kind)
    except (TypeError, NameError) as error:
        raise InvalidRequest(f"{kind!r} cannot be read from JSON: {error}") from None


def decode_result(result_json: str, returns: Any) -> Any:
    try:
        return (
            _decode_plain(result_json) if returns is Any else decoder(returns).decode(result_json)
        )
    except msgspec.DecodeError as error:
        raise UnreadableResult(
            f"The call succeeded, but its result does not fit {returns!r}: {error}."
        ) from None


def encode_for_replay(result: object, returns: Any) -> str:
    """The result of an operation, as it is stored for `decode_replay`."""
    result_json = encode(result, "The result")
    decode_result(result_json, returns)
    return result_json


def decode_replay(result_json: str, returns: Any) -> Any:
    return decode_result(result_json, returns)


def check_name(name: str, what: str) -> None:
    try:
        limits.check_name(name, what)
    except Refused as refusal:
        raise InvalidRequest(str(refusal)) from None
