"""What a standby says, and how everyone finds the leader."""

import asyncio
import re
import socket
from random import Random
from unittest.mock import AsyncMock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status
from playwright.async_api import expect

from coordinator.cli.demo.cluster import free_addresses
from coordinator.log.shared import Lease
from coordinator.runtime.engine import Role
from coordinator.runtime.standby import Standby
from coordinator.server import bootstrap
from coordinator.server.security import Security
from participant_sdk import Call, Client, CoordinatorUnavailable, Outcome, PermissionDenied
from tests.integration.failover.site import command, get
from tests.integration.operating.browser import chromium
from tests.support.waiting import until
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire import grpc_link

ADD = [Call("a", "add", {"amount": 1})]


async def test_a_standby_says_so_in_readyz_health_metrics_and_a_definite_refusal(site):
    leader, standby = await site.add_daemon(), await site.add_daemon()
    assert await get(leader, "/readyz") == (200, "ready\n")
    assert await get(standby, "/readyz") == (503, "standby\n")
    assert await get(standby, "/healthz") == (200, "ok\n")
    assert 'txcoord_role{role="leader"} 1.0' in (await get(leader, "/metrics"))[1]
    assert 'txcoord_role{role="standby"} 1.0' in (await get(standby, "/metrics"))[1]
    assert (await command("ready", "--http-listen", standby.http_address)).output == "standby\n"
    assert (await command("ready", "--address", standby.address)).exit_code == 1
    methods = wire.DESCRIPTOR.services_by_name["Coordinator"].methods_by_name
    async with grpc_link.open_channel(standby.address) as channel:
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.NOT_SERVING
        call = grpc_link.bind(channel, methods["Begin"])(wire.BeginRequest())
        assert "is a standby" in await call.details()
        assert await call.code() is grpc.StatusCode.UNAVAILABLE
        assert b"NOT_SERVING" in (await rpc_status.aio.from_call(call)).SerializeToString()
        # The leader may have committed it, so this refusal must not be definite.
        request = wire.CommitRequest(transaction_id=site.core.history.new_id())
        call = grpc_link.bind(channel, methods["Commit"])(request)
        assert "is a standby" in await call.details()
        assert await rpc_status.aio.from_call(call) is None


async def test_the_status_page_and_command_show_who_leads(site):
    leader, standby = await site.add_daemon(), await site.add_daemon()
    async with chromium() as browser:
        page = await browser.new_page()
        for daemon, text in ((leader, "Throughput"), (standby, "on the leader's page")):
            await page.goto(f"http://{daemon.http_address}/")
            for expected in ("High availability", "not synchronous", text):
                await expect(page.locator("main")).to_contain_text(expected)
            await expect(page.locator("td .badge").first).to_have_text(str(daemon.engine.role))
    status = await command("status", "--address", site.address)
    assert "with a lease of 600 s; replication is not synchronous" in status.output


async def test_a_handover_carries_decisions_operation_ids_and_the_clock(site):
    first, second = await site.add_daemon(), await site.add_daemon()
    client = await site.client()
    await site.start(site.counter("a"))
    assert await client.transact(ADD, operation_id="order") == [1]
    async with client.transaction() as transaction:
        await client.call("a", "add", amount=1)
    elapsed_ms = site.core.clock.elapsed_ms
    await site.remove(first)
    assert await client.transact(ADD, operation_id="order") == [1]
    assert await client.outcome(transaction_id=transaction.id) is Outcome.COMMITTED
    assert await client.transact(ADD) == [3]
    assert site.core.clock.elapsed_ms >= elapsed_ms
    assert site.core.history.gaps == 0
    assert "txcoord_takeovers_total 1.0" in (await get(second, "/metrics"))[1]


async def test_a_silent_address_in_the_list_delays_nobody(site, monkeypatch):
    monkeypatch.setattr(grpc_link, "CONNECT_TIMEOUT_S", 600)
    await site.add_daemon()
    await site.add_daemon()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        site.address = f" 127.0.0.1:{silent.getsockname()[1]}, {site.address},"
        await site.start(site.counter("a"))
        assert await (await site.client()).transact(ADD) == [1]


async def test_the_command_line_finds_the_leader_in_a_list(site):
    leader, standby = await site.add_daemon(listen=free_addresses(1)[0]), await site.add_daemon()
    await site.start(site.counter("a"))
    result = await command("participants", "--address", f"{standby.address}, {leader.address}")
    assert (result.exit_code, "attached" in result.output) == (0, True)
    named = f"the leader at {leader.address}"
    assert leader.address in (await get(standby, "/search.json?id=order-1"))[1]
    result = await command("participants", "--address", standby.address)
    assert (result.exit_code, named in result.output) == (1, True)
    third = await site.add_daemon()
    result = await command("participants", "--address", f"{standby.address},{third.address}")
    assert (result.exit_code, result.output.count(named)) == (1, 2)


async def test_the_command_line_says_that_the_log_is_down_and_not_that_no_daemon_runs(site):
    daemons = [await site.add_daemon() for _ in range(2)]

    async def down(*_):
        raise ConnectionError("The database is down.")

    for daemon in daemons:
        daemon.engine.log.watch = daemon.engine.log.write = down
    daemons[0].engine.epoch.step(daemons[0].engine.epoch.core.request_write)
    await until(lambda: all(daemon.engine.role == "waiting" for daemon in daemons))
    for address, count in ((site.address, 2), (daemons[1].address, 1)):
        output = (await command("status", "--address", address)).output
        assert output.count("The log is not open") == count and "running?" not in output


async def test_a_client_that_knows_only_a_standby_is_told_why(site):
    await site.add_daemon()
    async with Client((await site.add_daemon()).address) as client:

        async def says_standby():
            with pytest.raises(CoordinatorUnavailable) as refusal:
                await client.transact(ADD, timeout=0.1)
            return "standby" in str(refusal.value)

        await until(says_standby)


async def test_a_standby_asks_for_the_same_tokens_as_the_leader(site):
    site.security = Security(bootstrap_folder=site.folder)
    leader = await site.add_daemon()
    site.security = Security()
    standby = await site.add_daemon()

    async def answers(status, token=None):
        return (await get(standby, "/metrics", token))[0] == status

    assert await answers(200)
    admin = bootstrap.leave(site.folder, "admin")
    where = ("--address", site.address)
    made = await command("token", "create", "m", "--role=monitor", *where, token=admin)
    monitor = re.search(r"txc_\w+", made.stdout)[0]
    await until(lambda: answers(200, monitor))
    assert await answers(401)
    # From its first moment.
    assert (await get(await site.add_daemon(), "/metrics"))[0] == 401
    await command("token", "revoke", monitor, "--yes", *where, token=admin)
    await until(lambda: answers(503, monitor))
    async with Client(site.address, token=monitor) as client:
        with pytest.raises(PermissionDenied):
            await client.transact(ADD)
    await site.remove(leader)
    await site.leader()
    assert "token revoke" in (await command("audit", "--address", site.address, token=admin)).output


async def test_of_daemons_that_start_together_on_an_empty_database_one_leads(site):
    daemons = await asyncio.gather(*(site.add_daemon() for _ in range(4)))
    assert sorted(d.engine.role for d in daemons) == [Role.LEADER, *[Role.STANDBY] * 3]


@pytest.mark.parametrize(
    ("position", "false_starts", "patience_s"), [(5, 3, 4), (0, 0, 4), (0, 2, 16), (0, 99, 64)]
)
async def test_a_standby_waits_longer_for_leaders_that_keep_failing_to_recover(
    position, false_starts, patience_s
):
    log, now_s = AsyncMock(), 0
    log.watch.return_value = Lease("epoch", position, "other", 4, True, false_starts)
    standby = Standby(log, 1, lambda: now_s)
    for now_s in (100, 100 + patience_s - 0.1, 100 + patience_s):
        taken = await standby.take_over_if_free(await standby.look(), Random(0), restored=False)
        assert (taken is not None) == (now_s == 100 + patience_s)


async def test_a_standby_stops_at_once_while_its_database_is_silent(site, monkeypatch):
    monkeypatch.setattr("coordinator.runtime.standby._WATCH_TIMEOUT_S", 600)
    await site.add_daemon()
    standby, is_asking = await site.add_daemon(), asyncio.Event()

    async def hang(_):
        is_asking.set()
        await asyncio.Event().wait()

    standby.engine.log.watch = hang
    await is_asking.wait()
    await site.remove(standby)
    assert standby.engine.stats.log_failures == 0


async def test_a_restore_cannot_be_declared_beside_a_leader(site):
    leader = await site.add_daemon()
    result = await command("mark-restored", site.url)
    assert (result.exit_code, "declared too late" in result.output) == (1, True)
    assert leader.engine.is_ready
