"""What every Resource and every StateStorage must do, as checks that any test runner can await.

Give each check a subject whose store is new and empty. A broken promise is an AssertionError.
"""

from participant_sdk.testing.contracts._bench import ResourceSubject
from participant_sdk.testing.contracts._resource import RESOURCE_CHECKS
from participant_sdk.testing.contracts._storage import STORAGE_CHECKS

__all__ = ["RESOURCE_CHECKS", "STORAGE_CHECKS", "ResourceSubject"]
