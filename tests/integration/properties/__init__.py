"""Property tests. They repeat exactly; PROPERTY_SCALE=50 runs fifty times as many examples."""

import os

from hypothesis import HealthCheck, settings


def examples(count):
    return settings(
        max_examples=count * int(os.environ.get("PROPERTY_SCALE", "1")),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
