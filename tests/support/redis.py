"""Real Redis servers. `redis` is an empty one that is shared, and `private_redis` starts more."""

import contextlib

import pytest

from tests.support.databases import installed
from throwaway.redis import RedisServer


@pytest.fixture(scope="session")
def redis_server():
    with installed(RedisServer)() as server:
        yield server


@pytest.fixture
def redis(redis_server):
    redis_server.command("FLUSHALL")
    return redis_server


@pytest.fixture
def private_redis():
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(installed(RedisServer)(**settings))
