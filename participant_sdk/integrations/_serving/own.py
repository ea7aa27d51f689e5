"""A request that begins a transaction, and commits it before it answers."""

import time
from typing import ClassVar
from weakref import WeakValueDictionary

from participant_sdk._base.errors import TransactionAborted, TransactionError, to_abort
from participant_sdk._base.logs import logger
from participant_sdk._client.block import Block
from participant_sdk._context.accounting import GRACE_S
from participant_sdk._context.loop_thread import on_loop
from participant_sdk._context.scope import TOP, Scope, ambient_transaction
from participant_sdk.integrations._serving.answers import EFFECTS, Headers, Rejected
from participant_sdk.integrations._serving.attempt import Attempt


class OwnAttempt(Attempt):
    repeat = "Repeat the request."
    # Clients and proxies repeat a 503 by themselves, which is safe only with a key.
    in_doubt_status = 500

    def __init__(self, block: Block, scope: Scope) -> None:
        super().__init__(scope)
        #: Whether the handler succeeded without any use of the transaction.
        self.joined_nothing = False
        self._block = block

    async def _decline(self, status: int, headers: Headers) -> Headers:
        # A client takes a 4xx as final, though the handler may only have caught a deadlock.
        failure = self._block.failure if status < 500 else None
        await self._abort(
            to_abort(failure) if failure else RuntimeError(f"The handler answered {status}.")
        )
        return []

    async def _commit(self) -> None:
        transaction = self._transaction
        # Only this shows changes that a session has kept to itself.
        transaction.close()
        self.joined_nothing = transaction.is_unused
        try:
            await self._block.exit(None)
        except TransactionError as error:
            # If nothing was there to undo, the response is true, and an error would only ask for
            # the work to be done again.
            if not self.joined_nothing:
                raise self._not_committed(error) from None
        if not transaction.wants_abort:
            self.scope_after = TOP

    async def _abort(self, cause: BaseException) -> None:
        await self._block.exit(cause)
        if isinstance(cause, TransactionAborted) and cause.retryable:
            raise self._not_committed(cause)

    def _not_committed(self, error: TransactionError) -> Rejected:
        # The application never sees this error, and its text is not for the caller.
        logger.warning("A request's transaction %s failed: %s", self._transaction.id, error)
        if not isinstance(error, TransactionAborted):
            text = f"The request may or may not have taken effect. {self._advice_in_doubt()}"
            return Rejected(self.in_doubt_status, text)
        text = f"The transaction aborted: {error.reason.name}. {EFFECTS}"
        return Rejected(503, f"{text} {self.repeat}") if error.retryable else Rejected(500, text)

    def _advice_in_doubt(self) -> str:
        return f"Find out before you repeat it. Its transaction is {self._transaction.id}."


class AtomicAttempt(OwnAttempt):
    """For `atomic_requests=True`."""

    _open: ClassVar[WeakValueDictionary[object, "AtomicAttempt"]] = WeakValueDictionary()

    def __init__(self, block: Block, scope: Scope) -> None:
        super().__init__(block, scope)
        left_s = self._transaction.deadline_s - self._transaction.loop.time()
        self._deadline_s = time.monotonic() + left_s + GRACE_S
        self._open[self._transaction] = self

    @classmethod
    def ambient(cls) -> "AtomicAttempt | None":
        return cls._open.get(ambient_transaction())

    def add(self, chunk: bytes) -> None:
        # A stream that never ends would otherwise keep its worker, and never show a byte.
        if self.held_bytes and time.monotonic() > self._deadline_s:
            raise Rejected(500, f"The response took longer than its transaction may. {EFFECTS}")
        super().add(chunk)

    async def make_way(self) -> None:
        """For a keyed transaction further in, which must be the request's last word."""
        self.is_open = False
        await on_loop(self._commit_if_used(), self._transaction.loop)

    async def _commit_if_used(self) -> None:
        if self._transaction.is_unused:
            await self._abort(RuntimeError("The request has an Idempotency-Key."))
        else:
            await self._commit()

    async def _commit(self) -> None:
        del self._open[self._transaction]
        await super()._commit()

    async def _abort(self, cause: BaseException) -> None:
        del self._open[self._transaction]
        await super()._abort(cause)
