import asyncio
import re
import sys
from types import SimpleNamespace

import httpx

from tests.support.paths import ROOT

DOCS = ROOT / "docs/use"


def first_program(page):
    return re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


async def test_the_saga_of_the_guide_prints_what_it_says(world, tmp_path):
    program = first_program("sagas.md")
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", program),
        cwd=tmp_path,
        env={"TXCOORD_ADDRESS": world.address},
        stdout=asyncio.subprocess.PIPE,
    )
    output, _ = await process.communicate()
    assert output.decode().splitlines() == re.findall(r"print\(.*# (.*)", program)


async def test_the_endpoint_of_the_guide_is_idempotent(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TXCOORD_ADDRESS", world.address)
    names = {}
    exec(first_program("idempotency.md"), names)

    async def signed_in(scope, receive, send):
        await names["app"](scope | {"user": SimpleNamespace(identity="ida")}, receive, send)

    http = httpx.AsyncClient(transport=httpx.ASGITransport(signed_in), base_url="http://site")
    async with names["lifespan"](None):
        keys = [{"Idempotency-Key": "k"}] * 2 + [{}]
        replies = [await http.post("/baskets/b/tea", headers=headers) for headers in keys]
    assert [reply.json() for reply in replies] == [["tea"], ["tea"], ["tea", "tea"]]
