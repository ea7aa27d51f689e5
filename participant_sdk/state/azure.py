"""State storage in Azure Table Storage. A store is one partition, and a row is one entity."""

import contextlib
import re
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk._base.values.codec import check_name
from participant_sdk.state._journaled import names
from participant_sdk.state._journaled.requests import repeat
from participant_sdk.state._journaled.rows import HEAD, Conflict, Fence, Item, RowValues, all_of
from participant_sdk.state._journaled.storage import JournaledStorage

try:
    from azure.core import MatchConditions
    from azure.core.exceptions import HttpResponseError
    from azure.data.tables import TableEntity, UpdateMode
    from azure.data.tables.aio import TableClient
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'AzureTableStorage needs {error.name}. In the txcoord folder, run: pip install ".[azure]"'
    ) from None

__all__ = ["AzureTableStorage"]

# The one property of our entities.
_VALUE = "txcoord"
# The journal repeats requests. The client's own retries wait for minutes, and may read a replica.
_ONCE: dict[str, Any] = {"retry_total": 0}
_NOT_FOUND, _EXISTS, _CHANGED = 404, 409, 412
_RANGE = "PartitionKey eq @partition and RowKey ge @start and RowKey lt @end"
_PLAIN_NAME = re.compile(r"[-\w]+", re.ASCII)
_TABLE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]{2,62}")
_closers: dict[TableClient, AsyncGenerator[None, None]] = {}


class AzureTableStorage(JournaledStorage):
    """The store called `name` in a table, which is created if need be. Stores may share a table.

    If the caller has not closed the client by the end of its event loop, it is closed then.
    """

    def __init__(self, table_client: TableClient, name: str) -> None:
        _check_client(table_client)
        check_name(name, "store name")
        server = urlsplit(table_client.url).netloc.rpartition("@")[2]
        title = f'State store "{name}" in the table "{table_client.table_name}" at {server}'
        super().__init__(_Entities(table_client, name, title), title)


def _check_client(client: TableClient) -> None:
    if not isinstance(client, TableClient):
        raise TypeError(
            "AzureTableStorage needs an azure.data.tables.aio.TableClient, not "
            f"{type(client).__module__}.{type(client).__name__}."
        )
    if client.credential is None:
        raise ValueError(
            "The Azure client leaves a signature that is in its URL out of batches. "
            "Pass it as credential=AzureSasCredential(token) instead."
        )
    if ".table.cosmos" in (urlsplit(client.url).hostname or ""):
        raise ValueError(
            "Cosmos DB lists rows in no order and takes only short keys, so it would lose state. "
            "Give AzureTableStorage a table in a storage account."
        )
    if not _TABLE_NAME.fullmatch(client.table_name):
        raise ValueError(
            "The name of an Azure table must be 3 to 63 letters and digits, and start with a "
            f"letter, not {client.table_name!r}."
        )


class _Entities:
    """Each batch also touches the head, at the version that the fence saw. So none lands late."""

    # A batch takes 100 entities.
    group_size = 99

    def __init__(self, client: TableClient, name: str, title: str) -> None:
        self._client = client
        self._partition = name if _PLAIN_NAME.fullmatch(name) else "." + names.name_of(name)
        self._title = title

    async def open(self) -> None:
        if self._client not in _closers:
            _closers[self._client] = _close_with_the_loop(self._client)
            await anext(_closers[self._client])

    async def close(self) -> None:
        """Leaves the client open, as it may be shared, and a closed one cannot be used again."""

    async def is_vacant(self) -> bool:
        with self._request(_NOT_FOUND):
            async for entity in self._client.list_entities(results_per_page=1, **_ONCE):
                if _VALUE not in entity:
                    return False
                break
            return not await self.scan("", "~~", 1)
        # If another process has just created it, the next try finds it.
        with self._request():
            await self._client.create_table(**_ONCE)
        return True

    async def get(self, name: str) -> Item | None:
        with self._request(_NOT_FOUND):
            entity = await self._client.get_entity(self._partition, name, **_ONCE)
            return Item(name, _value_of(entity), entity.metadata["etag"])
        return None

    async def put(self, name: str, value: bytes, version: Any | None) -> Any | None:
        entity = self._entity(name, value)
        with self._request(_NOT_FOUND, _EXISTS, _CHANGED):
            if version is None:
                return (await self._client.create_entity(entity, **_ONCE))["etag"]
            options = _if_version(version) | _ONCE
            return (await self._client.update_entity(entity, UpdateMode.REPLACE, **options))["etag"]
        return None

    async def read(self, names: Sequence[str]) -> RowValues:
        # A filter that names several rows would scan the whole partition.
        items = await all_of(repeat(self.get, name) for name in names)
        return {item.key: item.value for item in items if item}

    async def scan(self, start: str, end: str, limit: int) -> RowValues:
        bounds = {"partition": self._partition, "start": start, "end": end}
        with self._request():
            entities = self._client.query_entities(
                _RANGE, parameters=bounds, results_per_page=limit, **_ONCE
            )
            # A page may be empty though more follow.
            async for page in entities.by_page():
                if rows := {entity["RowKey"]: _value_of(entity) async for entity in page}:
                    return rows
        return {}

    async def write(self, rows: RowValues, position: int, fence: Fence) -> None:
        # Deleting a missing entity would undo its batch, so those to delete are first written too.
        upserts = [
            ("upsert", self._entity(name, value or b"-"), {"mode": UpdateMode.REPLACE})
            for name, value in rows.items()
        ]
        version = await self._batch(upserts, position, await fence())
        if deletes := [("delete", self._key(name)) for name in rows if rows[name] is None]:
            await self._batch(deletes, position, version)

    async def _batch(self, operations: Sequence[Any], position: int, version: Any) -> Any:
        head = self._key(HEAD) | {"applying": str(position)}
        touch = ("update", head, {"mode": UpdateMode.MERGE} | _if_version(version))
        with self._request(_NOT_FOUND, _CHANGED):
            return (await self._client.submit_transaction([touch, *operations], **_ONCE))[0]["etag"]
        raise Conflict

    def _key(self, name: str) -> dict[str, Any]:
        return {"PartitionKey": self._partition, "RowKey": name}

    def _entity(self, name: str, value: bytes) -> dict[str, Any]:
        return self._key(name) | {_VALUE: value}

    @contextlib.contextmanager
    def _request(self, *expected: int) -> Iterator[None]:
        """Swallows the expected statuses. The server's own words may quote a signature."""
        try:
            yield
        except HttpResponseError as error:
            status = error.status_code
            if status is None:
                raise
            if status in (401, 403):
                raise ResourceUnusable(
                    f"{self._title} was refused with status {status}. Check the client's "
                    "credential: it must be valid, and be allowed to read, add, update and delete "
                    "entities, and create the table if it is missing."
                ) from None
            if status not in expected:
                # The client gives the codes that it knows as an enum.
                code = getattr(error, "error_code", None) or error.reason
                answer = f"{status} {getattr(code, 'value', code)}"
                raise ConnectionError(f"It answers {answer}.") from None


def _if_version(version: Any) -> dict[str, Any]:
    return {"etag": version, "match_condition": MatchConditions.IfNotModified}


def _value_of(entity: TableEntity) -> bytes:
    value = entity.get(_VALUE)
    return value if isinstance(value, bytes) else b""


async def _close_with_the_loop(client: TableClient) -> AsyncGenerator[None, None]:
    """A loop ends its generators last. `Participant.run` gives its caller no other chance."""
    try:
        yield
    finally:
        del _closers[client]
        await client.close()
