"""The counts, and the list of what needs a person."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator

from coordinator.core.core import Core
from coordinator.core.evidence import MAX_NAMED
from coordinator.core.roster import Member
from coordinator.core.turned_away import Stranger
from txcoord.v1 import saga_pb2
from txcoord.v1.monitor_pb2 import Concern, GetStatusResponse

_MAX_CONCERNS = 100
_MAX_KEYS = 10
_GRAVEST_FIRST = (
    *("in_doubt", "heuristic", "quarantined", "stuck"),
    *("stuck_sagas", "paused_sagas", "detached"),
)
_SAGA_STATUSES = {
    "running": saga_pb2.SAGA_STATUS_RUNNING,
    "compensating": saga_pb2.SAGA_STATUS_COMPENSATING,
    "stuck": saga_pb2.SAGA_STATUS_STUCK,
    "paused": saga_pb2.SAGA_STATUS_PAUSED,
}


def status(core: Core) -> GetStatusResponse:
    gauges, counts = core.operator.gauges(), core.sagas.reports.counts()
    sagas = {name: counts[value] for name, value in _SAGA_STATUSES.items()}
    concerns = [*_of_participants(core), *_of_sagas(sagas)]
    concerns.sort(key=lambda concern: (_GRAVEST_FIRST.index(concern.kind), concern.participant))
    # The last place is kept for it, so that it neither hides the rest nor is hidden.
    turned_away = list(_of_strangers(core.turned_away.lately()))
    response = GetStatusResponse(
        log_id=core.history.log_id,
        epoch_id=core.history.epoch.epoch_id,
        stopping=core.transactions.draining,
        open=gauges.open,
        in_doubt=gauges.in_doubt,
        stuck=gauges.stuck,
        heuristic=gauges.heuristic,
        oldest_age_s=gauges.oldest_age_s,
        participants=gauges.attached + gauges.detached,
        attached=gauges.attached,
        sagas=sagas,
        concerns=concerns[: _MAX_CONCERNS - len(turned_away)] + turned_away,
        concern_count=len(concerns) + len(turned_away),
    )
    for (name, key), waits in core.deadlocks.contention.top(_MAX_KEYS, core.clock.now_s):
        response.contended_keys.add(participant=name, key=key, waits=waits)
    return response


def _of_participants(core: Core) -> Iterator[Concern]:
    # A commit that awaits an absent participant is not yet counted as stuck, but it will be.
    stuck: defaultdict[Member, list[str]] = defaultdict(list)
    for transaction_id, confirmation in core.confirmations.pending.items():
        for member in confirmation.unacknowledged:
            if not member.attachments or core.confirmations.is_stuck(confirmation):
                stuck[member].append(transaction_id)
    heuristic = core.confirmations.heuristics_by_participant()
    left_behind = {h.participant for h in core.confirmations.heuristics if h.left_behind}
    for name, member in core.roster.members.items():
        if found := member.all_in_doubt():
            text = f'"{name}" has {counted(len(found), "branch", "branches")} in doubt'
            yield _about("in_doubt", name, f"{text}, as this log lacks their history.", found)
        if found := heuristic.get(name, []):
            deed = "did not wholly follow" if name in left_behind else "did not follow"
            text = f'"{name}" {deed} the decision in {counted(len(found), "transaction")}.'
            if name in left_behind:
                text += " It could not undo all of the work of an abort."
            yield _about("heuristic", name, text, found)
        if member.quarantined:
            text = member.quarantined[-1].quarantine
            yield Concern(kind="quarantined", participant=name, text=text)
        if found := stuck[member]:
            how = "is attached, but" if member.attachments else "is not attached, and"
            text = f'"{name}" {how} has yet to apply {counted(len(found), "commit")}.'
            yield _about("stuck", name, text, found)
        elif not (member.attachments or member.quarantined or member.is_retired):
            yield Concern(
                kind="detached",
                participant=name,
                text=f'"{name}" is not attached. Any branch that it had prepared keeps its locks. '
                "Start it, or if it is gone for good, retire it.",
                command=retire_command(name),
            )


def _about(kind: str, name: str, text: str, transaction_ids: list[str]) -> Concern:
    first = transaction_ids[0]
    command = f"txcoord show {first}"
    if len(transaction_ids) > 1:
        state = "" if kind == "stuck" else kind.replace("_", "-") + " "
        command = f"txcoord list {state}--participant={shlex.quote(name)}"
    return Concern(kind=kind, participant=name, text=text, command=command, transaction_id=first)


def _of_sagas(counts: dict[str, int]) -> Iterator[Concern]:
    for state, text in (("stuck", "Stuck"), ("paused", "Paused by a restore")):
        if counts[state]:
            yield Concern(
                kind=f"{state}_sagas",
                text=f"{text}: {counted(counts[state], 'saga')}.",
                command=f"txcoord sagas list --status {state}",
            )


def _of_strangers(strangers: list[Stranger]) -> Iterator[Concern]:
    if not strangers:
        return
    shown = "; ".join(map(_describe, strangers[:MAX_NAMED]))
    more = f"; and {len(strangers) - MAX_NAMED} or more others" * (len(strangers) > MAX_NAMED)
    # No command names them, since anyone can claim any name.
    yield Concern(
        kind="turned_away",
        text=f"Refused lately as a participant, for want of a valid token: {shown}{more}. These "
        "claims are unchecked. If one is yours, give it a new token: a restore loses those that "
        "are newer than the backup.",
        command="txcoord token list",
    )


def _describe(stranger: Stranger) -> str:
    name = f" that calls itself {json.dumps(stranger.name)}" if stranger.name else ""
    token = f"token {stranger.token_id}" if stranger.token_id else "no token id"
    return f"a process at {stranger.host}{name}, with {token}"


def retire_command(name: str) -> str:
    return f"txcoord participants retire {'-- ' * name.startswith('-')}{shlex.quote(name)}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"
