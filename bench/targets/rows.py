"""The rows of the targets, in the table's order."""

from bench.targets import endurance, follow_ups, scale, speed

ROWS = {
    "one-shot": speed.one_shot,
    "interactive": speed.interactive,
    "latency": speed.latency,
    "hot-key": speed.hot_key,
    "postgres": speed.postgres,
    "overload": endurance.overload,
    "history": scale.history,
    "keys": scale.keys,
    "participants": scale.participants,
    "memory": endurance.memory,
    "workloads": speed.workloads,
    "enqueue": follow_ups.enqueue,
    "functions": follow_ups.functions,
    "waiting": follow_ups.waiting,
}
