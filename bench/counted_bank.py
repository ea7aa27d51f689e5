"""A bank that counts its requests to its storage: python -m bench.counted_bank NAME KIND PLACE"""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from coordinator.cli.demo.bank import make_bank
from participant_sdk import StateStore
from participant_sdk.state._locations import locate
from participant_sdk.state._redis import url
from participant_sdk.state.bridge import KeyValueBridge
from participant_sdk.state.storage import StateStorage

_requests = {"write": 0, "read": 0}


def _count(owner: object, **kinds: str) -> None:
    def counted(method: Callable[..., Awaitable[Any]], kind: str) -> Callable[..., Awaitable[Any]]:
        def call(*arguments: object) -> Awaitable[Any]:
            _requests[kind] += 1
            return method(*arguments)

        return call

    for name, kind in kinds.items():
        setattr(owner, name, counted(getattr(owner, name), kind))


def _sqlite(name: str, folder: str) -> StateStorage:
    storage = locate(folder).storage_for(name)
    _count(storage, write="write", read="read", keys="read")
    return storage


def _redis(name: str, address: str) -> StateStorage:
    from participant_sdk.state._redis.store import RedisStore

    store = RedisStore(url.parse(address), name)
    _count(store, put="write", delete="write", get="read", scan="read")
    return KeyValueBridge(store)


def _azure(name: str, connection_string: str) -> StateStorage:
    from azure.data.tables.aio import TableClient

    from participant_sdk.state.azure import AzureTableStorage

    def count(request: Any) -> None:
        _requests["read" if request.http_request.method == "GET" else "write"] += 1

    client = TableClient.from_connection_string(connection_string, "bench", raw_request_hook=count)
    return AzureTableStorage(client, name)


STORAGES = {"SQLite": _sqlite, "Redis": _redis, "Azure Table": _azure}


def main(name: str, kind: str, place: str) -> None:
    bank = make_bank(name, StateStore(STORAGES[kind](name, place)))

    @bank.method
    async def requests() -> dict[str, int]:
        return _requests

    bank.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
