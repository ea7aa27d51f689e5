"""The rows of the targets, in the table's order."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from bench.targets import bounds, endurance, follow_ups, recovery, scale, snapshots, speed, storages
from bench.targets.figures import Row
from bench.targets.setup import Setup
from bench.workloads import MODES, Workload

ROWS: dict[str, Callable[[Setup, Row], Coroutine[Any, Any, None]]] = {
    "one-shot": speed.one_shot,
    "interactive": speed.interactive,
    "latency": speed.latency,
    "hot-key": speed.hot_key,
    "postgres": speed.postgres,
    "postgres-alone": speed.postgres_alone,
    "sessions": speed.sessions,
    "snapshots": snapshots.snapshots,
    "overload": endurance.overload,
    **{f"recovery-{mode}": partial(recovery.transfers, [Workload(mode)]) for mode in MODES},
    "recovery-keys": partial(recovery.transfers, [Workload(keys="zipf"), Workload(keys="hot")]),
    "recovery-interactive-keys": partial(recovery.transfers, [Workload("interactive", "zipf")]),
    "recovery-held-key": recovery.held_key,
    "recovery-participants": partial(recovery.transfers, [Workload(participants=8)]),
    "recovery-hot-pair": recovery.hot_pair,
    "recovery-databases": recovery.databases,
    "recovery-sessions": recovery.sessions,
    "contention": recovery.contention,
    "backlog": bounds.backlog,
    "disk": bounds.disk,
    "history": scale.history,
    "keys": scale.keys,
    "participants": scale.participants,
    "memory": endurance.memory,
    "workloads": speed.workloads,
    "enqueue": follow_ups.enqueue,
    "functions": follow_ups.functions,
    "waiting": follow_ups.waiting,
    "storages": storages.storages,
}
