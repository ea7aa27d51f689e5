"""A kill leaves the page cache intact, so only the system calls can show that a write is synced."""

import contextlib
import math
import os
import re
from pathlib import Path
from random import Random

from tests.faults.cluster import COORDINATOR, Cluster
from tests.faults.nursery import Nursery
from tests.support.programs import require_program
from tests.support.workloads import Mix, Workload
from tests.support.workloads.history import Told
from txcoord.storage import sqlite
from txcoord.v1.coordinator_pb2 import CommitResponse, Reply, TransactResponse
from txcoord.v1.participant_pb2 import (
    BALLOT_PREPARED,
    Acknowledge,
    Decide,
    FromParticipant,
    ToParticipant,
    Vote,
)

PARTICIPANTS = ("a", "b")
FORMS = ("block", "transact") * 3
_CALLS = "pwrite64,fsync,fdatasync,sendmsg"
_LINE = re.compile(r"(\d+) +(?:<\.\.\. (\w+) resumed>|(\w+)\(\d+<([^>]*)>)(.*)")
_TEXT = re.compile(r'"((?:\\x\w\w)*)"')


def _unhex(text):
    return bytes.fromhex(text.replace("\\x", ""))


def read_trace(path, owners):
    """(process, "sent", bytes) as a send begins, and (process, "synced", bytes) as a sync ends."""
    events, unsynced, syncing = [], {}, {}
    for line in path.read_text().splitlines():
        if not (match := _LINE.match(line)):
            continue
        thread, resumed, call, file, rest = match.groups()
        data = b"".join(map(_unhex, _TEXT.findall(rest)))
        owner = file and owners.get(_unhex(file).decode())
        if call == "sendmsg":
            events.append((owner, "sent", data))
        elif call == "pwrite64":
            unsynced[file] = unsynced.get(file, b"") + data
        elif call:
            syncing[thread] = (owner, "synced", unsynced.pop(file, b""))
        if (call or resumed).endswith("sync") and rest.endswith("= 0"):
            events.append(syncing.pop(thread))
    return events


def broken_promises(events, transaction_id, form):
    """The messages about this commit that left before what they promise was on disk."""
    vote = Vote(transaction_id=transaction_id, ballot=BALLOT_PREPARED)
    acknowledge = FromParticipant(acknowledge=Acknowledge(transaction_ids=[transaction_id]))
    decide = ToParticipant(decide=Decide(transaction_ids=[transaction_id], commit=True))
    if form == "block":
        answer = Reply(commit=CommitResponse(transaction_id=transaction_id))
    else:
        # No earlier message to or about a one-shot has the id as its first field.
        answer = TransactResponse(transaction_id=transaction_id)

    def first(process, action, pattern, after=-1):
        for number, (owner, kind, data) in enumerate(events[after + 1 :], after + 1):
            if (owner, kind) == (process, action) and pattern in data:
                return number
        assert action == "synced", f"{process} never sent {pattern}"
        return math.inf

    def synced(process, after=-1):
        return first(process, "synced", transaction_id.encode(), after=after)

    decided = first(COORDINATOR, "sent", decide.SerializeToString())
    promises = [
        ("decide", synced(COORDINATOR), decided),
        ("answer", synced(COORDINATOR), first(COORDINATOR, "sent", answer.SerializeToString())),
    ]
    for name in PARTICIPANTS:
        voted = first(name, "sent", vote.SerializeToString())
        acknowledged = first(name, "sent", acknowledge.SerializeToString())
        promises.append(("vote", synced(name), voted))
        promises.append(("acknowledge", synced(name, after=decided), acknowledged))
    return {message for message, durable, sent in promises if sent < durable}


async def trace_transfers(folder, hooks=()):
    trace, labels, owners = folder / "trace", [], {}
    strace = [require_program("strace", "strace"), "-f", "--seccomp-bpf", "-qq", "-y", "-xx"]
    with Nursery([*strace, "-s", "65536", "-e", f"trace={_CALLS}", "-o", trace]) as nursery:
        async with Cluster(folder, PARTICIPANTS, hooks=hooks, nursery=nursery) as cluster:
            workload = Workload(PARTICIPANTS, Random(0), Mix(timeout_s=30))
            for form in FORMS:
                request = workload.planner.transfer(form, PARTICIPANTS, amount=1)
                answer = await workload.send(cluster.client, request)
                assert answer.told is Told.COMMITTED
                labels.append(answer.label.encode())
                await cluster.settle()
                for name, process in cluster.processes.items():
                    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                        with contextlib.suppress(FileNotFoundError):
                            owners[os.readlink(descriptor)] = name
    events = read_trace(trace, owners)
    sent = b"".join(data for _, _, data in events)
    ids = [re.search(rb"\w{16}-\w{12}-\w{8}" + label, sent)[0].decode() for label in labels]
    return [broken_promises(events, *each) for each in zip(ids, FORMS, strict=True)]


async def test_the_sync_comes_before_the_vote_the_answer_and_the_acknowledgement(tmp_path):
    assert await trace_transfers(tmp_path) == [set()] * 6


def sync_only_at_checkpoints():
    sqlite._PRAGMAS = sqlite._PRAGMAS.replace("synchronous = full", "synchronous = normal")


async def test_the_trace_shows_a_missing_sync(tmp_path):
    hook = ("tests.faults.test_sync_order:sync_only_at_checkpoints",)
    every = {"vote", "decide", "answer", "acknowledge"}
    assert await trace_transfers(tmp_path, [hook]) == [every] * 6
