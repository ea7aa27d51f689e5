"""The tutorial's files and commands, as printed. Only its set-up block is done another way."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from pathlib import Path

from tests.support.paths import ROOT
from tests.support.programs import require_program
from tests.support.waiting import until
from throwaway.server import free_port

PAGE = (ROOT / "docs/learn/two-databases.md").read_text()


async def test_the_tutorial_prints_what_the_page_says(libpq_variables, world, tmp_path):
    for name, code in re.findall(r"Save this as `(\S+)`.*?```python\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(code)
    programs = [
        sys.executable,
        require_program("psql", "postgresql"),
        require_program("curl", "curl"),
    ]
    variables = libpq_variables | {
        "PATH": os.pathsep.join([*(str(Path(p).parent) for p in programs), os.defpath]),
        "TXCOORD_ADDRESS": world.address,
        "FLASK_RUN_PORT": str(free_port()),
    }
    pipe = asyncio.subprocess.PIPE
    shell = await asyncio.create_subprocess_exec(
        "bash", stdin=pipe, stdout=pipe, cwd=tmp_path, env=variables, start_new_session=True
    )

    async def run(command):
        shell.stdin.write(f"{command}\necho END\n".encode())
        return (await shell.stdout.readuntil(b"END\n")).decode().removesuffix("END\n")

    session = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL))
    try:
        for command, printed in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE):

            async def prints(command=command, printed=printed):
                return await run(command) == printed

            if command.startswith("prepared") and printed:
                await until(prints)
            else:
                assert await run(command) == printed, command
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        await shell.wait()
