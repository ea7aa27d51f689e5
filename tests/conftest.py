import os
import signal
import sys

import pytest
import structlog

from tests.support.world import World

pytest_plugins = [
    "tests.support.databases",
    "tests.support.key_values",
    "tests.support.redis",
    "tests.support.node",
]

# A developer's own settings must not send a test to their deployment.
for _name in [name for name in os.environ if name.startswith("TXCOORD_")]:
    del os.environ[_name]
# Nor may root's commands turn to a systemd unit that is installed here.
os.environ["TXCOORD_UNIT_OPTIONS"] = ""

_STDERR = sys.stderr


@pytest.fixture(autouse=True)
def daemon_logs_to_stderr():
    """By default it logs to whatever is stdout, such as a command's JSON output.

    Set for each test, since an earlier one may have run `serve` or reset the configuration.
    """
    structlog.reset_defaults()
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(_STDERR))


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell's background job starts with it ignored, and an earlier `serve` may have taken it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
async def world(tmp_path):
    world = World(tmp_path)
    await world.start_daemon()
    yield world
    await world.close()


@pytest.fixture
async def client(world):
    return await world.client()
