"""Careless callers whose requests reach any replica, while old and new versions overlap."""

import asyncio
import contextlib
import pickle
from dataclasses import replace

from participant_sdk import AbortReason, Call, TransactionError, TransactionOption
from tests.simulation.features import careless_callers, sql_replicas
from tests.simulation.mutation import Mutant
from tests.support.insides import Insides
from tests.support.replicas import Worker
from txcoord.wire import ids

_NEEDS = ("Workers",)
_FORWARDING = "coordinator.core.transactions.forwarding:Forwarding"


class Workers(sql_replicas.SqlReplicas):
    share = 0.15
    counters = (
        "path: a request was relayed",
        "fault: a relayed request's answer is lost",
        "path: one of several replicas had the method",
    )
    mutants = (
        Mutant(
            "commit although a relayed request's answer was lost",
            f"{_FORWARDING}._doom",
            "return self.outcomes.doom(transaction, failure)",
            "return failure",
            needs=_NEEDS,
        ),
        Mutant(
            "serve a request where it arrived, though a sibling has its branch",
            "coordinator.core.transactions.relay:Relay._grant",
            "if join.kind and",
            "if False and",
            needs=_NEEDS,
        ),
        Mutant(
            "send a call to a replica that lacks its method",
            "coordinator.core.participants.registry:ParticipantRecord.offering",
            "if all(name in a.methods for name in methods)",
            "",
            needs=_NEEDS,
        ),
    )

    def add_participants(self):
        names = super().add_participants()
        self.cluster.installers.append(self._install)
        return names

    def _install(self, participant, _):
        process = asyncio.get_running_loop()
        process.worker = _Worker(participant, self.run)

        @participant.method
        async def nothing() -> None:
            pass

        if process.node is _replicas(self.cluster, participant.name)[0]:
            participant.method(TransactionOption.CREATE_OR_JOIN, name="added")(nothing)

    def draw_mix(self):
        return replace(super().draw_mix(), one_shots=0.1)

    def new_client(self, process):
        return _Client(super().new_client(process), self.world, self.cluster)

    def unsettled(self):
        yield from super().unsettled()
        if (epoch := self.cluster.epoch()) and Insides(epoch.core).forwarding.open:
            yield "the coordinator still awaits a relayed request's answer"
        for process in self.cluster.alive():
            names = [task.get_coro().__qualname__ for task in process.tasks]
            if "_Client._serve" in names or "Relays._serve" in names:
                yield f"{process} still serves a request with a header"

    async def audit(self):
        await super().audit()
        nodes = _replicas(self.cluster, "a")
        if len(nodes) == 1 or self.ledger.history_was_destroyed:
            return
        async with self.cluster.client(asyncio.get_running_loop()) as client:
            try:
                for _ in nodes:
                    await client.call("a", "added")
                    await client.transact([Call("a", "added")])
                self.world.count("path: one of several replicas had the method")
                async with client.transaction() as transaction:
                    for node in nodes:
                        await self._request(node.process, transaction.headers()[ids.HEADER_NAME])
            except TransactionError as error:
                self.world.fail("any replica will do", str(error))

    async def _request(self, process, header):
        done = asyncio.get_running_loop().create_future()

        async def serve():
            # The commit then fails.
            with contextlib.suppress(TransactionError):
                await process.worker.serve(header, b"")
            self.world.after(0, done.set_result, None)

        process.spawn(serve())
        await done


def _replicas(cluster, name):
    return [node for node in cluster.with_role("participant") if node.participant_name == name]


class _Worker(Worker):
    def __init__(self, participant, run):
        super().__init__(participant, self._call)
        self._run = run

    async def _call(self, request):
        if not request:
            return b""
        sightings = await self.participant._methods["join"].function(**pickle.loads(request))
        return pickle.dumps(sightings)

    async def serve_relayed(self, header, request):
        world = self._run.world
        world.count("path: a request was relayed")
        answer = await self.serve(header, request)
        if request and world.chance(0.15):
            world.count("fault: a relayed request's answer is lost")
            raise RuntimeError("The answer could not be written.")
        return answer


class _Client(careless_callers._CarelessClient):
    async def _send_with_header(self, call, header):
        if self._world.chance(0.7):
            # So that one replica has the branch already.
            await self._client.call(call.participant, "nothing")
        return await super()._send_with_header(call, header)

    def _arrive(self, call, header, reply):
        process = self._world.random.choice(_replicas(self._cluster, call.participant)).process
        if process.is_alive:
            process.spawn(self._serve(process, call, header, reply))

    async def _serve(self, process, call, header, reply):
        if process.participant is None or process.participant._host is None:
            return
        try:
            answer = await process.worker.serve(header, pickle.dumps(call.arguments))
        except TransactionError as error:
            # A replica that is cut off cannot know what became of a request, like a lost reply.
            if getattr(error, "reason", None) is not AbortReason.APPLICATION_ERROR:
                return
            answer = b""
        sightings = pickle.loads(answer) if answer.startswith(pickle.PROTO) else None
        if reply is not None:
            delay_s = self._cluster.network.delay_s()
            self._world.after(delay_s, careless_callers._answer, reply, sightings)
