"""Opt in with `addopts = "-p participant_sdk.testing.pytest_plugin"` in pytest's settings."""

from collections.abc import Iterator

import pytest

from participant_sdk.testing._coordinator import LocalCoordinator
from participant_sdk.testing._default import default_coordinator, end_imports
from txcoord.wire import redirection


def pytest_addoption() -> None:
    # The earliest hook: with -p, it runs before any conftest.py imports the application.
    redirection.current.is_on = True


def pytest_configure() -> None:
    if address := redirection.current.escaped:
        raise pytest.UsageError(
            f"The application dialled the coordinator at {address} as it was imported, before "
            "txcoord's plugin was loaded. Load the plugin first, in pytest's settings: "
            f'addopts = "-p {__name__}"'
        )


def pytest_collection_finish() -> None:
    end_imports()


@pytest.fixture
def coordinator() -> Iterator[LocalCoordinator]:
    """A coordinator of the test's own, which the application's clients and participants use."""
    with default_coordinator() as local:
        yield local
