"""The bytes that wait for each participant, so that a slow one fills only its share (rule 20).

A transaction is charged to those that it waits for, and not to those whose results it holds. Small
ones are left out, since the limits on their number bound them.
"""

from collections import Counter
from collections.abc import Collection

from coordinator.core.base.settings import ByteLimits
from coordinator.core.transactions.transaction import Phase, Transaction
from txcoord.wire.failures import Refused, reasons


class Shares:
    def __init__(self, limits: ByteLimits) -> None:
        self._limits = limits
        self.used_bytes: Counter[str] = Counter()
        # For each, how much and to whom.
        self.charges: dict[Transaction, tuple[int, Collection[str]]] = {}

    def charge(self, transaction: Transaction) -> bool:
        """Returns whether it has grown and must wait on. Raises Refused past a share."""
        before_bytes, names = self.release(transaction), awaited_by(transaction)
        for name in names:
            self.check(name, transaction.size_bytes)
        for name in names:
            self.used_bytes[name] += transaction.size_bytes
        self.charges[transaction] = (transaction.size_bytes, names)
        return bool(names) and transaction.size_bytes > before_bytes

    def release(self, transaction: Transaction) -> int:
        size_bytes, names = self.charges.pop(transaction, (0, ()))
        for name in names:
            self.used_bytes[name] -= size_bytes
        return size_bytes

    def check(self, name: str, size_bytes: int) -> None:
        if self.used_bytes[name] + size_bytes > self._limits.per_participant:
            raise Refused(
                reasons.REASON_OVERLOADED,
                f'Requests and results that wait for participant "{name}" are at the limit of '
                f"{self._limits.per_participant >> 20} MiB.",
            )


def awaited_by(transaction: Transaction) -> list[str]:
    """The participants that have yet to answer it."""
    if transaction.phase is Phase.STARTING and transaction.one_shot:
        names = [call.participant for call in transaction.one_shot.calls]
    elif transaction.invocations:
        names = [invocation.participant.name for invocation in transaction.invocations.values()]
    else:
        names = [name for name, branch in transaction.branches.items() if not branch.ballot]
    return list(dict.fromkeys(names))
