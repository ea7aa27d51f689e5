"""What the load was told had committed, for the audit at the end of a run."""

from array import array
from collections.abc import Iterable, Mapping

ACCOUNTS = 100_000


class Ledger:
    """One bank's expected balances, by account number."""

    def __init__(self, balances: Iterable[int]) -> None:
        # The collector would walk a list, in the middle of a measurement.
        self.balances = array("q", balances)
        self.accounts = len(self.balances)

    def faults(self, bank: str, found: Mapping[int, int], prepared: int = 0) -> list[str]:
        """How the bank's real balances, and its count of prepared branches, are wrong."""
        faults = [f"{bank} still has {prepared} prepared branches"] if prepared else []
        expected = dict(enumerate(self.balances))
        if found != expected:
            wrong = sorted(a for a in {*found, *expected} if found.get(a) != expected.get(a))
            faults.append(
                f"{bank} has {len(wrong):,} wrong accounts: account {wrong[0]} holds "
                f"{found.get(wrong[0])}, not {expected.get(wrong[0])}"
            )
        return faults
