"""Turns a driver's errors into aborts and messages, none of which holds the password."""

from participant_sdk._base.errors import AbortReason, TransactionAborted, TransactionNotAllowed
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._dialects.dialect import Dialect, Unfit
from txcoord.storage.database_url import UnusableOption, describe_error, without_password


class Explainer:
    def __init__(self, name: str, url: str, dialect: Dialect) -> None:
        self._name = name
        self._url = url
        self._dialect = dialect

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
        text = self.advise(error)
        if connecting and not (
            isinstance(error, Unfit | UnusableOption) or self._dialect.advice(error)
        ):
            text += " Check the URL, and that the server runs and can be reached from here."
        return f'Participant "{self._name}" cannot use {without_password(self._url)}: {text}'

    def advise(self, error: BaseException) -> str:
        return f"{self.text(error)} {self._dialect.advice(error)}".strip()

    def text(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError) and not str(error):
            return "no answer came in time."
        text = describe_error(error, self._url).strip()
        return text if text.endswith((".", ";", "?")) else f"{text}."
