import importlib
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

# Those that make up the SDK's public surface, each by its `__all__`.
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in (ROOT / "participant_sdk").rglob("*.py")
    if "\n__all__ = " in path.read_text()
]


def build(source, site):
    command = [sys.executable, "-m", "sphinx", "-q", "-W", "-c", ROOT / "docs", source, site]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    done = build(ROOT, folder)
    assert done.returncode == 0, done.stderr
    yield folder
    shutil.rmtree(folder)


def test_the_site_builds_whole_with_every_public_name_and_no_outside_asset(site):
    reference = (site / "docs/use/api.html").read_text()
    names = [name for module in MODULES for name in importlib.import_module(module).__all__]
    assert "Postgres" in names
    assert set(names) - set(re.findall(r'id="participant_sdk[\w.]*\.(\w+)"', reference)) == set()
    outside = re.compile(r'<(?:script|link|img)\b[^>]*(?:src|href)="(?:https?:)?//')
    assert [page for page in site.rglob("*.html") if outside.search(page.read_text())] == []


def test_a_broken_link_or_anchor_and_an_unlisted_page_each_fail_the_build(tmp_path):
    docs = tmp_path / "source/docs"
    docs.mkdir(parents=True)
    links = "[a](gone.md) [b](listed.md#there) [c](#here) [d](../gone.py)"
    (docs / "index.md").write_text(f"# Index\n\n{links}\n\n## Pages\n\n| [Listed](listed.md) |\n")
    (docs / "listed.md").write_text("# Listed\n")
    (docs / "unlisted.md").write_text("# Unlisted\n")
    done = build(docs.parent, tmp_path / "site")
    assert done.returncode != 0
    for fault in ("gone.md", "'there'", "'here'", "gone.py", "unlisted.md"):
        assert fault in done.stderr


def test_every_page_that_the_code_or_a_deployment_file_names_exists():
    folders = ("coordinator", "participant_sdk", "txcoord", "proto", "deploy")
    files = [ROOT / "Dockerfile", *(file for name in folders for file in (ROOT / name).rglob("*"))]
    named = {
        page
        for file in files
        if file.is_file() and file.suffix != ".pyc"
        for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(errors="ignore"))
    }
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
