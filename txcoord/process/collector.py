"""The garbage collector's settings, for a process that does nothing but serve."""

import gc

# An application's methods may leave cycles that hold much memory, so those wait less.
WITH_APPLICATION_CODE = 5_000


def calm_collector(young_objects: int = 50_000) -> None:
    """Call once the process has started."""
    # Start-up objects live for good, so the collector need not keep visiting them.
    gc.freeze()
    # Nor each open transaction, three times over, when hundreds are.
    gc.set_threshold(young_objects)
