"""Compiles the code that is generated for other languages."""

import os
import subprocess
import tempfile
from pathlib import Path

import click

from tests.integration.languages.generators import generate
from tests.soak import duration_option

_PACKAGES = (
    "golang-go golang-google-grpc-dev golang-google-protobuf-dev "
    "golang-github-golang-protobuf-1-5-dev default-jdk-headless libprotobuf-java libgrpc-java "
    "libgeronimo-annotation-1.3-spec-java"
)
_JARS = "protobuf grpc-api grpc-protobuf grpc-stub guava geronimo-annotation-1.3-spec"


@click.command()
@duration_option
def soak(duration_s):
    """Compiles the generated Go and Java with Debian's libraries. It runs once."""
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
