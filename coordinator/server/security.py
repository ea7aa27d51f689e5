"""How the daemon is protected, and the least that each kind of address needs."""

from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path

from coordinator.core import Token
from coordinator.server.certificates import Certificates
from txcoord.wire.addresses import is_loopback, split_address


class Auth(StrEnum):
    """When a caller needs a token. One that is presented is always checked."""

    # Off loopback, or once the log holds a token.
    AUTO = auto()
    REQUIRED = auto()
    # For the time in which tokens are handed out. Loopback only.
    OPTIONAL = auto()


@dataclass(frozen=True)
class Security:
    auth: Auth = Auth.AUTO
    certificates: Certificates | None = None
    allow_plaintext: bool = False
    # Names besides loopback's own under which HTTP on loopback may be asked for.
    http_hosts: tuple[str, ...] = ()
    # Where `txcoord token bootstrap` leaves a new admin token's hash.
    bootstrap_folder: Path | None = None
    # For a log that has no token yet.
    first_admin: Token | None = None

    def auth_at(self, addresses: dict[str, str | None], *, dev: bool) -> Auth:
        """What holds for these addresses, by option. Raises ValueError if they are unsafe."""
        auth = self.auth
        for option, address in addresses.items():
            if address is None or is_loopback(split_address(address)[0]):
                continue
            where = f"{option} {address} is not loopback"
            if dev:
                raise ValueError(f"{where}, and --dev is for loopback only.")
            if self.auth is Auth.OPTIONAL:
                raise ValueError(f"{where}, so tokens cannot be optional. Drop --auth optional.")
            if self.certificates is None and not self.allow_plaintext:
                raise ValueError(
                    f"{where}, so it needs TLS. Give --tls-cert and --tls-key, or "
                    "--allow-plaintext if something else encrypts the network."
                )
            auth = Auth.REQUIRED
        return auth
