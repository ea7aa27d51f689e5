"""What `Host.work` gives a resource: its way into the ambient transaction's branch."""

from collections.abc import Mapping
from typing import Self

from participant_sdk._base.errors import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionRequired,
    to_abort,
)
from participant_sdk._context.scope import scope_variable
from participant_sdk._participant.branch import Branch, Stage
from participant_sdk._participant.joins import Joins
from participant_sdk.resource import Host


class Work:
    """One use of a resource, in the ambient transaction. It counts as pending from creation."""

    __slots__ = ("_branch", "_host", "_joins", "_local", "exclusive", "read_only", "transaction_id")

    def __init__(self, host: Host, joins: Joins) -> None:
        transaction, self.read_only, self.exclusive = scope_variable.get()[:3]
        if transaction is None:
            raise TransactionRequired(
                f'The data of "{host.name}" can be used only inside a transaction.'
            )
        transaction.start_work()
        self._host = host
        self._joins = joins
        self._local = transaction
        self._branch: Branch
        self.transaction_id = transaction.id

    async def __aenter__(self) -> Self:
        transaction = self._local
        try:
            transaction.check_usable()
            branch = transaction.branches.get(self._host) or await self._join()
            self._branch = branch
            self.check()
        except BaseException as error:
            self._local.end_work(error)
            raise
        branch.running += 1
        return self

    async def _join(self) -> Branch:
        transaction = self._local
        await transaction.started()
        branch = await self._joins.join_ambient(transaction)
        # The transaction accounts for the work from here on.
        branch.running -= 1
        branch.calls += 1
        transaction.branches[self._host] = branch
        return branch

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._branch.running -= 1
        if error is not None and self._branch.failure is not None:
            self._local.doom(self._branch.failure)
        self._local.end_work(error)

    @property
    def turn(self) -> int:
        return self._branch.turn

    @property
    def may_follow(self) -> bool:
        return self._branch.may_follow

    def follow(self, predecessors: Mapping[str, bool]) -> None:
        self._joins.branches.follow(self._branch, predecessors)

    def check(self) -> None:
        branch = self._branch
        if branch.stage is not Stage.ACTIVE:
            if branch.failure is not None:
                raise to_abort(branch.failure)
            raise TransactionEnded(f"Transaction {branch.id} is already committing.")

    def check_writable(self) -> None:
        if self.read_only:
            raise TransactionAborted(
                AbortReason.READ_ONLY_VIOLATED,
                f'Read-only work tried to write at "{self._host.name}".',
                transaction_id=self.transaction_id,
            )
