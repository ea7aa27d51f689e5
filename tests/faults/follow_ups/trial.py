"""One run of the application under faults, and its audit."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from random import Random

from participant_sdk import SagaCompensated, SagaFinished, UnknownSaga
from tests.faults.cluster import COORDINATOR, Cluster
from tests.faults.follow_ups import programs
from tests.faults.follow_ups.audit import Books, violations
from tests.faults.follow_ups.programs import APPLICATION, KEYS, RECEIVER, has_saga, is_approved
from tests.faults.nemesis import Nemesis
from tests.faults.trial import Report, random_faults
from tests.support.waiting import PATIENCE_S, until
from txcoord.v1 import saga_pb2
from txcoord.wire.grpc_link import bind, open_channel

FAULTS = ("kill", "kill in recovery", "freeze", "cut", "stall, then cut")
# Deliveries that must come between one fault's end and the next one's start.
_PROGRESS = 10
_LIST_SAGAS = saga_pb2.DESCRIPTOR.services_by_name["SagaOperator"].methods_by_name["ListSagas"]


def make_cluster(folder, new_database=None, hooks=()):
    """Both participants keep state, or with `new_database` a table in PostgreSQL."""
    locations = {}
    for name in (APPLICATION, RECEIVER):
        locations[name] = (folder / name, folder)
        if new_database:
            database = new_database()
            database.query(programs.TABLE)
            locations[name] = (database.url, folder)
    # The load begins once the cluster has settled.
    (folder / "hold").touch()
    return Cluster(
        folder,
        list(locations),
        program=f"{programs.__name__}:run",
        locations=locations,
        serve_options=("--confirmation-retry-delay", "0.3s"),
        hooks=[("tests.faults.programs:redial_quickly",), *hooks],
    )


async def run_trial(
    cluster, seed, schedule=None, *, kills=math.inf, duration_s=math.inf, long_chance=0.0
):
    """Takes what `tests.faults.trial.run_trial` does. Raises AssertionError for a violation."""
    nemesis, random = Nemesis(cluster, long_chance), Random(seed)
    deadline_s, notified = time.monotonic() + duration_s, cluster.folder / "notified"

    async def recover():
        await cluster.attached()
        goal = len(_lines(notified)) + _PROGRESS
        await until(lambda: cluster.check_alive() or len(_lines(notified)) >= goal)

    (cluster.folder / "hold").unlink()
    await recover()
    for strikes in schedule or random_faults(cluster, random, FAULTS):
        if nemesis.kills >= kills or time.monotonic() > deadline_s:
            break
        cluster.note(f"faults: {strikes}")
        await asyncio.gather(*(nemesis.strike(*each, Random(random.random())) for each in strikes))
        await recover()
    (cluster.folder / "stop").touch()
    await until((cluster.folder / "stopped").exists)
    books = await _read_books(cluster)
    assert not (found := list(violations(books))), found[:10]
    counts = Counter(books.answers.values())
    counts["unanswered"] = counts.pop("asked", 0)
    counts["sagas"] = len(books.sagas)
    counts["external repeats"] = len(books.notified) - len(set(books.notified))
    return Report(nemesis.kills, nemesis.fired, counts)


async def _read_books(cluster):
    client = cluster.client
    answers = {item: answer for answer, item in _lines(cluster.folder / "answers")}
    await until(lambda: _is_delivered(cluster))
    items = list(filter(has_saga, answers))
    existing = await asyncio.gather(*(_finish_saga(client, item) for item in items))
    # Whatever was wrongly kept would run again now, and nothing below is read from memory.
    await cluster.settle()
    for name in cluster.names:
        cluster.restart(name)
    await cluster.settle()
    await until(lambda: _is_delivered(cluster))

    async def read(participant, names):
        return {name: await client.call(participant, "read", name=name) for name in names}

    steps = await read(RECEIVER, items)
    return Books(
        await read(APPLICATION, KEYS),
        await read(RECEIVER, KEYS),
        _lines(cluster.folder / "notified"),
        answers,
        {i: steps[i] for i, exists in zip(items, existing, strict=True) if exists or steps[i]},
    )


async def _is_delivered(cluster):
    await cluster.attached()
    if (await cluster.metrics()).get("open_transactions") != 0:
        return False
    async with open_channel(f"127.0.0.1:{cluster.ports[COORDINATOR]}") as channel:
        request = saga_pb2.ListSagasRequest(enqueued=True, limit=1)
        return not (await bind(channel, _LIST_SAGAS)(request)).sagas


async def _finish_saga(client, item):
    """Returns whether it exists. It gets the signal that a kill may have kept from being sent."""
    try:
        saga = await client.saga(operation_id=item)
    except UnknownSaga:
        return False
    with contextlib.suppress(SagaFinished):
        await saga.signal("approval", is_approved(item))
    with contextlib.suppress(SagaCompensated):
        await saga.result(timeout=PATIENCE_S)
    return True


def _lines(path):
    return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []
