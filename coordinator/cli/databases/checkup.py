"""Runs the checks of `txcoord doctor`, and lays out what they find."""

import time
from collections import defaultdict
from collections.abc import Iterator

from coordinator.cli.databases import mysql_checks, postgres_checks, trial_stores
from coordinator.cli.databases.connection import Database, DatabaseFailed
from coordinator.cli.databases.findings import Finding, Level, some
from coordinator.cli.databases.trial import try_out
from participant_sdk.sql._base.gids import Gid

# A healthy branch is prepared for milliseconds.
LINGER_S = 2.0

_CHECKS = {"postgresql": postgres_checks, "mysql": mysql_checks}


def examine(database: Database) -> list[Finding]:
    try:
        database.do(database.dialect.survey)
    except DatabaseFailed as error:
        return [Finding("connection", "fail", f"{database.title}: {error.cause}", error.advice)]
    advice: list[Finding] = []
    for check in (*_CHECKS[database.dialect.name].CHECKS, branches):
        try:
            advice += check(database)
        except DatabaseFailed as error:
            # A participant reads all that `branches` does, and none of the rest.
            level: Level = "fail" if check is branches else "warn"
            advice.append(Finding(check.__name__, level, error.cause, error.advice))
    # Each write of a trial would hang, and could not be taken back.
    is_stalled = any(f.check == "replication" and f.level == "fail" for f in advice)
    trial = [] if is_stalled else try_out(database)
    return [Finding("connection", "ok", database.title), *trial, *advice]


def branches(database: Database) -> Iterator[Finding]:
    trial_stores.remove_abandoned(database)
    names = {store.store_id: store.name for store in database.do(database.ledger.stores)}
    ours, unclaimed, foreign = defaultdict[str, list[str]](list), list[str](), list[str]()
    for gid, age_s in _lingering(database).items():
        age = "" if age_s is None else f" ({age_s:,} s)"
        if not isinstance(gid, Gid):
            foreign.append(f"{gid}{age}")
        elif gid.store_id in names:
            ours[names[gid.store_id]].append(f"{gid.transaction_id}{age}")
        else:
            unclaimed.append(f"{gid}{age}")
    for name, listed in ours.items():
        detail = f'Old prepared branches of "{name}" hold their locks: {some(listed)}'
        fix = "Start the participant and the coordinator, or run: txcoord recover URL"
        yield Finding("branches", "warn", detail, fix)
    if unclaimed:
        detail = f"Old prepared branches belong to another database or schema: {some(unclaimed)}"
        yield Finding("branches", "warn", detail, "Run txcoord doctor with that one's URL.")
    if foreign:
        detail = f"Old prepared transactions are not txcoord's: {some(foreign)}"
        yield Finding(
            "branches", "warn", detail, "Have their owner finish them. txcoord never will."
        )
    if not (ours or unclaimed or foreign):
        yield Finding("branches", "ok", "Nothing is left prepared.")


def _lingering(database: Database) -> dict[Gid | str, int | None]:
    prepared = _CHECKS[database.dialect.name].prepared
    if not (before := prepared(database)):
        return {}
    time.sleep(LINGER_S)
    return {gid: age_s for gid, age_s in prepared(database).items() if gid in before}


def show(findings: list[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        level = finding.level if finding.level == "ok" else finding.level.upper()
        lines.append(f"{level:<5} {finding.check}: {finding.detail}")
        lines += [f"        {line}" for line in finding.fix.splitlines()]
    return lines
