"""A stored format is its numbered migrations. The first creates it, and none is ever edited."""

from dataclasses import dataclass


class Unusable(Exception):
    """What is stored cannot be used, and trying again will not help."""


@dataclass(frozen=True)
class Format:
    # Migration n is SQL that turns version n - 1 into version n.
    migrations: tuple[str, ...]

    @property
    def version(self) -> int:
        return len(self.migrations)

    def pending(self, found: int | None, subject: str) -> str:
        """The SQL that is still to run. `found` is None if nothing is stored. Raises Unusable."""
        if found is not None and not 1 <= found <= self.version:
            raise Unusable(
                f"{subject} has format {found}, and this release reads format {self.version}. "
                f"Use a txcoord that knows format version {found}."
            )
        # A migration may be empty, or end in a comment, and must still raise the version.
        return "".join(sql.removesuffix("\n") + "\n" for sql in self.migrations[found:])
