import asyncio
import re
import sys
from types import SimpleNamespace

import httpx
import pytest

from tests.support.paths import ROOT

DOCS = ROOT / "docs/use"


def first_program(page):
    return re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("page", ["sagas.md", "try-confirm-cancel.md", "enqueue.md"])
async def test_the_program_of_the_guide_prints_what_it_says(request, world, tmp_path, page):
    program, environment = first_program(page), {"TXCOORD_ADDRESS": world.address}
    if "DATABASE_URL" in program:
        url = request.getfixturevalue("new_postgres")().url
        environment["DATABASE_URL"] = url.replace("://", "+psycopg://", 1)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", program),
        cwd=tmp_path,
        env=environment,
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
