"""Turns a driver's errors into aborts and messages, none of which holds the password."""

import asyncio
import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from participant_sdk._base.errors import AbortReason, TransactionAborted, TransactionNotAllowed
from participant_sdk._base.logs import logger
from participant_sdk.sql._base import tables
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._dialects.dialect import Dialect, Unfit
from txcoord.storage.database_url import UnusableOption, describe_error, without_password

# One or two failures are a lost connection.
_FAILURES_BEFORE_WARNING = 3
_WARN_EVERY_S = 60.0
_MISSING_TABLE = re.compile(rf"({tables.STORES}|{tables.APPLIED})\W+does(n't| not) exist")


@dataclass(eq=False, repr=False)
class Explainer:
    _name: str
    _url: str
    _dialect: Dialect

    def transient_abort(
        self, branch: Branch, error: BaseException, read_only: bool
    ) -> TransactionAborted | TransactionNotAllowed | None:
        """What to raise for a refusal, or an error that the SQL is not to blame for."""
        if refusal := self._dialect.refusal(error):
            return TransactionNotAllowed(refusal)
        reason = self._dialect.reason(error)
        if reason is AbortReason.READ_ONLY_VIOLATED and not read_only:
            return None
        connection = branch.connection
        if reason is None and (branch.is_broken or (connection and connection.is_lost(error))):
            reason = AbortReason.RESOURCE_ERROR
        if reason is None:
            return None
        return TransactionAborted(reason, f'The database of "{self._name}": {self.advise(error)}')

    def describe(self, error: Exception, *, connecting: bool = False) -> str:
        text = f"{self.text(error)} {self.way_out(error, connecting=connecting)}".strip()
        return f'Participant "{self._name}" cannot use {without_password(self._url)}: {text}'

    def way_out(self, error: Exception, *, connecting: bool) -> str:
        advice = self._advice(error)
        if connecting and not (advice or isinstance(error, Unfit | UnusableOption)):
            return "Check the URL, and that the server runs and can be reached from here."
        return advice

    def advise(self, error: BaseException) -> str:
        return f"{self.text(error)} {self._advice(error)}".strip()

    def _advice(self, error: BaseException) -> str:
        if _MISSING_TABLE.search(str(error)):
            return tables.were_dropped(self._name)
        return self._dialect.advice(error)

    def text(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError) and not str(error):
            return "no answer came in time."
        text = describe_error(error, self._url).strip()
        return text if text.endswith((".", ";", "?")) else f"{text}."


@dataclass(eq=False)
class Chore:
    """Reports background work that keeps failing, since no caller would hear of it."""

    _purpose: str
    _explainer: Explainer
    _failures: int = 0
    _warned_s: float = -math.inf

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed(error)
            raise
        self._failures = 0

    def _failed(self, error: Exception) -> None:
        self._failures += 1
        now_s = asyncio.get_running_loop().time()
        if self._failures >= _FAILURES_BEFORE_WARNING and now_s >= self._warned_s + _WARN_EVERY_S:
            self._warned_s = now_s
            logger.warning(
                "Failed %d times in a row to %s. %s",
                self._failures,
                self._purpose,
                self._explainer.describe(error),
            )
