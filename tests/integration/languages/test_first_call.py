"""The commands of docs/use/protocol.md, and its participant on SQL, on a real daemon."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from participant_sdk import Call, TransactionAborted
from tests.integration.languages.copies import node_bank
from tests.support.paths import ROOT
from tests.support.waiting import until


@contextmanager
def running(command, world):
    environment = os.environ | {"TXCOORD_ADDRESS": world.address}
    with subprocess.Popen(command, env=environment, cwd=world.folder) as process:
        try:
            yield environment
        finally:
            process.kill()


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


async def test_the_first_call_commits_once(world):
    bank = first_block("docs/learn/first-transaction.md", "python")
    script = first_block("docs/use/protocol.md", "sh")
    assert script.count("127.0.0.1:7420") == 1
    script = script.replace("127.0.0.1:7420", world.address)
    with running([sys.executable, "-c", bank, "north"], world) as environment:
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        environment["PYTHONPATH"] = f"{ROOT}:{ROOT / 'proto'}"
        await until(lambda: any(a.accepted for a in world.core.participants.attachments.values()))
        command = ["sh", "-ec", script + script.partition("\n")[2]]
        output = await asyncio.to_thread(subprocess.check_output, command, env=environment)
    methods, *replies = re.split(r"(?m)^(?=\{)", output.decode())
    assert [row.split()[0] for row in methods.splitlines()] == ["METHOD", "add", "balance"]
    first, second = map(json.loads, replies)
    assert first["resultsJson"] == ["null", "105"]
    assert second == first | {"replayed": True}


async def test_a_caller_reads_its_own_commit_on_the_sql_recipe(
    postgres, node_example, world, client
):
    await world.start(world.counter("a"))
    deposit = Call("bank", "deposit", {"account": "ida", "amount": 1})
    with running(node_bank(node_example, url=postgres.url), world):
        await until(
            lambda: sum(a.accepted for a in world.core.participants.attachments.values()) > 1
        )
        for total in range(1, 11):
            await client.transact([deposit, Call("a", "set", {"value": total})])
            assert postgres.value("select balance from bank_accounts") == total
        with pytest.raises(TransactionAborted, match="a refuses"):
            await client.transact([deposit, Call("a", "add", {"amount": 1, "then_raise": True})])
        assert await client.send(deposit) == 11
        await until(lambda: not (postgres.prepared() or postgres.query("table bank_applied")))
    assert not world.core.confirmations.heuristics
