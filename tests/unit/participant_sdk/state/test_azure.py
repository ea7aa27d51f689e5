"""On Azurite. A proxy plays what only the real service does: throttling, and empty pages."""

import asyncio
import base64
import itertools
import logging
import socket
import sys
from datetime import UTC, datetime, timedelta
from unittest import mock
from urllib.parse import parse_qs

import aiohttp
import pytest
from aiohttp import web
from azure.core.credentials import AzureNamedKeyCredential, AzureSasCredential
from azure.data import tables
from azure.data.tables.aio import TableClient
from yarl import URL

from participant_sdk import ResourceUnusable, StateStore, TransactionAborted
from participant_sdk.state._journaled import requests
from participant_sdk.state.azure import AzureTableStorage
from participant_sdk.state.storage import Changes
from participant_sdk.testing.contracts import STORAGE_CHECKS
from tests.support.waiting import until

# Too long for the head, so that it takes every kind of request.
LARGE = {"s/long": "x" * 40_000} | {f"s/{n}": f"{n}" for n in range(5)}


class Proxy:
    """Answers with `await meddle(request, forward)`."""

    def __init__(self, azurite, session):
        self._azurite, self._session = azurite, session
        self.meddle = lambda request, forward: forward()
        self.methods = []

    async def handle(self, request):
        body = await request.read()

        async def forward(**query):
            url = URL(f"http://127.0.0.1:{self._azurite.port}{request.raw_path}", encoded=True)
            url = url.update_query(query) if query else url
            send = self._session.request(request.method, url, headers=request.headers, data=body)
            async with send as response:
                headers = response.headers.copy()
                headers.popall("Transfer-Encoding", None)
                content = await response.read()
                return web.Response(status=response.status, headers=headers, body=content)

        self.methods.append(request.method)
        return await self.meddle(request, forward)


@pytest.fixture
async def proxy(azurite, azure_table):
    async with aiohttp.ClientSession(skip_auto_headers=["Content-Type"]) as session:
        proxy = Proxy(azurite, session)
        runner = web.ServerRunner(web.Server(proxy.handle, access_log=None))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        proxy.endpoint = f"http://127.0.0.1:{runner.addresses[0][1]}/{azurite.user}"
        credential = AzureNamedKeyCredential(azurite.user, azurite.key)
        proxy.client = TableClient(proxy.endpoint, azure_table.table_name, credential=credential)
        async with proxy.client:
            yield proxy
        await runner.cleanup()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_S", 0.05)


async def opened(client, name="a"):
    storage = AzureTableStorage(client, name)
    await storage.open("id")
    return storage


async def row_names(client):
    return {entity["RowKey"] async for entity in client.list_entities()}


async def busy(*_):
    return web.json_response({"odata.error": {"code": "ServerBusy"}}, status=503)


# It writes 6,000 entities, which takes Azurite a while.
SLOW = {"reads_beside_a_write_see_all_of_it_or_none": pytest.mark.matrix}


@pytest.mark.parametrize(
    "check",
    [pytest.param(c, id=c.__name__, marks=SLOW.get(c.__name__, ())) for c in STORAGE_CHECKS],
)
async def test_azure_table_keeps_the_storage_contract(azure_table, check):
    await check(lambda: AzureTableStorage(azure_table, "bank/3-of-8"))


@pytest.mark.parametrize("size_mib", [0, pytest.param(64, marks=pytest.mark.matrix)])
async def test_a_write_that_no_batch_could_hold_lands_and_leaves_nothing(azure_table, size_mib):
    values = {f"s/{n}": "v" * 300 for n in range(120)}
    values["n" * 512 + "/" + "\U0001f600" * 128] = "é" * (size_mib << 19) + "1"
    await (await opened(azure_table)).write(Changes(1, values=values))
    storage = await opened(azure_table)
    assert await storage.keys("", 1000) == sorted(values)
    some = sorted(values)[::40]
    assert await storage.read(some) == {key: values[key] for key in some}
    await storage.write(Changes(2, values=dict.fromkeys([*values, "s/never"])))
    await opened(azure_table)
    assert await row_names(azure_table) == {"head", "meta"}


async def test_stores_share_a_table(azure_table):
    names = ["a/b", "a-2fb", "é" * 128]
    # Together, so that each finds the table missing.
    made = await asyncio.gather(*(opened(azure_table, name) for name in names))
    stores = dict(zip(names, made, strict=True))
    for name, storage in stores.items():
        await storage.write(Changes(1, values={"s/a": name}))
    for name, storage in stores.items():
        assert await storage.read(["s/a"]) == {"s/a": name}


async def test_short_and_empty_pages_hide_nothing(proxy):
    async def page_badly(request, forward):
        if "$filter" not in request.query:
            return await forward()
        response = await forward(**{"$top": "2"})
        if "NextRowKey" in request.query:
            return response
        start = request.query["$filter"].split("'")[3]
        headers = {
            f"x-ms-continuation-Next{kind}Key": base64.b64encode(key.encode()).decode()
            for kind, key in (("Partition", "a"), ("Row", start))
        }
        return web.json_response({"value": []}, headers=headers)

    branches = {f"t{n}": "record" for n in range(5)}
    await (await opened(proxy.client)).write(Changes(1, branches=branches, values=LARGE))
    proxy.meddle = page_badly
    storage = AzureTableStorage(proxy.client, "a")
    assert (await storage.open("id")).branches == branches
    assert await storage.keys("", 100) == sorted(LARGE)


@pytest.mark.parametrize("lands", [False, True], ids=["throttled", "landed"])
async def test_each_write_may_fail_once(azure_table, proxy, lands):
    failed = set()

    async def fail_once(request, forward):
        body = await request.read()
        # What a request does, without the ids and versions that differ in a retry.
        kind = (request.method, request.path, len(body) // 200, b"DELETE" in body)
        if request.method == "GET" or kind in failed:
            return await forward()
        failed.add(kind)
        if lands:
            await forward()
        return await busy()

    proxy.meddle = fail_once
    storage = await opened(proxy.client)
    await storage.write(Changes(1, values=LARGE))
    await storage.write(Changes(2, values={"s/long": None}))
    assert len(failed) >= 7
    storage = await opened(azure_table)
    assert await storage.read(list(LARGE)) == {f"s/{n}": f"{n}" for n in range(5)}
    assert await row_names(azure_table) == {"head", "meta", *(f"v.s-2f{n}" for n in range(5))}


async def test_a_throttled_read_is_repeated_alone(azure_table, proxy):
    async def throttle(request, forward):
        return await (busy() if next(numbers) % 10 == 0 else forward())

    values, numbers = {f"s/{n}": "1" for n in range(20)}, itertools.count(1)
    await (await opened(azure_table)).write(Changes(1, values=values))
    storage, proxy.meddle = await opened(proxy.client), throttle
    assert await storage.read(list(values)) == values


async def test_a_table_that_is_being_deleted_is_not_blamed_on_a_rival(proxy, impatient):
    async def refuse_the_table(request, forward):
        is_creation = request.path.endswith("/Tables")
        error = {"odata.error": {"code": "TableBeingDeleted"}}
        return web.json_response(error, status=409) if is_creation else await forward()

    proxy.meddle = refuse_the_table
    with pytest.raises(ResourceUnusable, match="409 TableBeingDeleted"):
        await opened(proxy.client)


# Staging, the swap, two batches that apply, the swap, and two batches that clean up.
@pytest.mark.parametrize(
    "frozen_at", [3, *(pytest.param(n, marks=pytest.mark.matrix) for n in (1, 2, 4, 5, 6, 7))]
)
async def test_an_old_owner_frozen_at_any_write_does_no_harm(azure_table, proxy, frozen_at):
    writes, is_frozen, may_go_on = itertools.count(1), asyncio.Event(), asyncio.Event()

    async def freeze(request, forward):
        if request.method != "GET" and next(writes) == frozen_at:
            is_frozen.set()
            await may_go_on.wait()
        return await forward()

    await opened(azure_table)
    old, proxy.meddle = await opened(proxy.client), freeze
    values = {"s/a": "x" * 40_000, "s/b": None}
    writing = asyncio.create_task(old.write(Changes(1, values=values)))
    await is_frozen.wait()
    try:
        new = await opened(azure_table)
        assert await new.read(["s/a"]) == ({"s/a": values["s/a"]} if frozen_at > 2 else {})
        await new.write(Changes(2, values={"s/a": None, "s/b": "new"}))
        new = await opened(azure_table)
    finally:
        may_go_on.set()
    with pytest.raises(ResourceUnusable, match="no longer belongs"):
        await writing
    assert await new.read(["s/a", "s/b"]) == {"s/b": "new"}
    assert await row_names(azure_table) == {"head", "meta", "v.s-2fb"}


async def test_32_callers_need_less_than_one_write_for_each_transaction(proxy, world, client):
    await world.start(world.counter("a", StateStore(AzureTableStorage(proxy.client, "a"))))
    proxy.methods.clear()

    async def call(key):
        for value in range(10):
            await client.call("a", "set", key=key, value=value)

    await asyncio.gather(*(call(f"k{n}") for n in range(32)))
    await world.settled()
    assert len(proxy.methods) - proxy.methods.count("GET") < 320


async def test_a_running_participant_outlasts_an_outage(proxy, world, client, monkeypatch):
    await world.start(world.counter("a", StateStore(AzureTableStorage(proxy.client, "a"))))
    await client.call("a", "set", value=1)
    working, proxy.meddle = proxy.meddle, busy
    with monkeypatch.context() as patch:
        patch.setattr(requests, "PATIENCE_S", 0.05)
        with pytest.raises(TransactionAborted):
            async with client.transaction():
                await client.call("a", "set", value=2)
        proxy.methods.clear()
        await until(lambda: len(proxy.methods) > 5)
    proxy.meddle = working
    await client.run(lambda: client.call("a", "add", amount=10))
    assert await client.call("a", "get") == 11


@pytest.mark.parametrize(
    ("entity", "message"),
    [
        ({"PartitionKey": "users", "RowKey": "ida", "age": 7}, "holds other data"),
        ({"PartitionKey": "a", "RowKey": "head", "of": "department"}, "holds other data"),
        ({"PartitionKey": "a", "RowKey": "head", "txcoord": b"txcoord state 2\n"}, "has format 2"),
    ],
)
async def test_what_is_not_ours_is_refused_and_left_alone(azure_table, entity, message):
    await azure_table.create_table()
    await azure_table.create_entity(entity)
    with pytest.raises(ResourceUnusable, match=message):
        await opened(azure_table)
    assert [found async for found in azure_table.list_entities()] == [entity]


def signature(azurite, key):
    """For the account, as Azurite takes no batch under a signature for one table."""
    return tables.generate_account_sas(
        AzureNamedKeyCredential(azurite.user, key),
        tables.ResourceTypes(service=True, container=True, object=True),
        permission="rwdlacu",
        expiry=datetime.now(UTC) + timedelta(hours=1),
    )


@pytest.mark.parametrize("trouble", ["wrong signature", "unreachable", "busy"])
async def test_a_signature_is_in_no_error_and_no_log(azurite, proxy, impatient, caplog, trouble):
    table = proxy.client.table_name
    token = signature(azurite, base64.b64encode(b"wrong").decode())
    if trouble == "busy":
        proxy.meddle = busy
    # Bound but not listening, so that the port is ours and refuses connections.
    with socket.socket() as closed, caplog.at_level(logging.DEBUG):
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}/{azurite.user}"
        endpoint = nowhere if trouble == "unreachable" else proxy.endpoint
        async with TableClient(endpoint, table, credential=AzureSasCredential(token)) as client:
            with pytest.raises(ResourceUnusable, match=r'^State store "a" in .*\Z') as caught:
                await opened(client)
    assert "Request URL" in caplog.text
    secret = max(parse_qs(token)["sig"][0].replace("+", "/").split("/"), key=len).rstrip("=")
    assert secret not in caplog.text + str(caught.value)


async def test_a_signature_works_as_a_credential_and_is_refused_in_the_url(azurite, azure_table):
    table = azure_table.table_name
    credential = AzureSasCredential(signature(azurite, azurite.key))
    async with TableClient(azurite.endpoint, table, credential=credential) as client:
        await (await opened(client)).write(Changes(1, values=LARGE))
        assert await (await opened(client)).read(list(LARGE)) == LARGE
    async with TableClient(f"{azurite.endpoint}?{credential.signature}", table) as client:
        with pytest.raises(ValueError, match="AzureSasCredential"):
            AzureTableStorage(client, "a")


async def test_a_credential_that_may_not_delete_is_refused_at_the_start(proxy):
    async def refuse_deletes(request, forward):
        return web.Response(status=403) if b"DELETE" in await request.read() else await forward()

    proxy.meddle = refuse_deletes
    with pytest.raises(ResourceUnusable, match="refused with status 403"):
        await opened(proxy.client)


async def test_a_wrong_key_ends_the_process_with_one_line(azurite, world):
    program = """
import sys
from azure.data.tables.aio import TableClient
from participant_sdk import Participant, StateStore
from participant_sdk.state.azure import AzureTableStorage

table = TableClient.from_connection_string(sys.argv[1], "state")
Participant("a", StateStore(AzureTableStorage(table, "a")), address=sys.argv[2]).run()
"""
    wrong = azurite.connection_string.replace(azurite.key, base64.b64encode(b"wrong").decode())
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, wrong, world.address, stderr=asyncio.subprocess.PIPE
    )
    _, stderr = await process.communicate()
    [line] = stderr.decode().splitlines()
    assert process.returncode == 1
    assert line.startswith(
        f'State store "a" in the table "state" at 127.0.0.1:{azurite.port} was refused'
    )


def test_the_blocking_client_is_refused(azurite):
    with (
        tables.TableClient.from_connection_string(azurite.connection_string, "state") as client,
        pytest.raises(TypeError, match=r"needs an azure\.data\.tables\.aio\.TableClient"),
    ):
        AzureTableStorage(client, "a")


async def test_a_table_name_that_azure_does_not_allow_is_refused_with_the_rule(azurite):
    async with azurite.client("bank-a") as client:
        with pytest.raises(ValueError, match="3 to 63 letters and digits"):
            AzureTableStorage(client, "a")


@pytest.mark.parametrize("service", ["cosmos", "cosmosdb"])
def test_cosmos_db_is_refused(service):
    url = f"https://bank.table.{service}.invalid:443"
    client = mock.Mock(TableClient, url=url, table_name="state", credential="key")
    with pytest.raises(ValueError, match="Cosmos DB"):
        AzureTableStorage(client, "a")
