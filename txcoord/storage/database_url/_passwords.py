"""Shows a database URL, or an error about one, without its password.

URLs are not parsed here, since a mistyped one must not leak either. Where it is unclear how far
a password reaches, too much is hidden.
"""

import re
from urllib.parse import unquote, unquote_plus

_HIDDEN = "***"

_SCHEME = re.compile(r"\s*[\w+.-]+:/+")
# A value runs to the next parameter, so a raw "&" or space inside it is covered.
_PARAMETER = re.compile(r"(?:^|(?<=[?&;\s]))(?=([\w%]+)\s*=\s*(.*?)(?:&\w+=|\Z))", re.DOTALL)
_SECRET_NAME = re.compile(r"pass|pwd|secret|token|scram", re.IGNORECASE)
_DELIMITERS = re.compile(r"[\s:/?#@&=,\[\]']+")


def without_password(url: str) -> str:
    """`postgresql://ida:***@db/shop` for `postgresql://ida:secret@db/shop`."""
    shown, position = "", 0
    for start, end in sorted(_secret_spans(url)):
        if start >= position:
            shown += url[position:start] + _HIDDEN
        position = max(position, end)
    shown += url[position:]
    return "".join(c if c.isprintable() else "?" for c in shown.strip())


def describe_error(error: BaseException | str, url: str) -> str:
    """A driver's message without the URL's password. Raise your own error `from None`."""
    text = str(error) or type(error).__name__
    secrets = {url[start:end] for start, end in _secret_spans(url)}
    # A driver that splits an unescaped password at the wrong place quotes a piece of it.
    secrets |= {piece for secret in secrets for piece in _DELIMITERS.split(secret)}
    forms = {
        form
        for secret in secrets
        for form in (secret, unquote(secret), unquote_plus(secret), repr(secret)[1:-1])
        if form.strip()
    }
    if not forms:
        return text
    # Whole words only: blanking a password such as "a" inside other words would spell it out.
    choices = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
    return re.sub(rf"(?<![^\W_])(?:{choices})(?![^\W_])", _HIDDEN, text)


def _secret_spans(url: str) -> list[tuple[int, int]]:
    spans = [
        match.span(2)
        for match in _PARAMETER.finditer(url)
        if _SECRET_NAME.search(unquote(match[1])) and match[1] != "passfile"
    ]
    scheme = _SCHEME.match(url)
    colon = url.find(":", scheme.end() if scheme else 0)
    last_at = url.rfind("@")
    if 0 <= colon < last_at:
        spans.append((colon + 1, last_at))
    return spans
