"""What HTTP's methods and statuses mean for a transaction, and how middleware answers."""

# These change nothing at the server.
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
# These mean "not done here: repeat it there".
REPEAT_ELSEWHERE = (307, 308)


def plain_text(text: str) -> tuple[list[tuple[bytes, bytes]], bytes]:
    """The headers and the body of a response."""
    body = f"{text}\n".encode()
    length = str(len(body)).encode()
    return [(b"content-type", b"text/plain; charset=utf-8"), (b"content-length", length)], body
