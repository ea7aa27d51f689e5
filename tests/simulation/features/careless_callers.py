"""Callers that swallow errors, and that send calls over a transport of their own (rules 8, 9).

That transport loses requests and replies, and delivers some requests twice.
"""

import asyncio

from participant_sdk import AbortReason, TransactionError, current_transaction
from tests.simulation.features.bank_and_lists import BankAndLists
from tests.simulation.mutation import Mutant
from tests.support.workloads.methods import Overdrawn, Planned
from txcoord.wire import ids

_REPLY_WAIT_S = 0.5
_ONLY = ("CarelessCallers",)


class CarelessCallers(BankAndLists):
    share = 1
    counters = (
        "fault: request with a header is lost",
        "fault: request with a header arrives twice",
        "fault: reply to a header is lost",
        "path: a header joined",
        "path: a caller swallowed an error",
    )
    mutants = (
        Mutant(
            "commit although a header reached nobody",
            "coordinator.core.transactions.voting:_orphan",
            "transaction.tickets.has_unused",
            "False",
            needs=_ONLY,
        ),
        Mutant(
            "let a header join twice",
            "coordinator.core.transactions.tickets:Tickets.check",
            "if issued is None:",
            "if issued is None: return None\n        if False:",
            needs=_ONLY,
        ),
        Mutant(
            "commit although a joined call raised",
            "participant_sdk._participant.joining:Joining.finish",
            "if transaction.failure is not None:",
            "if False:",
            needs=_ONLY,
        ),
    )

    def new_client(self, process):
        return _CarelessClient(super().new_client(process), self.world, self.cluster)

    def unsettled(self):
        yield from super().unsettled()
        for process in self.cluster.alive():
            if any(t.get_coro().__qualname__ == "_CarelessClient._serve" for t in process.tasks):
                yield f"{process} still serves a request with a header"


class _CarelessClient:
    def __init__(self, client, world, cluster):
        self._client = client
        self._world = world
        self._cluster = cluster
        # Transactions with a call that failed. They skip their other calls, and ask to commit.
        self._spoiled = set()
        # The headers of requests that arrive twice.
        self._doubled = set()

    def __getattr__(self, name):
        return getattr(self._client, name)

    async def __aenter__(self):
        await self._client.__aenter__()
        return self

    async def __aexit__(self, *error):
        await self._client.__aexit__(*error)

    async def send(self, call, **options):
        transaction = current_transaction()
        if transaction is not None and transaction.id in self._spoiled:
            return []
        if transaction is None or call.method != "join":
            return await self._client.send(call, **options)
        try:
            if self._world.chance(0.3):
                return await self._client.send(call)
            return await self._send_with_header(call, transaction.headers()[ids.HEADER_NAME])
        except TimeoutError:
            raise Planned("no reply came") from None
        except (TransactionError, Planned):
            if self._world.chance(0.3):
                raise
            self._world.count("path: a caller swallowed an error")
            self._spoiled.add(transaction.id)
            return []

    async def _send_with_header(self, call, header):
        world, reply = self._world, asyncio.get_running_loop().create_future()
        if world.chance(0.05):
            world.count("fault: request with a header is lost")
            raise Planned("the request is lost")
        world.note(reply.get_loop(), "=> {}: {} {}", call.participant, header, call.arguments)
        world.after(self._cluster.network.delay_s(), self._arrive, call, header, reply)
        if world.chance(0.05):
            world.count("fault: request with a header arrives twice")
            self._doubled.add(header)
            world.after(world.spread(0.0005, 0.1), self._arrive, call, header, None)
        # Only the first copy answers, so if the second is admitted in its place, the first fails.
        sightings = await asyncio.wait_for(reply, _REPLY_WAIT_S)
        if sightings is None:
            raise Planned("the request failed")
        return sightings

    def _arrive(self, call, header, reply):
        process = self._cluster.nodes[call.participant].process
        if process.is_alive:
            process.spawn(self._serve(process, call, header, reply))

    async def _serve(self, process, call, header, reply):
        if (participant := process.participant) is None:
            return
        has_joined = False
        try:
            async with participant.join(header):
                has_joined = True
                self._world.count("path: a header joined")
                sightings = await participant._methods["join"].function(**call.arguments)
        except (TransactionError, Planned, Overdrawn) as error:
            is_spent = has_joined or getattr(error, "reason", None) is AbortReason.ORPHAN_CALL
            if header in self._doubled and not is_spent:
                # The other copy may yet succeed, so this error dooms nothing. As with a lost
                # reply, the caller must not swallow it.
                return
            sightings = None
        if self._world.chance(0.02):
            self._world.count("fault: reply to a header is lost")
        elif reply is not None:
            self._world.after(self._cluster.network.delay_s(), _answer, reply, sightings)


def _answer(reply, sightings):
    if not reply.done():
        reply.set_result(sightings)
