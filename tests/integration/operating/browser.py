"""Headless Chromium, kept off the network."""

import asyncio
import contextlib

from playwright.async_api import async_playwright, expect

from tests.support.programs import require_program
from tests.support.waiting import PATIENCE_S

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=PATIENCE_S * 500)


@contextlib.asynccontextmanager
async def chromium():
    program = await asyncio.to_thread(require_program, "chromium", "chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser,
    ):
        yield browser
