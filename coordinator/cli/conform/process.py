"""One run of the user's command."""

import asyncio
import sys
from asyncio.subprocess import PIPE
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

_KEEPER = str(Path(__file__).with_name("keeper.py"))
_OUTPUT_BYTES = 4_000
_OUTPUT_LINES = 15
# Another user's process cannot be killed, so the wait has an end.
_KILL_S = 30.0


class Process:
    def __init__(self, keeper: asyncio.subprocess.Process) -> None:
        assert keeper.stdin and keeper.stdout and keeper.stderr
        self._orders = keeper.stdin
        self._output = b""
        # How it ended, once all that it started has too.
        self.ending = asyncio.create_task(self._follow(keeper, keeper.stdout, keeper.stderr))

    @classmethod
    async def start(cls, command: Sequence[str], environment: Mapping[str, str]) -> Self:
        keeper = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", _KEEPER, *command),
            env=environment,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            # Ctrl-C must not reach the keeper, which has to clean up.
            start_new_session=True,
        )
        return cls(keeper)

    async def _follow(
        self,
        keeper: asyncio.subprocess.Process,
        report: asyncio.StreamReader,
        output: asyncio.StreamReader,
    ) -> str:
        while chunk := await output.read(1 << 16):
            self._output = (self._output + chunk)[-_OUTPUT_BYTES:]
        await keeper.wait()
        return (await report.read()).decode().strip()

    @property
    def output(self) -> list[str]:
        """The last lines that it printed."""
        return self._output.decode(errors="replace").splitlines()[-_OUTPUT_LINES:]

    async def terminate(self, grace_s: float) -> None:
        self._orders.write(b"T")
        await asyncio.wait([self.ending], timeout=grace_s)
        await self.kill()

    async def kill(self) -> None:
        self._orders.close()
        await asyncio.wait([self.ending], timeout=_KILL_S)
