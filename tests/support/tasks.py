"""Work that belongs to another caller than the test's own code."""

import asyncio
import contextvars


def elsewhere(work):
    """A task for `work()`, which is asked for and awaited outside the ambient transaction."""
    return contextvars.Context().run(lambda: asyncio.create_task(work()))
