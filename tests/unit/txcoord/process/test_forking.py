import asyncio
import os
import subprocess
import sys
from pathlib import Path


async def test_a_forked_child_works_or_is_refused_at_once(world, tmp_path):
    await world.start(world.counter("a"))
    script = Path(__file__).with_name("forking_parent.py")
    command = [sys.executable, script, world.address, tmp_path / "own"]
    # The script must choose this for itself.
    env = {key: value for key, value in os.environ.items() if key != "GRPC_ENABLE_FORK_SUPPORT"}
    done = await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, timeout=180, env=env
    )
    uses = ["block", "run", "new", "async", "participant"]
    assert done.stdout.splitlines() == [
        *(f"{use} works" for use in uses),
        "exit 0",
        *(f"{use} refused" for use in (*uses, "old_loop", "join")),
        "close works",
        "exit 0",
        *["idle works", "exit 0"] * 5,
        "parent 3 True",
    ], done.stderr
    assert done.returncode == 0
