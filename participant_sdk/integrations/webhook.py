"""An external method that calls an HTTP endpoint. It needs the `httpx` extra."""

import re
import string
from collections.abc import Collection
from inspect import Parameter
from typing import Annotated, Any
from urllib.parse import quote

import httpx
import msgspec

from participant_sdk._base.errors import Declined, InvalidRequest
from participant_sdk._base.values import codec
from participant_sdk._participant.participant import Participant
from participant_sdk.integrations import _sending

__all__ = ["offer_endpoint"]

_MAX_ANSWER_BYTES = 64 * 1024
_FIXED_HOST = re.compile(r"https?://[^/?#{}\\]+([/?]|\Z)")
# Escaping does not tame "", "." and "..", which would lead to another path.
_Field = Annotated[str, msgspec.Meta(pattern="[^.]", max_length=1000)] | int


def offer_endpoint(
    participant: Participant,
    name: str,
    http: httpx.AsyncClient,
    url: str,
    *,
    method: str = "POST",
    undo_url: str | None = None,
    undo_method: str = "POST",
    declined: Collection[int] = (400, 402, 422),
) -> None:
    """Declares the method `name`, which sends its argument `body` as JSON, and returns the answer.

    Each `{field}` in the URL's path or query is a further argument. With an `undo_url` it also
    declares the compensation, `undo_NAME`; without one, the step cannot be undone. `declined` are
    the statuses by which the endpoint says that no request with this key has had an effect.
    """
    undo_name = f"undo_{name}"
    fields = _fields_of(url, name) | _fields_of(undo_url or url, name)
    parameters = [Parameter(f, Parameter.KEYWORD_ONLY, annotation=_Field) for f in sorted(fields)]
    parameters.append(Parameter("body", Parameter.KEYWORD_ONLY, default=None))

    async def send(title: str, verb: str, template: str, arguments: dict[str, Any]) -> bytes:
        step = _sending.required_step(title)
        headers = {"Idempotency-Key": step.idempotency_key}
        if step.undoes:
            headers["Undoes-Idempotency-Key"] = step.undoes.idempotency_key
        target = template.format_map({f: quote(str(arguments[f]), safe="") for f in fields})
        body, whom = arguments.get("body"), f'The endpoint of "{title}"'
        with _sending.confirmed_by(whom):
            # A client's own params would replace the URL's query.
            params = httpx.URL(target).params if http.params else None
            async with http.stream(
                verb, target, params=params, json=body, headers=headers, follow_redirects=False
            ) as response:
                if response.is_success:
                    return await _read(response)
        kind = Declined if response.status_code in declined else _sending.NotConfirmed
        raise kind(f"{whom} answered {response.status_code}.")

    async def do(**arguments: Any) -> Any:
        answer = await send(name, method, url, arguments)
        try:
            codec.encode(result := msgspec.json.decode(answer), "The answer")
        except (ValueError, RecursionError, InvalidRequest):
            # The call has happened, whatever the answer looks like.
            return None
        return result

    async def undo(**arguments: Any) -> None:
        await send(undo_name, undo_method, undo_url or "", arguments)

    for function in (do, undo):
        _sending.set_parameters(function, parameters)
    participant.method(name=name, external=True, compensate=undo_name if undo_url else None)(do)
    if undo_url:
        participant.method(name=undo_name, external=True)(undo)


def _fields_of(url: str, name: str) -> set[str]:
    # The errors do not quote the URL, which may hold a secret.
    if not _FIXED_HOST.match(url):
        raise ValueError(
            f'A URL of "{name}" must start with http:// or https:// and a fixed host. '
            "Only its path and query may have a {field}."
        )
    fields = set()
    for _, field, form, conversion in string.Formatter().parse(url):
        if field is not None:
            if not field.isidentifier() or field == "body" or form or conversion:
                raise ValueError(f'A {{field}} in a URL of "{name}" must be a name, and not body.')
            fields.add(field)
    return fields


async def _read(response: httpx.Response) -> bytes:
    """Nothing, if it is too long to keep."""
    answer = bytearray()
    async for chunk in response.aiter_bytes():
        answer += chunk
        if len(answer) > _MAX_ANSWER_BYTES:
            return b""
    return bytes(answer)
