"""What a caller shows the coordinator, and how it checks the coordinator in turn."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import grpc

from txcoord.wire import pem
from txcoord.wire.addresses import is_loopback, split_address

VARIABLES = (
    "TXCOORD_ADDRESS",
    "TXCOORD_TOKEN",
    "TXCOORD_TOKEN_FILE",
    "TXCOORD_TLS",
    "TXCOORD_CA_FILE",
    "TXCOORD_CERT_FILE",
    "TXCOORD_KEY_FILE",
    "TXCOORD_SERVER_NAME",
)

_SWITCH = dict.fromkeys(("on", "true", "yes", "1"), True) | dict.fromkeys(
    ("off", "false", "no", "0"), False
)
_FITS_A_HEADER = re.compile(r"[!-~]{1,1024}").fullmatch


@dataclass(frozen=True, kw_only=True)
class Tls:
    """TLS settings. Each defaults to its variable: `ca_file` to TXCOORD_CA_FILE, and so on."""

    #: The authorities that may vouch for the coordinator. Without it, the public ones.
    ca_file: pem.File | None = None
    #: This process's own certificate and key, for mutual TLS.
    cert_file: pem.File | None = None
    key_file: pem.File | None = None
    #: The name to expect in the coordinator's certificate, if it is not the address's host.
    server_name: str | None = None


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


class Credentials:
    """Files are read for each connection, so new ones need no restart. Raises ValueError."""

    def __init__(self, token: pem.File | None = None, tls: Tls | bool | None = None) -> None:
        self._token = _token_from_variables() if token is None else token
        given = tls if isinstance(tls, Tls) else Tls()
        self._tls = Tls(
            ca_file=given.ca_file or _variable("TXCOORD_CA_FILE"),
            cert_file=given.cert_file or _variable("TXCOORD_CERT_FILE"),
            key_file=given.key_file or _variable("TXCOORD_KEY_FILE"),
            server_name=given.server_name or _variable("TXCOORD_SERVER_NAME"),
        )
        # None leaves it to the address.
        self._uses_tls = _switch(tls, self._tls != Tls())
        self.metadata()
        if self._uses_tls:
            self._channel_credentials()

    def metadata(self) -> tuple[tuple[str, str], ...]:
        if not self._token:
            return ()
        if isinstance(self._token, str):
            text, source = self._token, "The token"
        else:
            text = pem.read_file(self._token, "token file").decode("utf-8-sig", "replace")
            source = f"The token file {self._token}"
        # gRPC's own complaint would quote it.
        if not _FITS_A_HEADER(text.strip()):
            raise ValueError(f"{source} must hold one word, as `txcoord token create` prints it.")
        return (("authorization", f"Bearer {text.strip()}"),)

    def uses_tls(self, address: str) -> bool:
        """A token leaves the machine in plaintext only if that was asked for."""
        if self._uses_tls is None:
            return not is_loopback(split_address(address)[0])
        return self._uses_tls

    def channel(self, address: str, options: tuple[tuple[str, object], ...]) -> grpc.aio.Channel:
        if not self.uses_tls(address):
            return grpc.aio.insecure_channel(address, options)
        if name := self._tls.server_name:
            options = (*options, ("grpc.ssl_target_name_override", name))
        return grpc.aio.secure_channel(address, self._channel_credentials(), options)

    def _channel_credentials(self) -> grpc.ChannelCredentials:
        tls = self._tls
        authorities = pem.read_authorities(tls.ca_file) if tls.ca_file else None
        if tls.cert_file and tls.key_file:
            key, chain, _ = pem.read_pair(tls.cert_file, tls.key_file)
            return grpc.ssl_channel_credentials(authorities, key, chain)
        if tls.cert_file or tls.key_file:
            raise ValueError("Mutual TLS needs both a certificate file and a key file.")
        return grpc.ssl_channel_credentials(authorities)


def _token_from_variables() -> pem.File | None:
    text, path = _variable("TXCOORD_TOKEN"), _variable("TXCOORD_TOKEN_FILE")
    if text and path:
        raise ValueError("TXCOORD_TOKEN and TXCOORD_TOKEN_FILE are both set. Keep one.")
    return Path(path) if path else text


def _switch(tls: Tls | bool | None, has_settings: bool) -> bool | None:
    if tls is not None:
        if not isinstance(tls, Tls | bool):
            raise ValueError(f"tls must be True, False or a Tls, not {type(tls).__name__}.")
        return tls is not False
    word = _variable("TXCOORD_TLS")
    if word is None:
        return has_settings or None
    if word.lower() not in _SWITCH:
        raise ValueError(f"TXCOORD_TLS must be on or off, not {word!r}.")
    return _SWITCH[word.lower()]
