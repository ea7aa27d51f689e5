"""A request that is one call in its caller's transaction (rules 8 and 9)."""

from participant_sdk._base.errors import to_abort
from participant_sdk._context.scope import Scope
from participant_sdk._participant.joining import Joining
from participant_sdk.integrations._incoming import Fault
from participant_sdk.integrations._serving.answers import Headers, Rejected, failure_header
from participant_sdk.integrations._serving.attempt import Attempt


class JoinedAttempt(Attempt):
    """Its `commit` only ends the call. The caller decides."""

    def __init__(self, call: Joining, scope: Scope, title: str) -> None:
        super().__init__(scope)
        self._call = call
        self._title = title

    async def _decline(self, status: int, headers: Headers) -> Headers:
        failure = await self._call.fail(f"{self._title} answered {status}.")
        return [failure_header(failure)] if failure else []

    async def _commit(self) -> None:
        if failure := await self._call.finish():
            text = f"The transaction aborted: {to_abort(failure).reason.name}."
            raise Rejected(Fault.ABORTED.value, text, failure)

    async def _abort(self, cause: BaseException) -> None:
        await self._call.finish(cause)
