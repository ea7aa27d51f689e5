"""For lost history: which prepared branches used the writes of which, as their participants say.

A follower's values hold its leaders' changes, so it may commit only if they do (rule 18).
"""

from collections import defaultdict
from collections.abc import Iterator

from coordinator.core.roster import Roster
from txcoord.wire import ids
from txcoord.wire.limits import MAX_IDS_PER_MESSAGE


def _pairs(roster: Roster) -> Iterator[tuple[str, str]]:
    for member in roster.members.values():
        for listed in (member.dependencies, *(a.hello.dependencies for a in member.quarantined)):
            yield from ((each.transaction_id, used) for each in listed for used in each.uses)


def leaders_of(roster: Roster, transaction_id: str) -> list[str]:
    leaders = {leader: None for follower, leader in _pairs(roster) if follower == transaction_id}
    return list(filter(ids.is_transaction_id, leaders))[:MAX_IDS_PER_MESSAGE]


def applied_follower(roster: Roster, transaction_id: str) -> str:
    """One that rests on this transaction and that a participant has applied, or nothing."""
    followers = defaultdict(list)
    for follower, leader in _pairs(roster):
        followers[leader].append(follower)
    applied = {t for member in roster.members.values() for t in member.applied_unlogged}
    reached = followers.pop(transaction_id, [])
    for follower in reached:
        if follower in applied:
            return follower
        reached += followers.pop(follower, ())
    return ""
