"""A Debian tree and txcoord's dependencies, fetched once into the user's cache folder."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click

from tests.support.paths import ROOT
from throwaway.programs import find_program

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "txcoord"
# Where the tree's pip looks. Mount `wheels()` there.
WHEELS_MOUNT = "/wheels"

_PACKAGES = "systemd,systemd-sysv,dbus,python3,python3-venv,openssl,ca-certificates,postgresql"


def require(program, package):
    if os.geteuid() != 0 or not (path := find_program(program)):
        raise click.ClickException(f"This needs root on Debian, and: apt-get install {package}")
    return path


def tree():
    """Of this machine's own release, from its own apt source."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    if not (whole := CACHE / release).exists():
        debootstrap = require("debootstrap", "debootstrap")
        query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", f"Release: {release}"]
        if not (sources := subprocess.check_output(query, text=True).split()):
            raise click.ClickException(f"apt knows no source of {release}. Run: apt-get update")
        click.echo(f"Making {whole}, which takes some minutes, once.")
        shutil.rmtree(part := whole.with_suffix(".part"), ignore_errors=True)
        part.mkdir(parents=True)
        options = ["--variant=minbase", f"--include={_PACKAGES}"]
        subprocess.run(["nice", debootstrap, *options, release, part, sources[0]], check=True)
        for package in part.glob("var/cache/apt/archives/*.deb"):
            package.unlink()
        (part / "etc/pip.conf").write_text(f"[global]\nno-index = 1\nfind-links = {WHEELS_MOUNT}\n")
        (part / "usr/local/bin/python").symlink_to("/usr/bin/python3")
        part.rename(whole)
    return whole


def wheels():
    """What `pip install ".[postgres]"` needs in the tree, at the pinned versions."""
    pins, settings = ROOT / "requirements/dev.txt", (ROOT / "pyproject.toml").read_text()
    document, folder = tomllib.loads(settings), CACHE / "wheels"
    project = document["project"]
    wanted = document["build-system"]["requires"] + project["dependencies"]
    wanted += project["optional-dependencies"]["postgres"]
    version = re.sub(r"^\D+", "", (tree() / "usr/bin/python3").readlink().name)
    stamp = hashlib.sha256(repr((wanted, version, pins.read_text())).encode()).hexdigest()
    if not (folder / stamp).exists():
        shutil.rmtree(folder, ignore_errors=True)
        options = ["-q", "--only-binary=:all:", "--python-version", version, "-c", pins]
        download = [sys.executable, "-m", "pip", "download", *options, "-d", folder]
        subprocess.run([*download, *wanted], check=True)
        (folder / stamp).touch()
    return folder
