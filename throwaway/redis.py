"""A throwaway Redis."""

import signal
from typing import Any, ClassVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from throwaway.server import Service


class RedisServer(Service):
    """Keywords are lines of redis.conf, with _ for -. By default it syncs every write."""

    programs = ("redis-server",)
    package = "redis-server"
    scheme = "redis"
    user = "default"
    _defaults: ClassVar[dict[str, object]] = {
        "appendonly": "yes",
        "appendfsync": "always",
        "save": '""',
    }
    _connection_error = redis.ConnectionError
    _clean_stop = signal.SIGTERM
    _quick_stop = signal.SIGKILL

    def __init__(self, **settings: object) -> None:
        super().__init__(**settings)
        self.password = str(settings.get("requirepass", self.password))

    def url(self, database: int = 0) -> str:
        return f"redis://:{self.password}@127.0.0.1:{self.port}/{database}"

    def command(self, *words: str | int) -> Any:
        """Runs one, on a new connection."""
        once = Retry(NoBackoff(), 0)
        with redis.Redis("127.0.0.1", self.port, password=self.password, retry=once) as client:
            return client.execute_command(*words)

    def _log_in(self) -> None:
        self.command("DBSIZE")

    def _prepare_install(self) -> list[str]:
        return ["true"]

    def _command(self) -> list[str]:
        settings = {"bind": "127.0.0.1", "port": self.port, "requirepass": self.password}
        lines = [f"{n.replace('_', '-')} {v}\n" for n, v in (settings | self.settings).items()]
        (self.folder / "redis.conf").write_text("".join(lines))
        return ["redis-server", "./redis.conf"]
