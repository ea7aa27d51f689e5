"""Tools for testing code that uses txcoord."""

from participant_sdk.testing._coordinator import LocalCoordinator
from participant_sdk.testing._default import default_coordinator
from participant_sdk.testing._faults import Fault

__all__ = ["Fault", "LocalCoordinator", "default_coordinator"]
