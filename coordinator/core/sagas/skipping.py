"""Lets a test skip the time that sagas wait for. Transactions keep their own timeouts."""

from coordinator.core.sagas.runner import Runner


def skip(runner: Runner, seconds: float) -> None:
    skipped_ms = round(seconds * 1000)
    for saga in list(runner.table.unfinished.values()):
        if saga.is_finished:
            continue
        saga.deadline_ms -= skipped_ms
        if saga.stopped_ms is not None:
            saga.stopped_ms -= skipped_ms
        for step in saga.due:
            step.due_ms = max(0, step.due_ms - skipped_ms)
            if step.wait is not None and step.wait.ends_ms is not None:
                step.wait.ends_ms -= skipped_ms
        runner.changed(saga)


def next_wake_s(runner: Runner) -> float | None:
    """How long it is until the nearest end of a sleep, a wait or a delay."""
    times_ms = [
        step.wait.ends_ms if step.wait else step.due_ms
        for saga in runner.table.unfinished.values()
        for step in saga.due
        if step.wait or not step.failures
    ]
    now_ms = runner.clock.elapsed_ms
    return min(((t - now_ms) / 1000 for t in times_ms if t and t > now_ms), default=None)


def is_at_rest(runner: Runner) -> bool:
    """Whether every saga waits for a time, a signal, a participant or an operator."""
    now_ms, table = runner.clock.elapsed_ms, runner.table
    for saga in table.unfinished.values():
        if saga.is_finished or saga in runner.attempts:
            return False
        if table.is_paused(saga) or table.first_in_line(saga.order_key) not in (None, saga):
            continue
        for step in saga.due:
            if step.wait is not None:
                if step.wait.ends_ms is not None and step.wait.ends_ms <= now_ms:
                    return False
            elif step.due_ms <= now_ms and not runner.lanes.absence(step.participant):
                return False
    return True
