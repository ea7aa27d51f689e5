"""Headless Chromium, kept off the network."""

import asyncio
import os
import tempfile

from tests.support.programs import require_program

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --hide-scrollbars "
    "--enable-logging=stderr --virtual-time-budget=3000"
)


async def visit(url, *flags):
    """Returns the page once its scripts have run, and what it wrote to the console."""
    chromium = await asyncio.to_thread(require_program, "chromium", "chromium")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        process = await asyncio.create_subprocess_exec(
            chromium,
            *_FLAGS.split(),
            *["--no-sandbox"] * (os.geteuid() == 0),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            f"--user-data-dir={profile}",
            *(flags or ["--dump-dom"]),
            url,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            page, log = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
    assert process.returncode == 0, log.decode()
    return page.decode(), [line for line in log.decode().splitlines() if ":CONSOLE" in line]
