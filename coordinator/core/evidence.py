"""What participants say of a transaction, for an operator to decide it by (rules 4 and 24)."""

from dataclasses import dataclass
from itertools import islice

from coordinator.core.confirmations import Confirmations
from coordinator.core.dependencies import applied_follower
from coordinator.core.history import History
from coordinator.core.keyring import Tokens
from coordinator.core.records import Heuristic
from coordinator.core.roster import Member, Roster
from coordinator.core.turned_away import TurnedAway
from coordinator.core.versions import version_of
from txcoord.wire.limits import MAX_IDS_PER_MESSAGE

MAX_NAMED = 5


@dataclass(frozen=True)
class Evidence:
    # Names of participants.
    applied: list[str]
    prepared: list[str]
    unheard: list[str]
    # The id of a transaction that rests on its writes and was applied, or nothing.
    follower: str
    heuristics: list[Heuristic]
    # Why the log may not know all who took part, or nothing.
    blind_spot: str

    @property
    def version(self) -> str:
        return version_of(self.applied, self.prepared, self.follower, self.heuristics)

    @property
    def has_committed(self) -> bool:
        return bool(self.applied or self.follower)

    def risk(self, commit: bool) -> str:
        """Why deciding it that way may make the data disagree, or nothing."""
        if commit:
            undone = [h.participant for h in self.heuristics if h.left_behind]
            return f"{names(undone)} has rolled its branch back." if undone else ""
        if self.applied:
            return f"{names(self.applied)} applied it, so it had committed."
        if self.follower:
            return f"{self.follower} rests on its writes and was applied, so it had committed."
        if not self.prepared:
            return "This log lacks its history, and no participant reports it."
        if self.unheard:
            return f"Start or accept {names(self.unheard)} first, which may have applied it."
        return self.blind_spot


@dataclass
class Witnesses:
    history: History
    roster: Roster
    confirmations: Confirmations
    keyring: Tokens
    turned_away: TurnedAway

    def ask(self, transaction_id: str) -> Evidence:
        members = self.roster.members.values()
        # Of a pruned transaction nobody keeps evidence, so nobody is worth waiting for.
        is_lost = not self.history.holds_whole(transaction_id)
        return Evidence(
            applied=[m.name for m in members if transaction_id in m.applied_unlogged],
            prepared=[m.name for m in members if transaction_id in m.all_in_doubt()],
            unheard=[m.name for m in members if is_lost and not _is_heard(m)],
            follower=applied_follower(self.roster, transaction_id),
            heuristics=[
                h for h in self.confirmations.heuristics if h.transaction_id == transaction_id
            ],
            blind_spot=self._blind_spot() if is_lost else "",
        )

    def _blind_spot(self) -> str:
        if self.turned_away.lately():
            return (
                "A process was refused for its token, and may be a participant that applied it. "
                "See txcoord status, and let that one attach first."
            )
        # One that was refused may have exited, and a restart forgets that it tried.
        if self.keyring.tokens:
            return (
                "A participant that is newer than this log's backup has no valid token, so it "
                "cannot say that it applied it. Make sure that `txcoord participants` lacks none."
            )
        return ""


def _is_heard(member: Member) -> bool:
    """Whether all its evidence is here."""
    if member.quarantined or len(member.applied_unlogged) >= MAX_IDS_PER_MESSAGE:
        return False
    return member.is_retired or any(not a.unreported for a in member.attachments)


def names(found: list[str]) -> str:
    more = f" and {len(found) - MAX_NAMED:,} more" if len(found) > MAX_NAMED else ""
    return ", ".join(f'"{name}"' for name in islice(found, MAX_NAMED)) + more
