"""The recipe for messages in docs/use/idempotency.md, run as it is printed."""

import re
from types import SimpleNamespace
from unittest.mock import AsyncMock

from tests.support.paths import ROOT

PAGE = ROOT / "docs/use/idempotency.md"


async def test_two_consumers_of_one_message_both_do_their_work_once(world, client, monkeypatch):
    monkeypatch.setenv("TXCOORD_ADDRESS", world.address)
    recipe = re.search(r"## Messages.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    message = SimpleNamespace(id="m-1", body={"amount": 10}, ack=AsyncMock())
    for name in ("wallets", "reports"):
        await world.start(world.counter(name))
        program = {}

        async def apply(body, name=name, program=program) -> int:
            return await program["client"].call(name, "add", **body)

        program["apply"] = apply
        exec(recipe.replace("wallets", name), program)
        async with program["client"]:
            for _ in range(2):
                await program["consume"](message)
        assert await client.call(name, "get") == 10
    assert message.ack.await_count == 4
