"""The checks of `txcoord doctor` for a state store in Redis. It runs what a store runs."""

import secrets
from collections.abc import Iterator

from coordinator.cli.databases.findings import Finding, judge
from participant_sdk import ResourceUnusable
from participant_sdk.state._redis.connection import RedisConnection
from participant_sdk.state._redis.durability import REQUIRED
from participant_sdk.state._redis.store import RedisStore
from participant_sdk.state._redis.url import parse


async def examine_redis(text: str) -> list[Finding]:
    url = parse(text)
    store = RedisStore(url, f"doctor-{secrets.token_hex(8)}")
    try:
        await store.open()
        version = await store.put("trial", b"", None)
        await store.delete("trial", version or "")
        await store.scan("", "~", 1)
    except (ResourceUnusable, ConnectionError) as error:
        cause, _, fix = str(error).removeprefix(f"{store.title} cannot be used: ").partition(". ")
        return [Finding("start", "fail", f"{url.title}: {cause.rstrip('.')}.", fix)]
    finally:
        await store.close()
    trial = Finding("start", "ok", f"A state store can write and read in {url.title}.")
    return [trial, *_advice(store.connection)]


def _advice(connection: RedisConnection) -> Iterator[Finding]:
    for name, value in REQUIRED.items():
        detail = connection.settings.get(name, "It is hidden, and the URL vouches for it.")
        fix = f"Make sure that it is {value}."
        yield judge(name, name in connection.settings, detail, fix, "warn")
    if connection.info.get("connected_slaves", "0") != "0":
        detail = "A replica can lack acknowledged writes. After a failover, stores are quarantined."
        fix = "Turn automatic failover off, and bring the primary back with its disk."
        yield Finding("replication", "warn", detail, fix)
