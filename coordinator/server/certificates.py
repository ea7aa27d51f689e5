"""The daemon's certificate, read again whenever its files change."""

import ssl
import threading
from pathlib import Path
from typing import NamedTuple

import grpc
import structlog

from txcoord.wire import pem


class _Loaded(NamedTuple):
    for_grpc: grpc.ServerCertificateConfiguration
    for_http: ssl.SSLContext


class Certificates:
    """Each handshake looks at the files. Raises ValueError if they are unusable at the start."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None = None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        # gRPC asks from threads of its own.
        self._lock = threading.Lock()
        self._seen = self._look()
        self._loaded = self._load()

    def grpc_credentials(self) -> grpc.ServerCredentials:
        in_use = self._loaded

        def fetch() -> grpc.ServerCertificateConfiguration | None:
            nonlocal in_use
            before, in_use = in_use, self._current()
            return None if in_use is before else in_use.for_grpc

        return grpc.dynamic_ssl_server_credentials(
            in_use.for_grpc,
            fetch,  # type: ignore[arg-type]  # None keeps the certificate that is in use
            require_client_authentication=self._client_ca is not None,
        )

    def http_context(self) -> ssl.SSLContext:
        """Asks for no client certificate, which browsers and probes would lack."""

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self._current().for_http

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose
        return context

    def _current(self) -> _Loaded:
        with self._lock:
            if (seen := self._look()) != self._seen:
                self._seen = seen
                try:
                    self._loaded = self._load()
                except ValueError as error:
                    structlog.get_logger().error("kept the old certificate", cause=str(error))
                else:
                    structlog.get_logger().info("certificate reloaded", path=str(self._cert))
            return self._loaded

    def _look(self) -> object:
        try:
            return [pem.read_file(p, "file") for p in (self._cert, self._key, self._client_ca) if p]
        except ValueError as error:
            return str(error)

    def _load(self) -> _Loaded:
        key, chain, context = pem.read_pair(self._cert, self._key)
        authorities = pem.read_authorities(self._client_ca) if self._client_ca else None
        return _Loaded(
            grpc.ssl_server_certificate_configuration([(key, chain)], authorities), context
        )
