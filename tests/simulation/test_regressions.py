"""Bugs that a seed found, as scripts: a seed tells another story once the product changes."""

import asyncio

import pytest

from participant_sdk import Call, TransactionOption, UnreadableResult
from tests.simulation.cluster import Cluster, Node
from tests.simulation.log import LogData
from tests.simulation.postgres import Server, SimulatedPostgres
from tests.simulation.run import play
from tests.support.insides import Insides


async def eventually(condition):
    async with asyncio.timeout(60):
        while not (result := condition()):
            await asyncio.sleep(0.001)
    return result


async def start_cluster(world):
    """A coordinator, and a participant "a" whose method `add` appends to a list."""

    def install(participant, store):
        lists = store.state("lists", list)

        @participant.method(TransactionOption.CREATE_OR_JOIN)
        async def add() -> None:
            await lists["k"].update(lambda items: items.append(1))

    cluster = Cluster(world)
    cluster.installers.append(install)
    cluster.add_state_participant("a")
    for node in cluster.nodes.values():
        node.start()
    await eventually(lambda: cluster.log_disk.data.registrations)
    return cluster


def start_caller(cluster, function):
    """Returns its process, and a list that gets what `function(client)` returns or raises."""
    answers = []

    async def main(process):
        async with cluster.client(process) as client:
            answers.extend(await asyncio.gather(function(client), return_exceptions=True))
            await process.terminated.wait()

    return cluster.add(Node(cluster, "caller", "client", main)).start(), answers


@pytest.mark.parametrize(
    "send",
    [lambda client: client.call("a", "add"), lambda client: client.transact([Call("a", "add")])],
    ids=["call", "transact"],
)
def test_a_caller_learns_that_a_commit_by_an_operator_has_no_results(send):
    async def script(world):
        cluster = await start_cluster(world)
        caller, answers = start_caller(cluster, send)

        def lose_the_log(*_):
            caller.freeze()
            cluster.coordinator.kill()
            cluster.log_disk.replace(LogData())

        world.traps["log: decision landed"] = lose_the_log
        epoch = await eventually(lambda: caller.is_frozen and cluster.epoch())
        operator = Insides(epoch.core).operator
        await eventually(lambda: epoch.core.gauges().in_doubt)
        [transaction_id] = operator.participants().participants[0].in_doubt
        coordinator = cluster.coordinator.process
        coordinator.call_soon(epoch.step, operator.accept, "a", lambda _: None)
        coordinator.call_soon(epoch.step, operator.resolve, transaction_id, True, lambda _: None)
        await eventually(lambda: cluster.nodes["a"].disk.data.values)
        caller.thaw()
        [answer] = await eventually(lambda: answers)
        assert isinstance(answer, UnreadableResult)
        assert f"{transaction_id} has committed" in str(answer)

    play(script)


@pytest.mark.parametrize("loss", ["restored", "wiped"])
def test_a_replica_that_was_frozen_while_its_name_was_accepted_attaches(loss):
    async def script(world):
        cluster, server = Cluster(world), Server(world, "b")
        first, second = (
            cluster.add_participant("b", lambda _: SimulatedPostgres(server), node_name=name)
            for name in ("b1", "b2")
        )

        def is_attached(node):
            return node.process.participant and node.process.participant.is_attached

        async def restart_coordinator():
            epoch = cluster.epoch()
            cluster.coordinator.kill()
            await eventually(lambda: cluster.epoch() not in (None, epoch))

        cluster.coordinator.start()
        first.start()
        await eventually(lambda: is_attached(first) and cluster.log_disk.data.registrations)
        backup = cluster.log_disk.copy() if loss == "restored" else LogData()
        await restart_coordinator()
        await eventually(lambda: is_attached(first))
        # It stores this epoch's mark only when it thaws, over the one that was accepted by then.
        world.traps["participant link: welcome received"] = lambda *_: second.process.freeze()
        frozen = second.start()
        await eventually(lambda: frozen.is_frozen)
        await restart_coordinator()
        await eventually(lambda: is_attached(first))

        cluster.coordinator.kill()
        cluster.log_disk.replace(backup)
        cluster.is_restored = loss == "restored"
        epoch = await eventually(cluster.epoch)
        await eventually(lambda: epoch.core.gauges().quarantined)
        coordinator = cluster.coordinator.process
        coordinator.call_soon(epoch.step, Insides(epoch.core).operator.accept, "b", lambda _: None)
        await eventually(lambda: is_attached(first))
        frozen.thaw()
        await eventually(
            lambda: len(Insides(epoch.core).participants.records["b"].attachments) == 2
        )
        await eventually(lambda: is_attached(second))
        assert not epoch.core.gauges().quarantined

    play(script)
