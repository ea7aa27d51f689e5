import asyncio
import re
import subprocess
import sys
from contextlib import ExitStack

from participant_sdk import UnknownParticipant
from tests.support.paths import ROOT

PAGE = ROOT / "docs/learn/first-transaction.md"


async def attached(client, name):
    while True:
        try:
            return await client.call(name, "balance", account="ida")
        except UnknownParticipant:
            await asyncio.sleep(0.05)


async def test_the_first_transaction_prints_what_the_page_says(world, client, tmp_path):
    bank, transfer = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    place = {"cwd": tmp_path, "env": {"TXCOORD_ADDRESS": world.address}}
    with ExitStack() as banks:
        for name in ("north", "south"):
            process = subprocess.Popen([sys.executable, "-c", bank, name], **place)
            banks.enter_context(process)
            banks.callback(process.kill)
        async with asyncio.timeout(30):
            await attached(client, "north")
            await attached(client, "south")
        command = [sys.executable, "-c", transfer]
        output = await asyncio.to_thread(subprocess.check_output, command, text=True, **place)
    assert output.splitlines() == re.findall(r"print\(.*# (.*)", transfer)
