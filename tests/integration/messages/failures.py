from participant_sdk import SagaEventKind
from tests.support.waiting import until


async def first_failure(saga):
    """The message of its method's first error, which must have left the result unknown."""

    async def failures():
        return [e for e in (await saga.report()).history if e.error and e.error.error_type]

    event = (await until(failures))[0]
    assert event.kind is SagaEventKind.UNKNOWN
    return event.error.message
