"""docs/use/partitions.md, as it is written."""

import asyncio
import contextlib
import hashlib
import os
import re
import socket
import sys
import textwrap

import pytest

from participant_sdk import Call, OperationIdConflict, Partitions, UnknownParticipant
from tests.integration.operating.console import cli
from tests.support.paths import ROOT
from tests.support.secured import SecuredWorld

PAGE = (ROOT / "docs/use/partitions.md").read_text()


def test_the_hash_gives_the_pages_vectors():
    rows = re.findall(r'\| `"(.*)"` \| `(\w+)` \| (\d+) \| (\d+) \|', PAGE)
    assert len(rows) == 6
    for key, digest, *indexes in rows:
        assert hashlib.sha256(key.encode()).hexdigest().startswith(digest)
        for count, index in zip((8, 1000), indexes, strict=True):
            assert Partitions("bank", count).of(key) == f"bank/{index}-of-{count}"


async def test_partitions_are_served_called_and_doubled_with_one_token(tmp_path):
    for name, code in re.findall(r"```python\n *# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(textwrap.dedent(code))
    world, loop = SecuredWorld(tmp_path), asyncio.get_running_loop()
    async with contextlib.AsyncExitStack() as stack:
        await world.start_daemon()
        stack.push_async_callback(world.close)
        systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        systemd.bind(f"\0txcoord-partitions-{os.getpid()}")
        systemd.setblocking(False)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONDONTWRITEBYTECODE": "1",
            "NOTIFY_SOCKET": f"@txcoord-partitions-{os.getpid()}",
            "TXCOORD_ADDRESS": world.address,
            "TXCOORD_TOKEN": await world.token("bank", "participant"),
        }

        async def start(script):
            process = await asyncio.create_subprocess_exec(
                sys.executable, script, cwd=tmp_path, env=environment, stdout=-1
            )
            stack.callback(lambda: process.returncode is None and process.kill())
            return process

        async def output(script):
            return (await (await start(script)).communicate())[0].decode().strip()

        @contextlib.asynccontextmanager
        async def serving():
            process = await start("bank.py")
            while await loop.sock_recv(systemd, 100) != b"READY=1":
                pass
            yield
            await world.settled()
            process.terminate()
            assert await process.wait() == 0

        client = await world.client_of("web", ["bank"])

        def changes(count, amount):
            banks, keys = Partitions("bank", count), ["ida", "xiao", *map(str, range(48))]
            return [Call(banks.of(k), "change", {"account": k, "amount": amount}) for k in keys]

        async with serving():
            assert await output("transfer.py") == "[-10, 10]"
            balances = await client.transact(changes(8, 5), operation_id="once")
        assert await output("grow.py") == "50 keys"
        for name in Partitions("bank", 8).names:
            retired = await cli(world, "participants", "retire", name, "--yes", token=world.admin)
            assert retired.output.endswith("is retired.\n")
        banking = tmp_path / "banking.py"
        banking.write_text(banking.read_text().replace("8", "16"))
        async with serving():
            with pytest.raises(OperationIdConflict):
                await client.transact(changes(16, 5), operation_id="once")
            assert await client.transact(changes(16, 0)) == balances
            with pytest.raises(UnknownParticipant, match="has 16 partitions, not 8"):
                await client.transact(changes(8, 0))
            with pytest.raises(UnknownParticipant, match="has 16 partitions, not 8"):
                await client.start_saga(changes(8, 0)[:1])
