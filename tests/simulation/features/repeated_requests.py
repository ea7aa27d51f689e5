"""A third party repeats old requests, and overtakes new ones with a question or an abort.

An id that has ended, or that was called aborted, never starts anew (rules 2 and 9).
"""

import asyncio
import contextlib

from coordinator.core.base.settings import GENERATION_S
from tests.simulation.cluster import Node
from tests.simulation.feature import Feature
from tests.simulation.loop import halt_if_killed
from tests.simulation.mutation import Mutant
from tests.simulation.nemesis import Fault
from txcoord.v1.coordinator_pb2 import ExchangeRequest, Request
from txcoord.wire.link import LinkClosed


class RepeatedRequests(Feature):
    share = 0.3
    counters = ("fault: requests are repeated", "fault: a request is overtaken")
    mutants = (
        Mutant(
            "let an id start after answering that it aborted",
            "coordinator.core.transactions.outcomes:Outcomes.find",
            "self.history.remember(transaction_id, abort)",
            "pass",
            needs=("RepeatedRequests",),
        ),
        Mutant(
            "let an id start again after it ended",
            "coordinator.core.transactions.deciding:Transactions._remove",
            "self.history.remember(",
            "(lambda *_: None)(",
            needs=("RepeatedRequests",),
        ),
    )

    def configure(self):
        self._requests = {}
        # Requests whose caller was told how they ended, and that were not yet repeated.
        self._answered = []
        self._overtakes = 0
        self._proxy = self.cluster.add(Node(self.cluster, type(self).__name__, "proxy", _idle))
        self.world.on("sent", self._on_sent)
        self.world.on("told", self._on_told)

    def _on_sent(self, link, kind, message):
        is_original = isinstance(message, Request) and link.process.node is not self._proxy
        if is_original and kind in ("begin", "transact", "commit"):
            transaction_id = getattr(message, kind).transaction_id
            self._requests[transaction_id] = message
            if self._overtakes and self.run.faults_are_on:
                self._overtake(link, transaction_id)

    def _overtake(self, link, transaction_id):
        self._overtakes -= 1
        self.world.count("fault: a request is overtaken")
        link.stall(self.cluster.network.delay_s() * self.world.spread(1, 10))
        kind = self.world.random.choice(("get_outcome", "abort"))
        self._post([Request(**{kind: {"transaction_id": transaction_id}})])

    def _on_told(self, link, transaction_id, committed):
        if link.kind == "client" and transaction_id in self._requests:
            self._answered.append(self._requests.pop(transaction_id))

    def faults(self):
        return [
            Fault("requests are repeated", self._repeat, 3),
            Fault("wait for requests to overtake", self._wait_for_requests, 3),
        ]

    def _wait_for_requests(self, _):
        self._overtakes = 3
        return True

    def _repeat(self, _):
        requests, self._answered = self._answered, []
        if requests:
            self._post(requests)
        return bool(requests)

    def _post(self, requests):
        if (process := self._proxy.process).is_alive:
            process.spawn(self._send(process, requests))

    async def _send(self, process, requests):
        with contextlib.suppress(LinkClosed):
            link = await self.cluster.dialer(process).dial_client()
            batch = ExchangeRequest(requests=requests)
            for number, request in enumerate(batch.requests, 1):
                request.number = number
            await link.send(batch)
            await asyncio.sleep(0.1)
            await link.close()

    async def audit(self):
        if self._repeat(None):
            await asyncio.sleep(0.5)


class StaleRequests(RepeatedRequests):
    """The repeats come after the coordinator has stopped remembering each id."""

    share = 0.02
    counters = ("failure: STALE_ID",)
    mutants = (
        Mutant(
            "let an id with an old stamp start",
            "coordinator.core.base.history:History.may_start",
            "self._floor_ms <=",
            "0 <=",
            needs=("StaleRequests",),
        ),
    )

    def faults(self):
        return ()

    async def audit(self):
        await asyncio.sleep(2 * GENERATION_S + 1)
        await super().audit()


async def _idle(process):
    await process.terminated.wait()
    # The proxy is no part of the product, so what it leaves behind is of no interest.
    process.kill()
    await halt_if_killed(process)
