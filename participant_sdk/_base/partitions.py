"""One name, spread over a fixed number of participants."""

import hashlib
from dataclasses import dataclass, field

from participant_sdk._base.errors import InvalidRequest
from participant_sdk._base.values import codec
from txcoord.wire.partitions import MAX_PARTITIONS, Layout


@dataclass(frozen=True)
class Partitions:
    """The participants "bank/0-of-8" to "bank/7-of-8", for `Partitions("bank", 8)`."""

    name: str
    count: int
    #: Each partition's participant name, in order.
    names: tuple[str, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        codec.check_name(self.name, "participant name")
        if type(self.count) is not int or not 1 <= self.count <= MAX_PARTITIONS:
            raise InvalidRequest(
                f"The count of partitions is from 1 to {MAX_PARTITIONS:,}, not {self.count!r:.64}."
            )
        object.__setattr__(self, "names", tuple(Layout(self.name, self.count).names()))
        codec.check_name(self.names[-1], "participant name")

    def index(self, key: str) -> int:
        """The first four bytes of the SHA-256 of the key's UTF-8, big-endian, modulo the count."""
        if not isinstance(key, str):
            raise InvalidRequest(f"A partition's key is a string, not {type(key).__name__}.")
        try:
            digest = hashlib.sha256(key.encode()).digest()
        except UnicodeEncodeError:
            raise InvalidRequest(f"The key {key[:64]!r} is not valid Unicode.") from None
        return int.from_bytes(digest[:4]) % self.count

    def of(self, key: str) -> str:
        """The name of the participant that has the key."""
        return self.names[self.index(key)]
