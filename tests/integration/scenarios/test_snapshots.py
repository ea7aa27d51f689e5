"""`client.snapshot`, on the example of a custom resource."""

import asyncio

import grpc
import httpx
import pytest

from examples.custom_resource.json_file import JsonFile
from participant_sdk import (
    AbortReason,
    Call,
    InvalidRequest,
    Participant,
    TransactionAborted,
    TransactionNotAllowed,
    TransactionOption,
    UnknownParticipant,
    sync,
)
from participant_sdk._participant.no_resource import NoResource
from participant_sdk.integrations.asgi import TransactionMiddleware
from participant_sdk.integrations.grpc import ServerInterceptor, client_interceptors
from participant_sdk.integrations.httpx import AsyncTransactionTransport
from tests.integration.workers.test_relay import start_worker
from tests.support.waiting import until
from txcoord.wire import ids


async def start_file(world, name):
    file = JsonFile(world.folder / name)
    file.participant = participant = world.participant(name, file)

    @participant.method(TransactionOption.CREATE_OR_JOIN)
    async def add(amount: int) -> None:
        await file.set("k", (await file.get("k") or 0) + amount)

    @participant.method(read_only=True)
    async def get() -> int:
        return await file.get("k") or 0

    await world.start(participant)
    return file


@pytest.fixture
async def files(world, monkeypatch):
    monkeypatch.setattr("participant_sdk._client.snapshot._RETRYING_S", 30)
    await world.start_daemon(snapshot_hold_s=30)
    return await start_file(world, "a"), await start_file(world, "b")


def transfer(client, amount=1):
    calls = [Call("a", "add", {"amount": -amount}), Call("b", "add", {"amount": amount})]
    return client.transact(calls)


async def outside(client, work):
    async with client.transaction(TransactionOption.SUPPRESS):
        return await work()


async def test_every_way_of_reading_sees_the_moment_at_which_the_snapshot_began(
    world, client, files
):
    a, b = files

    async def app(scope, receive, send):
        body = str(await b.get("k")).encode()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": body})

    served = httpx.ASGITransport(TransactionMiddleware(app, participant=b.participant))
    http = httpx.AsyncClient(transport=AsyncTransactionTransport("http://b", served))
    await transfer(client, 5)
    async with http, client.snapshot("a", "b"):
        await outside(client, lambda: transfer(client, 100))
        assert [await a.get("k"), await b.get("k")] == [-5, 5]
        assert await client.call("a", "get") == -5
        assert (await http.get("http://b/")).text == "5"
    await world.settled()


async def test_a_grpc_service_reads_from_the_snapshot(client, files):
    async def get(request, context):
        return str(await files[1].get("k")).encode()

    methods = {"Get": grpc.unary_unary_rpc_method_handler(get)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("B", methods)],
        interceptors=[ServerInterceptor(files[1].participant)],
    )
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    options = [("grpc.enable_http_proxy", 0)]
    try:
        await transfer(client, 5)
        async with (
            grpc.aio.insecure_channel(address, options, interceptors=client_interceptors()) as to,
            client.snapshot("a", "b"),
        ):
            await outside(client, lambda: transfer(client, 100))
            assert await to.unary_unary("/B/Get")(b"") == b"5"
    finally:
        await server.stop(None)


async def test_totals_are_exact_beside_one_shots_and_blocks_that_commit_in_one_trip(
    world, client, files
):
    a, b = files
    is_reading, moved = True, []

    async def move_here():
        await a.set("j", (await a.get("j") or 0) - 1)
        await b.set("j", (await b.get("j") or 0) + 1)

    async def keep(move):
        while is_reading:
            moved.append(await move())

    async def read():
        reported = len(moved)
        async with client.snapshot("a", "b"):
            amounts = [await file.get(key) or 0 for file in files for key in "jk"]
        assert sum(amounts) == 0
        assert sum(amounts[2:]) >= reported

    async with asyncio.TaskGroup() as writers:
        writers.create_task(keep(lambda: client.run(move_here)))
        writers.create_task(keep(lambda: transfer(client)))
        await until(lambda: moved)
        for _ in range(3):
            await asyncio.gather(read(), read(), read())
        is_reading = False
    stats = world.daemon.engine.stats
    assert (stats.snapshots, sum(stats.hold_s.counts) < 9) == (9, True)


async def test_a_hold_does_not_wait_for_acknowledgements_to_collect(client, files, monkeypatch):
    monkeypatch.setattr("participant_sdk._participant.local._COLLECT_S", 3600)
    async with client.transaction():
        await files[0].set("k", 1)
    async with client.snapshot("a"):
        assert await files[0].get("k") == 1
    for collecting in list(files[0].participant._host.branches.chores):
        collecting.cancel()


async def test_the_blocking_client_takes_snapshots(world, client, files):
    def read():
        with sync.Client(world.address) as blocking, blocking.snapshot("a", "b"):
            first = blocking.call("a", "get")
            with blocking.transaction(TransactionOption.SUPPRESS):
                blocking.call("b", "add", amount=7)
            return first, blocking.call("b", "get")

    await transfer(client)
    assert await asyncio.to_thread(read) == (-1, 1)


async def test_a_request_is_relayed_to_the_replica_that_has_the_snapshot(world, client):
    await world.start_daemon(snapshot_hold_s=30)
    workers = [await start_worker(world, process) for process in ("one", "two")]
    async with client.snapshot("service") as snapshot:
        places = {await w.serve(snapshot.headers()[ids.HEADER_NAME], b"") for w in workers}
        places |= {(await client.call("service", "where")).encode() for _ in workers}
    assert len(places) == 1


async def test_the_replica_in_the_callers_process_takes_the_snapshot(world, client):
    await world.start_daemon(snapshot_hold_s=30)
    await start_worker(world, "elsewhere")
    here = await world.start(Participant("service", address=world.address))
    for _ in range(3):
        async with client.snapshot("service") as snapshot:
            assert snapshot.id in here._host.branches.table


@pytest.mark.parametrize("way", ["here", "call", "enqueue"])
async def test_a_write_is_refused(world, client, files, way):
    with pytest.raises(TransactionAborted) as raised:
        async with client.snapshot("a") as snapshot:
            if way == "enqueue":
                snapshot.enqueue(Call("a", "add", {"amount": 1}))
            await (files[0].set("k", 1) if way == "here" else client.call("a", "add", amount=1))
    assert raised.value.reason is AbortReason.READ_ONLY_VIOLATED
    assert await client.call("a", "get") == 0
    await world.settled()


@pytest.mark.parametrize("way", ["here", "call", "header", "away"])
async def test_a_participant_that_was_not_listed_is_refused(world, client, files, way):
    b, values = files[1], []
    if way == "away":
        await world.stop(b.participant)
    with pytest.raises(InvalidRequest, match='"b" is not part of this snapshot'):
        async with client.snapshot("a") as snapshot:
            if way == "header":
                async with b.participant.join(snapshot.headers()[ids.HEADER_NAME]):
                    values.append(await b.get("k"))
            values.append(await (b.get("k") if way == "here" else client.call("b", "get")))
    assert values == []
    await world.settled()


class Older(NoResource):
    take_snapshot = None


async def test_what_cannot_take_part_is_refused_with_the_way_out(world, client, files):
    await world.start(world.counter("state"), world.participant("older", Older()))
    for name, error, words in [
        ("state", InvalidRequest, r"read it in client.transaction\(read_only=True\)"),
        ("older", InvalidRequest, "Upgrade its SDK"),
        ("nobody", UnknownParticipant, "has ever attached"),
        (["a", "b"], InvalidRequest, "participant name"),
    ]:
        with pytest.raises(error, match=words):
            async with client.snapshot("a", name):
                pass
    with pytest.raises(InvalidRequest, match="Name the participants"):
        client.snapshot()


async def test_a_snapshot_inside_a_transaction_is_refused(client, files):
    with pytest.raises(TransactionNotAllowed, match="SUPPRESS"):
        async with client.transaction(), client.snapshot("a"):
            pass


async def test_a_slow_participant_fails_the_snapshot_and_commits_go_on(world, client, files):
    await world.start_daemon(snapshot_hold_s=0.03)
    is_taking = asyncio.Event()

    async def hang(_):
        is_taking.set()
        await asyncio.Future()

    async def read():
        async with client.snapshot("a", "b"):
            pass

    files[1].take_snapshot = hang
    reading = asyncio.create_task(read())
    await is_taking.wait()
    await transfer(client)
    with pytest.raises(TransactionAborted, match=r"held for 30 ms.* had yet to ") as raised:
        await reading
    assert (raised.value.reason, raised.value.retryable) == (AbortReason.SNAPSHOT_TIMEOUT, True)
    async with httpx.AsyncClient() as http:
        metrics = (await http.get(f"http://{world.daemon.http_address}/metrics")).text
    assert 'txcoord_snapshot_failures_total{reason="snapshot_timeout"} 3.0' in metrics
    assert "txcoord_snapshot_hold_seconds_count 3.0" in metrics
    await world.settled()


async def test_a_missed_hold_is_tried_again(world, client, files):
    await world.start_daemon(snapshot_hold_s=0.2)
    takes = [files[1].take_snapshot, lambda _: asyncio.Future()]
    files[1].take_snapshot = lambda id_: (takes.pop() if takes[1:] else takes[0])(id_)
    await transfer(client)
    async with client.snapshot("a", "b"):
        assert await files[1].get("k") == 1
    await world.settled()


async def test_a_participant_that_froze_in_the_hold_is_named_promptly(
    world, client, files, monkeypatch
):
    monkeypatch.setattr("participant_sdk._client.snapshot._RETRYING_S", 0.3)
    await world.start_daemon(snapshot_hold_s=0.03, transaction_timeout_s=3600)

    async def freeze(_):
        files[1].open_snapshot = lambda _: asyncio.Future()
        await asyncio.Future()

    files[1].take_snapshot = freeze
    await transfer(client)
    with pytest.raises(TransactionAborted, match=r"held for 30 ms.* had yet to "):
        async with asyncio.timeout(8), client.snapshot("b"):
            pass
    await world.settled()


@pytest.mark.parametrize("who", ["coordinator", "participant"])
async def test_stopping_does_not_wait_for_a_snapshot(world, client, files, monkeypatch, who):
    with pytest.raises(TransactionAborted) as raised, monkeypatch.context() as patch:
        patch.setattr("participant_sdk._participant.runner._STOP_GRACE_S", 3600)
        async with asyncio.timeout(10), client.snapshot("a"):
            if who == "participant":
                await world.stop(files[0].participant)
            else:
                await world.daemon.engine.stop(3600)
                await world.start_daemon()
    assert raised.value.retryable


async def test_a_resource_that_fails_is_named(world, client, files):
    async def refuse(_):
        raise OSError("no more connections")

    files[1].open_snapshot = refuse
    with pytest.raises(TransactionAborted, match='"b" could not take a snapshot: no more conn'):
        async with client.snapshot("a", "b"):
            pass
    await world.settled()


async def test_a_cancelled_caller_leaves_nothing(world, client, files):
    files[1].open_snapshot = lambda _: asyncio.Future()
    entering = asyncio.create_task(client.snapshot("a", "b").__aenter__())
    await until(lambda: files[1].participant._host.branches.table)
    entering.cancel()
    await world.settled()


async def test_a_snapshot_outlasts_the_transaction_timeout_and_raises_no_alarm(
    world, client, files
):
    await world.start_daemon(snapshot_hold_s=30, transaction_timeout_s=1)
    async with client.snapshot("a") as snapshot:
        transaction = world.core.transactions.open[snapshot.id]
        assert transaction.deadline_s - transaction.began_s > 23 * 3600
        assert world.daemon.engine.gauges().oldest_age_s == 0


async def test_a_snapshot_that_was_lost_never_reads_anew(world, client, files):
    values = []
    with pytest.raises(TransactionAborted) as raised:
        async with client.snapshot("a", "b"):
            await world.start_daemon(snapshot_hold_s=30)
            await outside(client, lambda: transfer(client))
            values.append(await files[1].get("k"))
    assert (values, raised.value.retryable) == ([], True)
