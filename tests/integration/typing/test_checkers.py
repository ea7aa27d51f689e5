"""What mypy and pyright make of a program that uses the SDK."""

import importlib.resources
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT

PROGRAM = Path(__file__).with_name("program.py").read_text()
PATHS = [str(ROOT), str(ROOT / "proto")]


def mypy(folder):
    cache = ROOT / ".mypy_cache/program"
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={cache}"]
    return [sys.executable, "-m", "mypy", *options, "program.py"]


def pyright(folder):
    if not (node := shutil.which("node")):
        pytest.skip("pyright needs node.")
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": PATHS}))
    # Not through its Python wrapper, which looks for newer versions.
    script = importlib.resources.files("pyright") / "dist/index.js"
    return [node, script, "--pythonpath", sys.executable, "program.py"]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_checker_finds_each_mistake_and_passes_the_rest(checker, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = subprocess.run(
        checker(tmp_path),
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": os.pathsep.join(PATHS)},
        capture_output=True,
        text=True,
    )
    found = {int(n) for n in re.findall(r"program\.py:(\d+):(?:\d+ -)? error", done.stdout)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, done.stdout + done.stderr
