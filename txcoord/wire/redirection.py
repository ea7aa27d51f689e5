"""Lets a test run send this process's connections to a coordinator of its own."""

from dataclasses import dataclass

NOWHERE = "the tests' coordinator"


@dataclass
class Redirection:
    is_on: bool = False
    # Empty while the tests have no coordinator. Nothing is dialled then.
    address: str = ""
    # The developer's own. Until it is known, modules are being imported, and no address is spared.
    usual_address: str | None = None
    # What was dialled before it was turned on.
    escaped: str = ""

    def spares(self, address: str) -> bool:
        """Whether a new dialer is for some other coordinator that a test has started."""
        if self.usual_address is None:
            return False
        return _spell(address) not in map(_spell, (self.usual_address, self.address))


def _spell(address: str) -> str:
    return address.replace("localhost:", "127.0.0.1:")


current = Redirection()
