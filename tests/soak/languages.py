"""Compiles the code that is generated for other languages, and tries `txcoord conform` in full."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from tests.integration.languages.generators import generate
from tests.soak import duration_option
from tests.soak._database_tests import passes, select_option

_PACKAGES = (
    "golang-go golang-google-grpc-dev golang-google-protobuf-dev "
    "golang-github-golang-protobuf-1-5-dev default-jdk-headless libprotobuf-java libgrpc-java "
    "libgeronimo-annotation-1.3-spec-java"
)
_JARS = "protobuf grpc-api grpc-protobuf grpc-stub guava geronimo-annotation-1.3-spec"


@click.command()
@duration_option
@select_option
def soak(duration_s, selection):
    """Compiles the generated Go and Java, and checks sound and broken participants, once."""
    if not selection:
        _compile_all()
    if not passes(sys.executable, "tests/integration/languages/soak_conform.py", "-k", selection):
        raise click.ClickException("Tests failed. Replay one: make soak ARGS='languages -k TEST'")


def _compile_all():
    """With Debian's libraries, which include none for C#."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (source := folder / "src").mkdir()
        for generator in ("go", "go-grpc", "java", "grpc-java"):
            if complaint := generate(generator, source):
                raise click.ClickException(f"{generator}: {complaint}")
        go = {"GO111MODULE": "off", "GOPATH": f"{folder}:/usr/share/gocode"}
        _compile(["go", "build", "txcoord/v1"], go)
        jars = ":".join(f"/usr/share/java/{jar}.jar" for jar in _JARS.split())
        _compile(["javac", "-cp", jars, "-d", folder / "classes", *source.rglob("*.java")], {})
    click.echo("The generated Go and Java compile.")


def _compile(command, variables):
    try:
        subprocess.run(command, env=os.environ | variables, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise click.ClickException(
            f"{command[0]} failed. It needs: apt-get install {_PACKAGES}\n"
            "Replay it with: make soak ARGS=languages"
        ) from None
