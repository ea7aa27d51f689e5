"""The operation id that stands for an Idempotency-Key. The SDK makes it, and a search finds it."""

import hashlib


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hashed.update(b"%d:" % len(data))
        hashed.update(data)
    return hashed.hexdigest()


def operation_id(*parts: str | bytes) -> str:
    """For a key, the parts are the service, the caller and the key."""
    return f"http/{digest(*parts)}"
