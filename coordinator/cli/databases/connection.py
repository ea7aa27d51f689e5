"""One blocking connection to a participant's database, on the driver that its URL names."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Concatenate, ParamSpec, Self, TypeVar

import click

from participant_sdk.sql.dialect import Dialect
from participant_sdk.sql.ledger import Ledger
from participant_sdk.sql.lines import Line, Pool, Reserved, Rows
from participant_sdk.sql.mysql import Mysql
from participant_sdk.sql.postgresql import Postgresql
from txcoord.database_url import describe_error, without_password

P = ParamSpec("P")
T = TypeVar("T")

_URL = re.compile(r"(postgres(?:ql)?|mysql|mariadb)(?:\+(\w+))?://(.*)", re.IGNORECASE | re.DOTALL)
_CONNECT_TIMEOUT_S = 10


class DatabaseFailed(Exception):
    """Neither `cause` nor `advice` holds the password."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause
        self.advice = advice


class Database:
    def __init__(self, url: str) -> None:
        self.title = without_password(url)
        if not (match := _URL.fullmatch(url.strip())):
            raise click.BadParameter(
                f"it must start with postgresql://, mysql:// or mariadb://, unlike {self.title}",
                param_hint="URL",
            )
        is_postgres = match[1].lower().startswith("postgres")
        self.dialect: Dialect = Postgresql() if is_postgres else Mysql()
        self.ledger = Ledger(self.dialect)
        self._driver = (match[2] or ("" if is_postgres else "pymysql")).lower()
        self._url = f"{self.dialect.name}{self._driver and '+'}{self._driver}://{match[3]}"
        self._runner = asyncio.Runner()
        self._reserved: Reserved | None = None
        self._has_connected = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._runner:
            if self._reserved is not None:
                self._runner.run(self._reserved.close())

    def rows(self, sql: str) -> Rows:
        return self.do(lambda line: line.rows(sql))

    def do(
        self, action: Callable[Concatenate[Line, P], Awaitable[T]], *args: P.args, **kw: P.kwargs
    ) -> T:
        """Runs a method of the ledger or the dialect. Raises DatabaseFailed."""

        async def run() -> T:
            self._reserved = self._reserved or Reserved(self._new_pool(), self.dialect.set_up)
            async with self._reserved.line() as line:
                self._has_connected = True
                return await action(line, *args, **kw)

        try:
            return self._runner.run(run())
        except Exception as error:
            raise self._failure(error) from None

    def _new_pool(self) -> Pool:
        if not self._driver:
            import asyncpg

            from participant_sdk.sql.asyncpg_lines import AsyncpgPool

            return AsyncpgPool(partial(asyncpg.connect, self._url, timeout=_CONNECT_TIMEOUT_S), 1)
        import sqlalchemy

        from participant_sdk.sql.engine_lines import EnginePool

        # A blocking driver cannot be cancelled, so it has to give up on a silent server by itself.
        limits = {"timeout" if self._driver == "asyncpg" else "connect_timeout": _CONNECT_TIMEOUT_S}
        if self._driver == "pymysql":
            limits["read_timeout"] = _CONNECT_TIMEOUT_S
        return EnginePool(sqlalchemy.create_engine(self._url, connect_args=limits))

    def _failure(self, error: Exception) -> DatabaseFailed:
        cause = " ".join(describe_error(error, self._url).split()).rstrip(".") + "."
        advice = self.dialect.advice(error)
        if isinstance(error, ModuleNotFoundError):
            extra = "mariadb" if self.dialect.name == "mysql" else "postgres"
            advice = f'In the txcoord folder, run: pip install ".[{extra}]"'
            if self._driver not in ("", "pymysql", "asyncmy"):
                advice += f", and take +{self._driver} out of the URL."
        elif not (advice or self._has_connected):
            advice = "Check the URL, and that the server runs and can be reached from here."
        return DatabaseFailed(cause, advice)
