"""What a Resource, a StateStorage and a KeyValueStore must do, as checks for any test runner.

Give each check a subject whose store is new and empty. A broken promise is an AssertionError.
"""

from participant_sdk.testing.contracts._bench import ResourceSubject
from participant_sdk.testing.contracts._key_value import KEY_VALUE_CHECKS
from participant_sdk.testing.contracts._resource import RESOURCE_CHECKS
from participant_sdk.testing.contracts._snapshots import SNAPSHOT_CHECKS
from participant_sdk.testing.contracts._storage import STORAGE_CHECKS

__all__ = [
    "KEY_VALUE_CHECKS",
    "RESOURCE_CHECKS",
    "SNAPSHOT_CHECKS",
    "STORAGE_CHECKS",
    "ResourceSubject",
]
