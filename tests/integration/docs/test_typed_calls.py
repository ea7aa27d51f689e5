import asyncio
import re

from participant_sdk import sync
from tests.support.paths import ROOT


async def test_the_pages_code_runs(world, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TXCOORD_ADDRESS", world.address)
    page, names = (ROOT / "docs/use/typed-calls.md").read_text(), {"__name__": __name__}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)

    def lamps():
        with sync.Client() as blocking:
            return names["lamps"](blocking)

    async with names["participant"]:
        assert await names["order"](client) == await asyncio.to_thread(lamps) == 4
