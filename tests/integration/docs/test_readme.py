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


def test_every_link_between_pages_leads_somewhere_and_every_page_is_listed():
    pages = sorted((ROOT / "docs").rglob("*.md"))
    broken = [
        (page.name, target)
        for page in (ROOT / "README.md", *pages)
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
        if not (page.parent / target).exists()
    ]
    assert broken == []
    assert [
        p.name for p in pages if str(p.relative_to(ROOT)) not in (ROOT / "README.md").read_text()
    ] == []
