"""Orders are placed while workers and the daemon are killed, and both databases are audited."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter
from random import Random
from types import SimpleNamespace

import click
import httpx

from coordinator.cli.remote import ask
from tests.support.waiting import until
from throwaway.site import Site
from txcoord.v1.operator_pb2 import ListParticipantsRequest

FAULTS = ("kill a worker", "kill the daemon", "kill every worker")
_WORKERS = 3
_CALLERS = 6


async def attached(site, workers):
    """Waits until each worker runs both participants."""

    async def all_are():
        with contextlib.suppress(click.ClickException):
            request = ListParticipantsRequest()
            listed = await asyncio.to_thread(ask, site.address, "ListParticipants", request)
            if [each.attachments for each in listed.participants] == [workers] * 2:
                return True
        await asyncio.sleep(0.2)
        return False

    await until(all_are, 120)


class Load:
    def __init__(self, http, random):
        # By reference: what its caller may conclude.
        self.told = {}
        self.placed = 0
        self.is_over = False
        self._http = http
        self._random = random
        self._numbers = itertools.count()

    async def call(self):
        while not self.is_over:
            order = {"reference": f"r{next(self._numbers)}", "cents": 900}
            if self._random.random() < 0.15:
                order["cents"] = 500_000
            if self._random.random() < 0.5:
                told = await until(lambda order=order: self._place_with_key(order), 120)
            else:
                told = await self._place(order, {})
            self.told[order["reference"]] = told
            self.placed += told == "placed"

    async def _place_with_key(self, order):
        told = await self._place(order, {"Idempotency-Key": order["reference"]})
        return told if told in ("placed", "refused") else None

    async def _place(self, order, headers):
        try:
            response = await self._http.post("/orders", json=order, headers=headers)
        except httpx.TransportError:
            await asyncio.sleep(0.05)
            return "unknown"
        if told := {201: "placed", 402: "refused"}.get(response.status_code):
            return told
        await asyncio.sleep(0.05)
        # With a key, an earlier try may have committed.
        return "unknown" if "may or may not" in response.text or headers else "failed"


@contextlib.asynccontextmanager
async def running(folder, served, databases):
    site = Site(folder, *databases)
    with site.daemon, site.serving(served.command, served.app, _WORKERS) as server:
        await attached(site, _WORKERS)
        yield site, server


async def run_trial(site, server, seed, *, kills, duration_s=math.inf):
    random, fired, deadline_s = Random(seed), Counter(), time.monotonic() + duration_s
    limits = httpx.Limits(max_keepalive_connections=0)
    http = httpx.AsyncClient(base_url=server.url, timeout=60, limits=limits, trust_env=False)
    load = Load(http, random)
    async with http, asyncio.TaskGroup() as callers:
        for _ in range(_CALLERS):
            callers.create_task(load.call())
        for fault in itertools.islice(itertools.cycle(FAULTS), kills):
            await _progress(load, random)
            # Some branch is then in the middle of its commit.
            await until(lambda: asyncio.to_thread(site.orders.prepared))
            await _strike(fault, site, server, random)
            fired[fault, "web"] += 1
            await attached(site, _WORKERS)
            if time.monotonic() > deadline_s:
                break
        await _progress(load, random)
        load.is_over = True
    await until(lambda: not (site.orders.prepared() or site.billing.prepared()))
    _audit(site, load.told)
    return SimpleNamespace(kills=fired.total(), fired=fired, answers=Counter(load.told.values()))


async def _progress(load, random):
    goal = load.placed + random.randint(5, 15)
    await until(lambda: load.placed >= goal, 120)


async def _strike(fault, site, server, random):
    if fault == "kill the daemon":
        site.daemon.kill()
        await asyncio.to_thread(site.daemon.start)
        return
    workers, children = server.workers(), set(server.process.children())
    for worker in workers if fault == "kill every worker" else [random.choice(workers)]:
        worker.kill()
    # Their parent has then seen them die, and so has the daemon.
    await until(lambda: set(server.process.children()) - children, 120)


def _audit(site, told):
    # Each raises if a lock was left behind.
    orders = Counter(site.orders.query("select reference, cents from orders for update nowait"))
    billed = Counter(site.billing.query("select reference, cents from invoices for update nowait"))
    assert orders == billed, f"half commit: {(orders - billed) + (billed - orders)}"
    assert set(orders.values()) == {1}, f"placed twice: {orders.most_common(3)}"
    stored = {reference for reference, _ in orders}
    wrong = {r: t for r, t in told.items() if t != "unknown" and (t == "placed") != (r in stored)}
    assert not wrong, f"The data contradicts these answers: {wrong}"
