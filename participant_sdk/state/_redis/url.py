"""Reads a redis:// or rediss:// URL. No error quotes it, since a mistyped one must not leak."""

import os
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_FORM = (
    "A Redis URL looks like redis://user:password@host:6379/0. Percent-encode any of /?#@[]% in "
    "the password, and write :password@ if there is no user."
)


class RedisUrl(NamedTuple):
    # With no user, password or options.
    title: str
    uses_tls: bool
    # For redis-py's connection.
    keywords: dict[str, Any]
    # The user answers for the settings that the server hides.
    is_vouched_for: bool

    def __repr__(self) -> str:
        return self.title


def parse(url: str) -> RedisUrl:
    """Raises ValueError."""
    try:
        parts = urlsplit(url.strip())
        port, database = parts.port or 6379, int(parts.path.strip("/") or 0)
    except ValueError:
        raise ValueError(_FORM) from None
    has_stray_piece = "@" in parts.query or parts.fragment or "=" in (parts.hostname or "")
    if not parts.hostname or has_stray_piece or (parts.username and parts.password is None):
        raise ValueError(_FORM)
    uses_tls = parts.scheme == "rediss"
    options: dict[str, Any] = dict(parse_qsl(parts.query, keep_blank_values=True))
    is_vouched_for = options.get("durable") == "yes" and bool(options.pop("durable"))
    if options.keys() - set(_FILES if uses_tls else ()):
        raise ValueError(
            f"A Redis URL takes no option but durable=yes, and with rediss:// {', '.join(_FILES)}."
        )
    for name, path in options.items():
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise ValueError(f"The file in the Redis URL's {name} cannot be read.")
    if uses_tls:
        # Older versions of redis-py do not check it by default.
        options["ssl_check_hostname"] = True
    keywords = options | {
        "host": parts.hostname,
        "port": port,
        "db": database,
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
    }
    title = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{database}"
    return RedisUrl(title, uses_tls, keywords, is_vouched_for)
