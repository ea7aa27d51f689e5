"""One blocking connection to a participant's database, on the driver that its URL names."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import click

from participant_sdk.sql._base.connection import Reserved, Rows, SqlConnection
from participant_sdk.sql._dialects.dialect import Dialect
from participant_sdk.sql._dialects.ledger import Ledger
from participant_sdk.sql._dialects.mysql import Mysql
from participant_sdk.sql._dialects.mysql_session import backquote
from participant_sdk.sql._dialects.postgresql import Postgresql
from participant_sdk.sql._resource.explaining import Explainer
from txcoord.storage.database_url import describe_error, without_password

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from participant_sdk.sql import Postgres, SQLAlchemy

P = ParamSpec("P")
T = TypeVar("T")

_URL = re.compile(r"(postgres(?:ql)?|mysql|mariadb)(?:\+(\w+))?://(.*)", re.IGNORECASE | re.DOTALL)
_CONNECT_TIMEOUT_S = 10
# There may be a pooler in between, so no driver keeps a statement prepared.
_ASYNCPG: dict[str, Any] = {"timeout": _CONNECT_TIMEOUT_S, "statement_cache_size": 0}
_CONNECT_ARGS: dict[str, dict[str, Any]] = {
    "asyncpg": {
        **_ASYNCPG,
        "prepared_statement_cache_size": 0,
        "prepared_statement_name_func": lambda: "",
    },
    "psycopg": {"connect_timeout": _CONNECT_TIMEOUT_S, "prepare_threshold": None},
    # A blocking driver cannot be cancelled, so it has to give up on a silent server by itself.
    "pymysql": {"connect_timeout": _CONNECT_TIMEOUT_S, "read_timeout": _CONNECT_TIMEOUT_S},
}


class DatabaseFailed(Exception):
    """Neither `cause` nor `advice` holds the password."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause
        self.advice = advice


class Database(contextlib.AbstractContextManager["Database"]):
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

    def __exit__(self, *_: object) -> None:
        with self._runner:
            self.hang_up()

    def hang_up(self) -> None:
        """The next use connects again."""
        reserved, self._reserved = self._reserved, None
        if reserved is not None:
            self._runner.run(reserved.close())

    def rows(self, sql: str) -> Rows:
        return self.do(lambda connection: connection.rows(sql))

    def run(self, sql: str) -> None:
        self.do(lambda connection: connection.run(sql))

    def role(self) -> str:
        """Quoted for a GRANT."""
        if self.dialect.name == "postgresql":
            return str(self.rows("select quote_ident(current_user)")[0][0])
        [(account,)] = self.rows("select current_user()")
        return "@".join(map(backquote, account.rsplit("@", 1)))

    def do(
        self,
        action: Callable[Concatenate[SqlConnection, P], Awaitable[T]],
        *args: P.args,
        **kw: P.kwargs,
    ) -> T:
        """Runs a method of the ledger or the dialect. Raises DatabaseFailed."""

        async def run() -> T:
            async with self.connection() as connection:
                return await action(connection, *args, **kw)

        return self.wait(run())

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Raises DatabaseFailed."""
        try:
            return self._runner.run(coroutine)
        except Exception as error:
            raise self._failure(error) from None

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[SqlConnection]:
        if self._reserved is None:
            self._reserved = Reserved(self.new_resource()._new_pool(), self.dialect.set_up)
        async with self._reserved.connection() as connection:
            self._has_connected = True
            yield connection

    def new_resource(self) -> "Postgres | SQLAlchemy":
        """What an application makes of this URL."""
        if not self._driver:
            from participant_sdk.sql._postgres.resource import Postgres

            return Postgres(self._url, **_ASYNCPG)
        from sqlalchemy.ext.asyncio import AsyncEngine

        from participant_sdk.sql import SQLAlchemy

        engine = self._new_engine()
        return SQLAlchemy(AsyncEngine(engine) if engine.dialect.is_async else engine)

    def _new_engine(self) -> "Engine":
        import sqlalchemy

        url = sqlalchemy.make_url(self._url)
        wanted = _CONNECT_ARGS.get(self._driver, {"connect_timeout": _CONNECT_TIMEOUT_S})
        arguments = {name: value for name, value in wanted.items() if name not in url.query}
        return sqlalchemy.create_engine(url, connect_args=arguments)

    def _failure(self, error: Exception) -> DatabaseFailed:
        # SQLAlchemy wraps the driver's error, which has the code.
        error = getattr(error, "orig", None) or error
        cause = " ".join(describe_error(error, self._url).split()).rstrip(".") + "."
        explainer = Explainer("", self._url, self.dialect)
        advice = explainer.way_out(error, connecting=not self._has_connected)
        if isinstance(error, TimeoutError):
            cause = "No answer came in time."
        if isinstance(error, ModuleNotFoundError):
            extra = "mariadb" if self.dialect.name == "mysql" else "postgres"
            advice = f'In the txcoord folder, run: pip install ".[{extra}]"'
            if self._driver not in ("", "pymysql", "asyncmy"):
                advice += f", and take +{self._driver} out of the URL."
        return DatabaseFailed(cause, advice)
