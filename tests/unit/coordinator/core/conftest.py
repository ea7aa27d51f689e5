import pytest

from tests.unit.coordinator.core.script import Script


@pytest.fixture
def start():
    """Makes a script with settings of its own."""
    scripts = []

    def start(**settings):
        scripts.append(Script(**settings))
        return scripts[-1]

    yield start
    for script in scripts:
        script.expect_nothing()


@pytest.fixture
def s(start):
    return start()
