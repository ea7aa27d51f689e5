"""A participant's process is killed while prepared, and an operator sees it through."""

import asyncio
import shlex
from random import Random
from types import SimpleNamespace

import pytest

from tests.faults.cluster import COORDINATOR, Cluster
from tests.integration.operating.console import audited, cli
from tests.support.waiting import until
from tests.support.workloads import Mix, Workload


@pytest.mark.parametrize("ending", ["it comes back", "it is retired"])
async def test_a_participant_dies_prepared(tmp_path, ending):
    async with Cluster(tmp_path) as cluster:
        site = SimpleNamespace(address=f"127.0.0.1:{cluster.ports[COORDINATOR]}")

        async def follow(output, start, **keywords):
            """Runs the command that the output suggests."""
            line = next(
                line for line in output.stdout.splitlines() if line.strip().startswith(start)
            )
            return await cli(site, *shlex.split(line)[1:], **keywords)

        async def status_is(code):
            return (result := await cli(site, "status")).exit_code == code and result

        assert await status_is(0)
        cluster.set_trap("b", "after receive decide")
        workload = Workload(cluster.participants, Random(0), Mix(keys=1, timeout_s=30))
        transfer = workload.planner.transfer("transact", cluster.participants, amount=1)
        await asyncio.gather(workload.send(cluster.client, transfer), cluster.sprung("b"))
        cluster.kill("b")

        async def names_it():
            status = await status_is(3)
            return (
                status and '"b" is not attached, and has yet to apply 1' in status.stdout and status
            )

        shown = await follow(await until(names_it), "txcoord show")
        assert 'Waits for "b" to attach, and apply the commit.' in shown.stdout
        assert "cannot be aborted" in shown.stdout
        transaction_id = shown.stdout.split()[1]

        if ending == "it comes back":
            cluster.start("b")
            await cluster.settle()
            await workload.verify(cluster.client)
            assert await audited(site) == []
        else:
            retired = await follow(shown, "txcoord participants retire", typed="y\n")
            assert "has yet to apply 1 commit" in retired.stderr
            assert transaction_id in (await follow(retired, "txcoord list")).stdout
            shown = await follow(await status_is(3), "txcoord show")
            assert shown.exit_code == 3
            await follow(shown, "txcoord clear", typed="y\n")
            assert await audited(site) == [("clear", transaction_id), ("participants retire", "b")]
        await until(lambda: status_is(0))

        async def is_committed():
            return "Nothing is left to do" in (await cli(site, "show", transaction_id)).stdout

        await until(is_committed)
