"""Builds the Dockerfile with buildah, on a stand-in for its base image, and runs the result."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import click

from coordinator.cli.demo.cluster import free_addresses
from tests.integration.deploy.image import instructions
from tests.soak import _debian, duration_option
from tests.support.manual import blocks
from tests.support.paths import ROOT

_IMAGE = "txcoord"
_ISOLATION = "--isolation=chroot"


@click.command()
@duration_option
def soak(duration_s):
    """Builds and runs the image. It runs once, as root, and pulls nothing."""
    try:
        _build()
        with tempfile.TemporaryDirectory() as folder:
            _run(Path(folder))
    except (AssertionError, subprocess.SubprocessError) as error:
        raise click.ClickException(f"{error!r}. Replay it with: make soak ARGS=image") from error
    finally:
        with contextlib.suppress(subprocess.CalledProcessError):
            _buildah("rmi", _IMAGE)
    click.echo("The image builds, serves, and keeps its log in its volume.")


def _command(*arguments):
    # Storage of its own, so that the stand-in never passes for the real base image elsewhere.
    store = _debian.CACHE / "containers"
    program = _debian.require("buildah", "buildah")
    return [program, "--root", store / "images", "--runroot", store / "run", *arguments]


def _buildah(*arguments):
    return subprocess.check_output(_command(*arguments), text=True).strip()


@contextlib.contextmanager
def _container(image):
    name = _buildah("from", "--pull-never", image)
    try:
        yield name
    finally:
        _buildah("rm", name)


def _build():
    [base] = {rest.split()[0] for word, rest in instructions() if word == "FROM"}
    if f"localhost/{base}" not in _buildah("images", "--format", "{{.Name}}:{{.Tag}}").split():
        with _container("scratch") as stand_in:
            _buildah("copy", "-q", stand_in, _debian.tree(), "/")
            _buildah("config", "--env", "PATH=/usr/local/bin:/usr/bin:/bin", stand_in)
            _buildah("commit", "-q", stand_in, base)
    wheels = f"{_debian.wheels()}:{_debian.WHEELS_MOUNT}:ro"
    options = [_ISOLATION, "--pull-never", "--format=docker", "-v", wheels]
    _buildah("build", *options, "-t", _IMAGE, ROOT)


def _run(folder):
    """With the manual's secret and variables, but on free ports of loopback."""
    config = json.loads(_buildah("inspect", "--type=image", _IMAGE))["Docker"]["config"]
    make_secret, docker_run = blocks("deploy.md", "Docker")[:2]
    subprocess.run(["bash", "-ec", make_secret], cwd=folder, check=True)
    token = (folder / "secrets/admin.token").read_text().strip()
    address, http_address = free_addresses(2)
    variables = dict(re.findall(r"-e (\w+)=(\S+)", docker_run))
    variables |= {"TXCOORD_LISTEN": address, "TXCOORD_HTTP_LISTEN": http_address}
    variables |= {"TXCOORD_ADDRESS": address}
    secret = re.search(r'-v "\$PWD(\S+)"', docker_run)[1]
    options = [
        _ISOLATION,
        "-v",
        f"{folder}{secret}",
        *(f"--env={k}={v}" for k, v in variables.items()),
    ]
    entry, health = config["Entrypoint"], config["Healthcheck"]["Test"][1:]

    with _container(_IMAGE) as container:

        def inside(*words, env=()):
            return _command("run", *options, *env, container, "--", *words)

        assert subprocess.check_output(inside("id", "-u")).strip() == b"10001"
        log_ids = set()
        for _ in range(2):
            # It says its process id, since the signal is for the daemon and not for buildah.
            serve = inside("sh", "-c", 'echo $$; exec "$@"', "sh", *entry, *config["Cmd"])
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            with subprocess.Popen(serve, **pipes) as daemon:
                pid = int(daemon.stdout.readline())
                try:
                    assert any('"ready"' in line for line in daemon.stderr), "It did not start."
                    subprocess.run(inside(*health), check=True)
                    status = inside(
                        *entry, "status", "--json", env=[f"--env=TXCOORD_TOKEN={token}"]
                    )
                    log_ids.add(json.loads(subprocess.check_output(status))["log_id"])
                finally:
                    if daemon.poll() is None:
                        os.kill(pid, signal.SIGTERM)
                assert daemon.wait(60) == 0
        assert len(log_ids) == 1
        assert subprocess.run(inside(*health), capture_output=True).returncode == 1
