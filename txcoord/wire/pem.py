"""Reads certificates and keys. gRPC takes any bytes, and fails later without saying why."""

import os
import ssl
from pathlib import Path

File = str | os.PathLike[str]


def read_file(path: File, what: str) -> bytes:
    """Raises ValueError."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(1 << 20)
    except OSError as error:
        raise ValueError(f"Cannot read the {what} {path}: {error.strerror}.") from None


def read_authorities(path: File) -> bytes:
    """Raises ValueError."""
    data = read_file(path, "CA file")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(Path(path).expanduser())
    except OSError:
        raise ValueError(f"The CA file {path} holds no certificate in PEM form.") from None
    return data


def read_pair(cert: File, key: File) -> tuple[bytes, bytes, ssl.SSLContext]:
    """The key, its certificate chain, and a server's context with both. Raises ValueError."""
    pair = read_file(key, "key"), read_file(cert, "certificate")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would wait at the terminal for one.
        context.load_cert_chain(Path(cert).expanduser(), Path(key).expanduser(), password="")
    except OSError as error:
        if getattr(error, "reason", "") in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ValueError(f"The key {key} does not belong to the certificate {cert}.") from None
        raise ValueError(
            f"Cannot use the certificate {cert} with the key {key}. "
            "Both must be in PEM form, and the key must have no passphrase."
        ) from None
    if pair != (read_file(key, "key"), read_file(cert, "certificate")):
        raise ValueError(f"The certificate {cert} or its key changed while it was read.")
    return *pair, context
