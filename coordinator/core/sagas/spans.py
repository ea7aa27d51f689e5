"""What tracing shows of a saga as a whole. Each of its steps is traced as a transaction."""

from coordinator.core.base.clock import Clock
from coordinator.core.base.stats import SagaTrace, is_sampled
from coordinator.core.sagas.saga import Saga


def trace_of(saga: Saga, clock: Clock) -> SagaTrace | None:
    """For one that has just finished."""
    if not is_sampled(saga.traceparent):
        return None
    began_s = clock.now_s - (clock.elapsed_ms - saga.started_ms) / 1000
    waits = [
        (
            step.wait.signal,
            began_s + (step.wait.began_ms - saga.started_ms) / 1000,
            began_s + step.events[-1].after_ms / 1000 if step.events else clock.now_s,
        )
        for step in saga.steps
        if step.wait is not None and step.wait.began_ms is not None
    ]
    reason = saga.cause.reason if saga.cause else ""
    return SagaTrace(
        saga.traceparent, saga.id, saga.is_enqueued, began_s, clock.now_s, waits, reason
    )
