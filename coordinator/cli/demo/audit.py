"""Checks what callers were told against what the stores hold."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from coordinator.cli.demo.bank import OPENING_BALANCE
from coordinator.cli.demo.cluster import Books
from participant_sdk import Call, Outcome


@dataclass
class Transfer:
    receipt: str
    # Bank, account and amount, for each side.
    sides: tuple[tuple[str, str, int], ...]
    # What the caller was told.
    outcome: Outcome = Outcome.UNKNOWN
    transaction_id: str = ""

    def calls(self) -> list[Call]:
        return [
            Call(bank, "change", {"account": account, "amount": amount, "receipt": self.receipt})
            for bank, account, amount in self.sides
        ]


def audit(transfers: list[Transfer], books: Mapping[str, Books]) -> dict[str, bool]:
    """Each claim, and whether it holds."""
    committed = [t for t in transfers if t.outcome is Outcome.COMMITTED]
    aborted = [t for t in transfers if t.outcome is Outcome.ABORTED]
    expected: Counter[tuple[str, str]] = Counter()
    for transfer in committed:
        for bank, account, amount in transfer.sides:
            expected[bank, account] += amount
    actual = Counter(
        {
            (bank, account): balance - OPENING_BALANCE
            for bank, book in books.items()
            for account, balance in book.balances.items()
        }
    )
    return {
        "money is conserved": actual.total() == 0,
        f"all {len(committed):,} acknowledged transfers are in both banks, once": bool(committed)
        and all(
            books[bank].receipts.get(t.receipt) == amount
            for t in committed
            for bank, _, amount in t.sides
        ),
        f"none of the {len(aborted):,} aborted transfers is in either": not any(
            t.receipt in book.receipts for t in aborted for book in books.values()
        ),
        "every balance is what the acknowledged transfers add up to": actual == expected,
        "nothing is left in doubt": len(committed) + len(aborted) == len(transfers)
        and not any(book.prepared for book in books.values()),
    }
