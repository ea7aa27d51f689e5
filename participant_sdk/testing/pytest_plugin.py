"""Opt in with `pytest_plugins = ["participant_sdk.testing.pytest_plugin"]` in conftest.py."""

from collections.abc import Iterator

import pytest

from participant_sdk.testing import LocalCoordinator
from txcoord.wire.credentials import VARIABLES


@pytest.fixture
def coordinator(monkeypatch: pytest.MonkeyPatch) -> Iterator[LocalCoordinator]:
    """A coordinator of the test's own, and the default of each client and participant it makes."""
    # A token or TLS setting in the developer's shell is for their own deployment.
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with LocalCoordinator() as local:
        monkeypatch.setenv("TXCOORD_ADDRESS", local.address)
        yield local
