"""The counts, and the list of what needs a person."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator

from coordinator.core.base.stats import Gauges
from coordinator.core.operating import stalls
from coordinator.core.operating.evidence import MAX_NAMED
from coordinator.core.participants.registry import ParticipantRecord
from coordinator.core.participants.turned_away import Stranger
from coordinator.core.parts import Parts
from coordinator.core.sagas.table import calls_by_status, sagas_by_status
from coordinator.core.transactions.shares import awaited_by
from txcoord.v1.monitor_pb2 import Concern, GetStatusResponse

# Only the participant knows its database's URL.
RECOVER_COMMAND = "txcoord recover URL"

_MAX_CONCERNS = 100
_MAX_KEYS = 10
_GRAVEST_FIRST = (
    *("in_doubt", "heuristic", "log_full", "stalled", "quarantined", "stuck"),
    *("stuck_sagas", "stuck_calls", "paused_sagas", "paused_calls", "detached"),
)


def gauges(parts: Parts) -> Gauges:
    records = parts.participants.records.values()
    unconfirmed = [c for c in parts.confirmations.pending.values() if c.unacknowledged]
    # A snapshot is meant to last, and keeps nobody waiting.
    times_s = [t.began_s for t in parts.transactions.open.values() if not t.is_snapshot]
    times_s += [c.decided_s for c in unconfirmed]
    return Gauges(
        open=len(parts.transactions.open) + len(unconfirmed),
        in_doubt=len({t for participant in records for t in participant.all_in_doubt()}),
        stuck=sum(map(parts.confirmations.is_stuck, unconfirmed)),
        stalled=len(stalls.stalled(parts)),
        heuristic=len({h.transaction_id for h in parts.confirmations.heuristics}),
        oldest_age_s=parts.clock.now_s - min(times_s, default=parts.clock.now_s),
        attached=sum(bool(participant.attachments) for participant in records),
        detached=sum(
            not (participant.attachments or participant.is_retired) for participant in records
        ),
        quarantined=sum(bool(participant.quarantined) for participant in records),
    )


def status(parts: Parts) -> GetStatusResponse:
    now, counts = gauges(parts), parts.sagas.table.counts()
    sagas, calls = sagas_by_status(counts), calls_by_status(counts)
    concerns = [*_of_participants(parts), *_of_sagas(sagas, calls, counts["parked"])]
    concerns += _of_load(parts)
    concerns.sort(key=lambda concern: (_GRAVEST_FIRST.index(concern.kind), concern.participant))
    # The last place is kept for it, so that it neither hides the rest nor is hidden.
    turned_away = list(_of_strangers(parts.turned_away.lately()))
    response = GetStatusResponse(
        log_id=parts.history.log_id,
        epoch_id=parts.history.epoch.epoch_id,
        stopping=parts.transactions.draining,
        open=now.open,
        in_doubt=now.in_doubt,
        stuck=now.stuck,
        heuristic=now.heuristic,
        oldest_age_s=now.oldest_age_s,
        participants=now.attached + now.detached,
        attached=now.attached,
        sagas=sagas,
        waiting_sagas=counts["waiting"],
        parked_sagas=counts["parked"],
        enqueued_calls=calls,
        concerns=concerns[: _MAX_CONCERNS - len(turned_away)] + turned_away,
        concern_count=len(concerns) + len(turned_away),
    )
    for (name, key), waits in parts.deadlocks.contention.top(_MAX_KEYS, parts.clock.now_s):
        response.contended_keys.add(participant=name, key=key, waits=waits)
    return response


def _of_load(parts: Parts) -> Iterator[Concern]:
    if parts.stats.disk.is_full:
        yield Concern(kind="log_full", text=parts.stats.disk.complaint())
    if waiting := stalls.stalled(parts):
        commits = stalls.recent_commits(parts)
        is_local = commits >= len(waiting)
        done = "none committed where they wait" if is_local else f"{commits:,} committed"
        text = (
            f"Work is waiting, and little commits: {len(waiting):,} transactions have been open "
            f"for over {stalls.WAITING_S:g} s, and {done} in the last {stalls.WINDOW_S:g} s."
        )
        awaited = Counter(name for transaction in waiting for name in awaited_by(transaction))
        if most := [f'"{name}" ({count:,})' for name, count in awaited.most_common(3)]:
            text += f" They are held up at {', '.join(most)}."
        first = waiting[0].id
        yield Concern(
            kind="stalled", text=text, command=f"txcoord show {first}", transaction_id=first
        )


def _of_participants(parts: Parts) -> Iterator[Concern]:
    # A commit that awaits an absent participant is not yet counted as stuck, but it will be.
    stuck: defaultdict[ParticipantRecord, list[str]] = defaultdict(list)
    for transaction_id, confirmation in parts.confirmations.pending.items():
        for participant in confirmation.unacknowledged:
            if not participant.attachments or parts.confirmations.is_stuck(confirmation):
                stuck[participant].append(transaction_id)
    heuristic = parts.confirmations.heuristics_by_participant()
    left_behind = {h.participant for h in parts.confirmations.heuristics if h.left_behind}
    for name, participant in parts.participants.records.items():
        if found := participant.all_in_doubt():
            text = f'"{name}" has {counted(len(found), "branch", "branches")} in doubt'
            yield _about("in_doubt", name, f"{text}, as this log lacks their history.", found)
        if found := heuristic.get(name, []):
            deed = "did not wholly follow" if name in left_behind else "did not follow"
            text = f'"{name}" {deed} the decision in {counted(len(found), "transaction")}.'
            if name in left_behind:
                text += " It could not undo all of the work of an abort."
            yield _about("heuristic", name, text, found)
        if participant.quarantined:
            text = participant.quarantined[-1].quarantine
            yield Concern(kind="quarantined", participant=name, text=text)
        if found := stuck[participant]:
            how = "is attached, but" if participant.attachments else "is not attached, and"
            text = f'"{name}" {how} has yet to apply {counted(len(found), "commit")}.'
            if participant.may_be_sql and not participant.attachments:
                text += f" Start it, or for a SQL database run: {RECOVER_COMMAND}"
            yield _about("stuck", name, text, found)
        elif not (participant.attachments or participant.quarantined or participant.is_retired):
            yield _detached(participant)


def _detached(participant: ParticipantRecord) -> Concern:
    name, command = participant.name, retire_command(participant.name)
    text = f'"{name}" is not attached. Any branch that it had prepared keeps its locks. '
    if participant.may_be_sql:
        text += (
            "Start it, or if its store is a SQL database, recover that, which frees them "
            f"without it. Only if its store is gone for good, run: {command}"
        )
        command = RECOVER_COMMAND
    else:
        text += "Start it, or if it is gone for good, retire it."
    return Concern(kind="detached", participant=name, text=text, command=command)


def _about(kind: str, name: str, text: str, transaction_ids: list[str]) -> Concern:
    first = transaction_ids[0]
    command = f"txcoord show {first}"
    if len(transaction_ids) > 1:
        state = "" if kind == "stuck" else kind.replace("_", "-") + " "
        command = f"txcoord list {state}--participant={shlex.quote(name)}"
    return Concern(kind=kind, participant=name, text=text, command=command, transaction_id=first)


def _of_sagas(sagas: dict[str, int], calls: dict[str, int], parked: int) -> Iterator[Concern]:
    for state, text in (("stuck", "Stuck"), ("paused", "Paused by a restore")):
        command = f"txcoord sagas list --status {state}"
        if sagas[state]:
            line = f"{text}: {counted(sagas[state], 'saga')}."
            if parked and state == "stuck":
                line += f" Parked until the deployed code fits: {parked:,}."
            yield Concern(kind=f"{state}_sagas", text=line, command=command)
        if calls[state]:
            line = f"{text}: {counted(calls[state], 'enqueued call')}."
            yield Concern(kind=f"{state}_calls", text=line, command=f"{command} --enqueued")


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
