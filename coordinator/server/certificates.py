"""The daemon's certificate, read again whenever its files change."""

import ssl
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import grpc
import structlog
from cryptography import x509

from txcoord.wire import pem

_SOON_S = 14 * 86_400


def spell_time(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%dT%H:%M:%SZ}"


class Validity(NamedTuple):
    """In Unix time."""

    start_s: float
    end_s: float

    @property
    def ends_soon(self) -> bool:
        """One that is made for a day is not late until its last hours."""
        return self.end_s - time.time() < min(_SOON_S, (self.end_s - self.start_s) / 5)

    def fault(self) -> str:
        if (now_s := time.time()) > self.end_s:
            return f"It expired at {spell_time(self.end_s)}."
        return f"It is not valid until {spell_time(self.start_s)}." if now_s < self.start_s else ""


class _Loaded(NamedTuple):
    for_grpc: grpc.ServerCertificateConfiguration
    for_http: ssl.SSLContext
    validity: Validity


class Certificates:
    """Each handshake looks at the files. Raises ValueError if they are unusable at the start."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None = None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        # gRPC asks from threads of its own.
        self._lock = threading.Lock()
        self._seen = self._look()
        # The newest that could be read. It waits while it is not valid, and the one in use is.
        self._offered = self._loaded = self._load()
        self._complain()

    def validity(self) -> Validity:
        return self.refresh().validity

    def grpc_credentials(self) -> grpc.ServerCredentials:
        in_use = self._loaded

        def fetch() -> grpc.ServerCertificateConfiguration | None:
            nonlocal in_use
            before, in_use = in_use, self.refresh()
            return None if in_use is before else in_use.for_grpc

        return grpc.dynamic_ssl_server_credentials(
            in_use.for_grpc,
            fetch,  # type: ignore[arg-type]  # None keeps the certificate that is in use
            require_client_authentication=self._client_ca is not None,
        )

    def http_context(self) -> ssl.SSLContext:
        """Asks for no client certificate, which browsers and probes would lack."""

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self.refresh().for_http

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose
        return context

    def refresh(self) -> _Loaded:
        with self._lock:
            if (seen := self._look()) != self._seen:
                self._seen = seen
                try:
                    self._offered = self._load()
                except ValueError as error:
                    structlog.get_logger().error("kept the old certificate", cause=str(error))
                else:
                    self._complain()
            if self._offered is not self._loaded and not self._is_held_back():
                self._loaded = self._offered
                expires = spell_time(self._loaded.validity.end_s)
                logger = structlog.get_logger()
                logger.info("certificate reloaded", path=str(self._cert), expires=expires)
            return self._loaded

    def _is_held_back(self) -> bool:
        return bool(self._offered.validity.fault()) and not self._loaded.validity.fault()

    def _complain(self) -> None:
        """It starts even so, since it can then take up a renewed one by itself."""
        if fault := self._offered.validity.fault():
            event = "kept the old certificate" if self._is_held_back() else "invalid certificate"
            structlog.get_logger().error(event, path=str(self._cert), cause=fault)

    def _look(self) -> object:
        try:
            return [pem.read_file(p, "file") for p in (self._cert, self._key, self._client_ca) if p]
        except ValueError as error:
            return str(error)

    def _load(self) -> _Loaded:
        key, chain, context = pem.read_pair(self._cert, self._key)
        authorities = pem.read_authorities(self._client_ca) if self._client_ca else None
        for_grpc = grpc.ssl_server_certificate_configuration([(key, chain)], authorities)
        try:
            own = x509.load_pem_x509_certificate(chain)
        except (ValueError, x509.InvalidVersion):
            raise ValueError(
                f"Cannot read the dates of the certificate {self._cert}. "
                'It must follow RFC 5280, and start with "BEGIN CERTIFICATE".'
            ) from None
        start, end = own.not_valid_before_utc, own.not_valid_after_utc
        return _Loaded(for_grpc, context, Validity(start.timestamp(), end.timestamp()))
