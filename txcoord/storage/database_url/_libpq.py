"""Connects with asyncpg to a URL that was written for libpq, as hosted providers' URLs are.

asyncpg knows only some of libpq's options, and sends the rest to the server as settings.
"""

import socket
import ssl
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote_plus

if TYPE_CHECKING:
    import asyncpg

# These change nothing here. Text is always exchanged as UTF-8, and only the primary is of use.
_IDLE = ("client_encoding", "load_balance_hosts", "max_protocol_version", "sslcompression")
# What asyncpg cannot do, with the values that do not ask for it.
_LACKING = {
    "channel_binding": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "hostaddr": (),
    "min_protocol_version": ("3.0",),
    "oauth_client_id": (),
    "oauth_client_secret": (),
    "oauth_issuer": (),
    "oauth_scope": (),
    "replication": ("0", "false", "no", "off"),
    "require_auth": (),
    "requirepeer": (),
    "requiressl": ("0",),
    "scram_client_key": (),
    "scram_server_key": (),
    "sslcertmode": ("allow",),
    "sslcrldir": (),
    "sslkeylogfile": (),
    "sslsni": ("1",),
}
_VERIFY = "authenticate the server with sslmode=verify-full and sslrootcert"
_INSTEAD = {
    "channel_binding": _VERIFY,
    "gssencmode": _VERIFY,
    "hostaddr": "give the address as the host",
    "require_auth": _VERIFY,
    "requiressl": "use sslmode=require",
    "sslcrldir": "use sslcrl",
}
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")


class UnusableOption(ValueError):
    """An option of the URL cannot be followed. The text names it, and the way out."""


async def connect_asyncpg(url: str, **keywords: Any) -> "asyncpg.Connection[asyncpg.Record]":
    """As `asyncpg.connect`, but each of libpq's options works or raises UnusableOption.

    The URL's connect_timeout replaces `timeout`.
    """
    import asyncpg

    address, _, query = url.partition("?")
    # Values stay encoded, so that asyncpg reads them just as they were written.
    pairs = (piece.partition("=") for piece in query.split("&") if piece)
    options = {name: value for name, equals, value in pairs if value or not equals}
    _drop_what_asyncpg_lacks(options)
    _translate(options)
    if timeout_s := _take_number(options, "connect_timeout"):
        keywords["timeout"] = timeout_s
    tuning = {
        name: _take_number(options, name)
        for name in ("keepalives", *_TCP_OPTIONS)
        if name in options
    }
    # asyncpg refuses a name with no "=", which may be a piece of an unescaped password.
    query = "&".join(f"{name}={value}" if value else name for name, value in options.items())
    try:
        connection: asyncpg.Connection[asyncpg.Record] = await asyncpg.connect(
            f"{address}?{query}" if query else address, **keywords
        )
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        _check_files(options)
        raise
    try:
        if tuning:
            _tune(connection._transport.get_extra_info("socket"), tuning)  # type: ignore[attr-defined]
    except BaseException:
        connection.terminate()
        raise
    return connection


def _drop_what_asyncpg_lacks(options: dict[str, str]) -> None:
    for name in _IDLE:
        options.pop(name, None)
    for name, harmless in _LACKING.items():
        if name in options and options.pop(name) not in harmless:
            instead = f", and {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise UnusableOption(
                f"asyncpg cannot do what the URL's {name} asks. Take it out{instead}."
            )


def _translate(options: dict[str, str]) -> None:
    if name := options.pop("fallback_application_name", ""):
        options.setdefault("application_name", name)
    # libpq takes ssl=true, and SQLAlchemy's URLs for asyncpg have the mode there.
    if mode := options.pop("ssl", ""):
        mode = "require" if mode == "true" else mode
        if options.setdefault("sslmode", mode) != mode:
            raise UnusableOption("the URL's ssl and sslmode differ. Keep only sslmode.")
    if options.get("sslrootcert") == "system":
        # Anyone can get a public authority's certificate for some other name.
        if options.setdefault("sslmode", "verify-full") != "verify-full":
            raise UnusableOption("sslrootcert=system needs sslmode=verify-full. Set that.")
        if (bundle := ssl.get_default_verify_paths().cafile) is None:
            raise UnusableOption(
                "sslrootcert=system found no file of trusted authorities. Install the system's "
                "ca-certificates, or name a file in sslrootcert or $SSL_CERT_FILE."
            )
        options["sslrootcert"] = quote(bundle)


def _take_number(options: dict[str, str], name: str) -> int:
    """Zero stands for the default."""
    try:
        return max(0, int(options.pop(name, "0")))
    except ValueError:
        raise UnusableOption(f"the URL's {name} must be a whole number.") from None


def _check_files(options: dict[str, str]) -> None:
    for name in filter(options.__contains__, _FILES):
        try:
            open(unquote_plus(options[name]), "rb").close()
        except OSError as error:
            raise UnusableOption(
                f"the file in the URL's {name} cannot be read ({error.strerror}). "
                "Give the full path of a file that this user may read."
            ) from None


def _tune(stream: socket.socket, tuning: dict[str, int]) -> None:
    if stream.family == socket.AF_UNIX:
        return
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, bool(tuning.get("keepalives", 1)))
    for name, constant in _TCP_OPTIONS.items():
        # As in libpq, one that this system lacks has no effect.
        if tuning.get(name) and hasattr(socket, constant):
            try:
                stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, constant), tuning[name])
            except (OSError, OverflowError, TypeError):
                raise UnusableOption(f"the URL's {name} is too large. Lower it.") from None
