import re
import subprocess
import sys

from tests.support.paths import ROOT
from tests.support.waiting import until


async def test_the_readmes_program_runs_and_prints_what_it_says(world, tmp_path):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    with subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env={"TXCOORD_ADDRESS": world.address},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        await until(lambda: process.poll() is not None)
        assert process.stdout.read().splitlines() == re.findall(r"print\(.*# (.*)", program)
    assert process.returncode == 0
