import asyncio
import contextlib
import json

import pytest

from participant_sdk import Call, ResourceUnusable, StateStore, TransactionAborted
from participant_sdk.state._journaled import requests
from participant_sdk.state._journaled.rows import HEAD
from participant_sdk.state._redis import connection
from participant_sdk.state._redis.store import RedisStore, redis_storage
from participant_sdk.state._redis.url import parse
from participant_sdk.testing.contracts import KEY_VALUE_CHECKS, STORAGE_CHECKS
from tests.faults.proxy import UP, Proxy
from tests.integration.operating.console import cli
from tests.support.secured import Authority
from tests.support.waiting import until
from throwaway.server import free_port


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_S", 0.1)


@pytest.mark.parametrize("check", STORAGE_CHECKS, ids=lambda check: check.__name__)
async def test_it_keeps_the_storage_contract(redis, check):
    await check(lambda: redis_storage(parse(redis.url()), "bank/3-of-8"))


@pytest.mark.parametrize("check", KEY_VALUE_CHECKS, ids=lambda check: check.__name__)
async def test_it_keeps_the_key_value_contract(redis, check):
    await check(lambda: RedisStore(parse(redis.url()), "bank"))


def counter(world, url, name="a"):
    return world.counter(name, StateStore(url))


async def refusal(world, url, password):
    """The one line that stops a participant."""
    with pytest.raises(ResourceUnusable) as caught:
        await world.start(counter(world, url))
    assert "\n" not in str(caught.value) and password not in str(caught.value)
    return str(caught.value)


async def doctor(world, url):
    result = await cli(world, "doctor", url, "--json")
    assert parse(url).keywords["password"] not in result.output
    findings = json.loads(result.stdout)["findings"]
    assert result.exit_code == any(finding["level"] == "fail" for finding in findings)
    return [f"{f['level']} {f['detail']} {f['fix']}" for f in findings if f["level"] != "ok"]


async def test_stores_on_one_server_do_not_mix(redis, world, client):
    names = ["a", "a}:keys", "a:values", "a/0-of-1 é*"]
    await world.start(*(counter(world, redis.url(), name) for name in names))
    await client.transact([Call(name, "add", {"amount": n}) for n, name in enumerate(names)])
    await world.settled()
    for participant in list(world._participants):
        await world.stop(participant)
        await world.start(counter(world, redis.url(), participant.name))
    assert await client.transact([Call(name, "get") for name in names]) == [0, 1, 2, 3]
    assert await doctor(world, redis.url()) == []
    assert redis.command("DBSIZE") == 2 * len(names)


@pytest.mark.parametrize(
    ("setting", "wrong", "right"),
    [
        ("appendonly", "no", "yes"),
        ("appendfsync", "everysec", "always"),
        ("no-appendfsync-on-rewrite", "yes", "no"),
        ("maxmemory-policy", "allkeys-lru", "noeviction"),
    ],
)
async def test_a_server_that_can_lose_writes_is_refused_with_the_fix(
    private_redis, world, monkeypatch, setting, wrong, right
):
    server = private_redis(**{setting: wrong})
    for url in (server.url(), f"{server.url()}?durable=yes"):
        assert f"`{setting} {right}`" in await refusal(world, url, server.password)
    [finding] = await doctor(world, server.url())
    assert finding.startswith("fail") and f"`{setting} {right}`" in finding
    assert server.command("DBSIZE") == 0
    server.command("CONFIG", "SET", setting, right)
    monkeypatch.setattr(requests, "PATIENCE_S", 30)
    await world.start(counter(world, server.url()))


async def test_a_server_is_not_used_until_its_first_append_only_file_is_whole(private_redis, world):
    server = private_redis(appendonly="no", rdb_key_save_delay=60_000_000)
    server.command("SET", "another application's", 1)
    server.command("CONFIG", "SET", "appendonly", "yes")
    assert "first append-only file" in await refusal(world, server.url(), server.password)


async def test_a_server_that_hides_its_settings_must_be_vouched_for(private_redis, world):
    server = private_redis(rename_command='CONFIG ""')
    assert "?durable=yes" in await refusal(world, server.url(), server.password)
    url = f"{server.url()}?durable=yes"
    assert [finding[:4] for finding in await doctor(world, url)] == ["warn", "warn"]
    await world.stop(await world.start(counter(world, url)))
    server.restart(appendonly="no")
    assert "appendonly no" in await refusal(world, url, server.password)


async def test_a_server_that_is_loading_is_not_judged_yet(private_redis):
    server = private_redis(rename_command='CONFIG ""')
    server.command("EVAL", "for n = 1, 3000 do redis.call('SET', n, n) end", 0)
    store, causes = RedisStore(parse(f"{server.url()}?durable=yes"), "a"), set()

    async def meets_it_loading():
        restarting = asyncio.create_task(asyncio.to_thread(server.restart, key_load_delay=100))
        try:
            while not restarting.done():
                try:
                    await store.open()
                except ConnectionError as error:
                    causes.add(str(error))
        finally:
            await store.close()
            await restarting
        return any("loading" in cause for cause in causes)

    # While it loads, it answers only now and then, and a login may need all of those moments.
    await until(meets_it_loading)
    assert "the server is still loading its data" in causes


async def test_each_call_gets_its_own_reply_while_the_store_is_opened_again(redis):
    store = RedisStore(parse(redis.url()), "a")
    await store.open()

    async def read(key):
        await store.put(key, key.encode(), None)
        started.append(key)
        while not is_over:
            with contextlib.suppress(ConnectionError):
                assert (await store.get(key)).value == key.encode()
                answered.append(key)
            await asyncio.sleep(0)

    is_over, started, answered = False, [], []
    async with asyncio.TaskGroup() as group:
        for key in "abcd":
            group.create_task(read(key))
        await until(lambda: len(started) == 4)
        for _ in range(20):
            await store.close()
            await store.open()
        is_over = True
    await store.close()
    assert set(answered) == set("abcd")


async def test_a_setting_that_changes_stops_the_participant(private_redis, world, monkeypatch):
    monkeypatch.setattr(connection, "RECHECK_S", 0)
    server = private_redis()
    with pytest.raises(ResourceUnusable, match="appendfsync no"):
        async with counter(world, server.url()) as participant:
            server.command("CONFIG", "SET", "appendfsync", "no")
            with contextlib.suppress(TransactionAborted):
                await participant.client.send(Call("a", "set", {"value": 1}), timeout=0.2)
            await participant.wait()


async def test_the_documented_user_is_enough_and_one_with_less_is_refused(private_redis, world):
    server = private_redis()
    rules = "on >p@ss/word ~txcoord:* +select +info +config|get +eval +@hash +@sortedset"
    server.command("ACL", "SETUSER", "bank", *rules.split())
    url = f"redis://bank:p%40ss%2Fword@127.0.0.1:{server.port}/2"
    await world.stop(await world.start(counter(world, url)))
    server.command("ACL", "SETUSER", "bank", "-zrem")
    assert "the server said" in await refusal(world, url, "ss/word")


async def test_a_bad_start_gives_one_line_with_no_secret(redis, private_redis, world):
    wrong = redis.url().replace(redis.password, "hunter2")
    assert "refused the login" in await refusal(world, wrong, "hunter2")
    assert "refused the login" in (await doctor(world, wrong))[0]
    assert "login" in await refusal(world, f"redis://127.0.0.1:{redis.port}", redis.password)
    assert "DB index" in await refusal(world, redis.url(99), redis.password)
    gone = private_redis()
    gone.kill()
    assert str(gone.port) in await refusal(world, gone.url(), gone.password)
    assert (await doctor(world, gone.url()))[0].startswith("fail")


@pytest.mark.parametrize(
    "command", [("SET", "txcoord:{a}:values", "x"), ("HSET", "txcoord:{a}:values", "x", "y")]
)
async def test_other_data_is_refused_and_left_alone(redis, world, command):
    redis.command(*command)
    assert "other data" in await refusal(world, redis.url(), redis.password)
    assert redis.command("DBSIZE") == 1


async def test_a_newer_format_is_refused(redis, world):
    await world.stop(await world.start(counter(world, redis.url())))
    head = redis.command("HGET", "txcoord:{a}:values", HEAD)
    redis.command("HSET", "txcoord:{a}:values", HEAD, head.replace(b"1", b"9", 1))
    assert "has format 9" in await refusal(world, redis.url(), redis.password)


@pytest.mark.parametrize(
    "rest",
    [
        "hunter2@cache",
        ":hun#ter2@cache",
        ":hun/ter2@cache",
        "ida:1?ter2@cache",
        "cache/zero",
        "cache?password=hunter2",
        "cache?durable=no",
        "cache?ssl_ca_certs=/",
        "",
    ],
)
def test_a_mistyped_url_is_refused_and_not_quoted(rest):
    with pytest.raises(ValueError, match="A Redis URL") as caught:
        StateStore(f"redis://{rest}")
    assert "ter2" not in str(caught.value)


@pytest.mark.parametrize("url", ["redis://cache/2/", " REDIS://default:p@ss@cache:6379/2\n"])
def test_a_url_may_be_typed_loosely(url):
    assert parse(url).keywords.items() >= {"host": "cache", "port": 6379, "db": 2}.items()


async def test_tls_checks_the_authority_and_the_name(private_redis, world, tmp_path):
    server, authority, port = private_redis(), Authority(tmp_path), free_port()
    for kind, path in zip(("cert", "key"), authority.issue("redis"), strict=True):
        (server.folder / kind).write_bytes(path.read_bytes())
    server.restart(tls_port=port, tls_cert_file="cert", tls_key_file="key", tls_auth_clients="no")
    url = f"rediss://:{server.password}@127.0.0.1:{port}?ssl_ca_certs={authority.cert}"
    await world.start(counter(world, url))
    for wrong in (url.partition("?")[0], url.replace("127.0.0.1", "localhost")):
        assert "certificate verify failed" in (await doctor(world, wrong))[0]


@pytest.mark.parametrize("outage", ["killed", "full"])
async def test_a_running_participant_outlasts_an_outage(private_redis, world, client, outage):
    server = private_redis()
    participant = await world.start(counter(world, server.url()))
    await client.call("a", "set", value=1)
    server.kill() if outage == "killed" else server.command("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(TransactionAborted):
        await client.transact([Call("a", "add", {"amount": 10})], timeout=0.5, attempts=1)
    await until(lambda: not participant.is_attached)
    server.restart()
    await until(lambda: participant.is_attached)
    assert await client.transact([Call("a", "add", {"amount": 1})]) == [2]


@pytest.mark.parametrize("is_behind", [True, False])
async def test_a_failover_goes_on_only_if_it_lost_nothing(private_redis, world, client, is_behind):
    primary = private_redis(repl_diskless_sync_delay=0)
    replica = private_redis(
        requirepass=primary.password,
        masterauth=primary.password,
        replicaof=f"127.0.0.1 {primary.port}",
    )
    await until(lambda: replica.command("INFO")["master_link_status"] == "up")
    assert "is a replica" in await refusal(world, replica.url(), replica.password)
    assert "failover" in (await doctor(world, primary.url()))[0]

    def is_in_step():
        ours, theirs = (s.command("HGETALL", "txcoord:{a}:values") for s in (primary, replica))
        return ours == theirs

    async with Proxy(primary.port) as proxy:
        url = f"redis://:{primary.password}@{proxy.address}"
        with pytest.raises(ResourceUnusable) if is_behind else contextlib.nullcontext():
            async with counter(world, url) as participant:
                await until(is_in_step)
                if is_behind:
                    replica.command("REPLICAOF", "NO", "ONE")
                await client.call("a", "set", value=1)
                await world.settled()
                proxy.stall(UP)
                await until(lambda: is_behind or is_in_step())
                replica.command("REPLICAOF", "NO", "ONE")
                proxy._port = replica.port
                proxy.cut()
                proxy.heal()
                if is_behind:
                    with contextlib.suppress(TransactionAborted):
                        await client.send(Call("a", "set", {"value": 2}), timeout=0.3)
                    await participant.wait()
                assert await client.transact([Call("a", "add", {"amount": 1})]) == [2]
    await world.start(counter(world, replica.url()), attached=not is_behind)
    assert ("older copy" in (await cli(world, "participants")).output) == is_behind
