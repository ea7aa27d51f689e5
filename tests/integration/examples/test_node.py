"""examples/node beside a Python participant, on a real daemon."""

import asyncio
import json
import os
import signal

import pytest

from coordinator.log.sqlite import SqliteLog
from participant_sdk import AbortReason, Call, TransactionAborted
from tests.support.node import EXAMPLE
from tests.support.programs import require_program
from tests.support.waiting import until


class Banks:
    """The Node participant "node", and a Python one, "python", whose `hold` waits for `gate`."""

    def __init__(self, installed, world, client):
        self._installed, self._world, self._client = installed, world, client
        self._processes = []
        self.folder = world.folder / "node"
        self.output = world.folder / "node.out"
        self.gate = asyncio.Event()
        self.python = python = world.counter("python")

        @python.method()
        async def deposit(account: str, amount: int) -> int:
            def add(number):
                number.value += amount
                return number.value

            return await python.numbers[account].update(add)

        @python.method()
        async def hold() -> None:
            await self.gate.wait()

    async def spawn(self, *arguments):
        with self.output.open("w") as output:
            process = await asyncio.create_subprocess_exec(
                require_program("node", "nodejs"),
                *arguments,
                cwd=self._installed,
                env=os.environ | {"TXCOORD_ADDRESS": self._world.address},
                stdout=output,
                stderr=output,
            )
        self._processes.append(process)
        return process

    async def run(self, *arguments):
        status = await (await self.spawn(*arguments)).wait()
        return status, self.output.read_text()

    async def start_node(self, expect="attached"):
        self.node = await self.spawn("participant.js", "node", self.folder)
        await until(lambda: expect in self.output.read_text() or self.node.returncode is not None)
        assert self.node.returncode is None, self.output.read_text()

    async def kill_node(self):
        self.node.kill()
        await self.node.wait()

    def saved(self):
        return json.loads((self.folder / "bank.json").read_text())

    async def balances(self):
        return await self._client.transact(
            [Call("node", "balance", {"account": "ida"}), Call("python", "get", {"key": "xiao"})]
        )

    async def prepare_on_node(self):
        """Starts a transfer of 30, and returns its task once only Python's vote is missing."""
        calls = [
            Call("node", "withdraw", {"account": "ida", "amount": 30}),
            Call("python", "deposit", {"account": "xiao", "amount": 30}),
            Call("python", "hold", {}),
        ]
        transfer = asyncio.create_task(self._client.transact(calls, attempts=1))
        undecided = self._world.core.transactions.open
        await until(lambda: any(t.votes_missing == 1 for t in undecided.values()))
        assert len(self.saved()["prepared"]) == 1
        return transfer

    async def close(self):
        self.gate.set()
        for process in self._processes:
            if process.returncode is None:
                process.kill()
            await process.wait()


@pytest.fixture
async def banks(node_example, world, client):
    await world.start_daemon(transaction_timeout_s=60, prepare_timeout_s=60)
    banks = Banks(node_example, world, client)
    try:
        await world.start(banks.python)
        await banks.start_node()
        await client.call("node", "deposit", account="ida", amount=100)
        await until(lambda: banks.saved()["balances"] and not banks.saved()["applied"])
        yield banks
    finally:
        await banks.close()


def test_lock_file_names_no_registry():
    packages = json.loads((EXAMPLE / "package-lock.json").read_text())["packages"]
    assert [name for name, package in packages.items() if "resolved" in package] == []


async def test_node_client_commits_once_and_aborts_across_both_languages(banks):
    transfer = ("client.js", "node/ida", "python/xiao")
    assert await banks.run(*transfer, "30", "order-1") == (0, "committed 70 30\n")
    assert await banks.run(*transfer, "30", "order-1") == (0, "replayed 70 30\n")
    assert await banks.run(*transfer, "71", "order-2") == (
        1,
        "APPLICATION_ERROR: ida has only 70\n",
    )
    assert await banks.balances() == [70, 30]


async def test_python_failure_undoes_node_work_and_deadlocks_are_found(banks, client):
    with pytest.raises(TransactionAborted, match="python refuses"):
        async with client.transaction():
            assert await client.call("node", "withdraw", account="ida", amount=5) == 95
            await client.call("python", "add", key="xiao", amount=5, then_raise=True)
    both_hold = asyncio.Barrier(2)

    async def transfer(order):
        async with client.transaction():
            calls = [
                Call("node", "withdraw", {"account": "ida", "amount": 1}),
                Call("python", "deposit", {"account": "xiao", "amount": 1}),
            ][::order]
            await client.send(calls[0])
            await both_hold.wait()
            await client.send(calls[1])

    endings = await asyncio.gather(transfer(1), transfer(-1), return_exceptions=True)
    assert [error.reason for error in endings if error] == [AbortReason.DEADLOCK]
    assert await banks.balances() == [99, 1]


async def test_node_killed_after_preparing_applies_the_commit_on_restart(banks, world):
    transfer = await banks.prepare_on_node()
    # Frozen, it keeps its stream but never hears the decision.
    banks.node.send_signal(signal.SIGSTOP)
    banks.gate.set()
    assert await transfer == [70, 30, None]
    await banks.kill_node()
    assert banks.saved()["balances"] == [["ida", 100]]
    await world.start_daemon()
    await banks.start_node()
    assert await banks.balances() == [70, 30]
    await world.settled()
    await until(lambda: banks.saved()["prepared"] == banks.saved()["applied"] == [])
    assert not world.core.confirmations.heuristics


async def test_node_killed_before_the_decision_undoes_its_branch_on_restart(banks):
    transfer = await banks.prepare_on_node()
    await banks.kill_node()
    with pytest.raises(TransactionAborted) as aborted:
        await transfer
    assert aborted.value.reason is AbortReason.PARTICIPANT_UNAVAILABLE
    await banks.start_node()
    assert await banks.balances() == [100, 0]
    assert banks.saved()["prepared"] == []


async def test_branch_in_doubt_keeps_its_lock_through_a_restart(banks, world, client):
    transfer = await banks.prepare_on_node()
    await banks.kill_node()
    await asyncio.gather(transfer, return_exceptions=True)
    # A restored log cannot presume the abort.
    await world.start_daemon(restored=True)
    await banks.start_node()
    with pytest.raises(TransactionAborted) as aborted:
        await client.transact(
            [Call("node", "balance", {"account": "ida"})], timeout=0.3, attempts=1
        )
    assert aborted.value.reason is AbortReason.TRANSACTION_TIMEOUT
    assert await client.call("node", "balance", account="someone else") == 0


async def test_node_store_has_one_owner_and_one_log(banks, world):
    status, output = await banks.run("participant.js", "node", banks.folder)
    assert status == 1
    assert "Another process is using" in output
    await banks.kill_node()
    await world.start_daemon(SqliteLog(world.folder / "another log"))
    await banks.start_node(expect="quarantined: its store belongs to log")
