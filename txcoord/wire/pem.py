"""Reads certificates and keys. gRPC takes any bytes, and fails later without saying why."""

import base64
import os
import re
import ssl
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

File = str | os.PathLike[str]

_CERTIFICATE = re.compile(rb"-----BEGIN [A-Z0-9 ]*CERTIFICATE-----(.*?)-----END", re.DOTALL)
_SEQUENCE = 0x30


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


def read_dates(chain: bytes) -> tuple[float, float]:
    """From when and until when the first certificate is valid. Raises ValueError.

    The `ssl` module tells this only of a peer's certificate, or of an authority's.
    """
    body, *_ = _CERTIFICATE.findall(chain)
    (_, certificate), *_ = _elements(base64.b64decode(body))
    (_, signed), *_ = _elements(certificate)
    _algorithm, _issuer, dates, *_ = (part for tag, part in _elements(signed) if tag == _SEQUENCE)
    start_s, end_s = (_read_time(text.decode()) for _, text in _elements(dates))
    return start_s, end_s


def _elements(der: bytes) -> Iterator[tuple[int, bytes]]:
    """Each one's tag and content."""
    while der:
        tag, length, der = der[0], der[1], der[2:]
        if (digits := length - 0x80) > 0:
            length, der = int.from_bytes(der[:digits]), der[digits:]
        yield tag, der[:length]
        der = der[length:]


def _read_time(text: str) -> float:
    # Years from 1950 to 2049 have two digits.
    if len(text) == len("YYMMDDHHMMSSZ"):
        text = ("20" if text < "50" else "19") + text
    return datetime.strptime(text, "%Y%m%d%H%M%S%z").timestamp()
