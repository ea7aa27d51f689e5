"""A throwaway Azurite, which is Microsoft's emulator of Azure Table Storage."""

import base64
import fcntl
import os
import signal
import subprocess
from pathlib import Path
from typing import Any, ClassVar

from azure.core.exceptions import ServiceRequestError
from azure.data.tables import TableServiceClient
from azure.data.tables.aio import TableClient

from throwaway.server import ServerFailed, Service

_PACKAGE = Path(__file__).parent / "npm"
_MAIN = _PACKAGE / "node_modules/azurite/dist/src/table/main.js"
# npm writes this last.
_INSTALLED = _PACKAGE / "node_modules/.package-lock.json"


class Azurite(Service):
    """It keeps its tables in memory, so kill its clients and not it."""

    programs = ("npm", "node")
    package = "npm"
    scheme = "azurite"
    user = "throwaway"
    _defaults: ClassVar[dict[str, object]] = {}
    _connection_error = ServiceRequestError
    _clean_stop = _quick_stop = signal.SIGTERM

    @staticmethod
    def install() -> None:
        """Fetches the pinned packages, unless they are there. Raises ServerFailed."""
        with (_PACKAGE / "package.json").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if _INSTALLED.exists():
                return
            flags = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
            command = ["npm", "ci", *flags, "--fetch-retries=0"]
            npm = subprocess.run(command, cwd=_PACKAGE, capture_output=True, text=True)
        if npm.returncode:
            raise ServerFailed(
                f"Cannot install Azurite. Try: npm ci --ignore-scripts, in {_PACKAGE}\n{npm.stderr}"
            )

    @property
    def key(self) -> str:
        return base64.b64encode(self.password.encode()).decode()

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}/{self.user}"

    @property
    def connection_string(self) -> str:
        return f"AccountName={self.user};AccountKey={self.key};TableEndpoint={self.endpoint}"

    def client(self, table: str, **options: Any) -> TableClient:
        """An async client. Use it in `async with`."""
        return TableClient.from_connection_string(self.connection_string, table, **options)

    def _log_in(self) -> None:
        with TableServiceClient.from_connection_string(
            self.connection_string, retry_total=0
        ) as service:
            list(service.list_tables())

    def _prepare_install(self) -> list[str]:
        self.install()
        # It runs as the folder's owner, who must be able to read the checkout.
        os.chown(self.folder, os.geteuid(), os.getegid())
        return ["true"]

    def _command(self) -> list[str]:
        address = ["--tableHost", "127.0.0.1", "--tablePort", str(self.port)]
        flags = ["--disableTelemetry", "--inMemoryPersistence", "--silent"]
        accounts = f"AZURITE_ACCOUNTS={self.user}:{self.key}"
        return ["env", accounts, "node", str(_MAIN), *address, *flags]
