"""Orleans' scenarios, with every store in one Redis."""

import pytest

from participant_sdk import StateStore
from tests.integration.scenarios.test_orleans_scenarios import *  # noqa: F403


@pytest.fixture
def world(redis, world):
    counter = world.counter
    world.counter = lambda name, **settings: counter(name, StateStore(redis.url(), **settings))
    yield world
    assert redis.command("DBSIZE")
