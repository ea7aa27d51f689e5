"""Finds programs, also where Debian puts them outside the PATH."""

import glob
import os
import shutil

_EXTRA_FOLDERS = ("/usr/sbin", "/usr/lib/postgresql/*/bin")


def find_program(name: str) -> str | None:
    folders = [f for pattern in _EXTRA_FOLDERS for f in sorted(glob.glob(pattern), reverse=True)]
    return shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *folders]))
