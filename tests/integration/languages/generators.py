"""Runs other languages' own generators on the proto files."""

import subprocess

from tests.support.paths import ROOT
from tests.support.programs import require_program

PROTO = ROOT / "proto"
FILES = sorted(PROTO.rglob("*.proto"))
# The Debian package of each generator that protoc lacks.
_PLUGINS = {
    "go": ("protoc-gen-go", "protoc-gen-go"),
    "go-grpc": ("protoc-gen-go-grpc", "protoc-gen-go-grpc"),
    "grpc-java": ("grpc_java_plugin", "protobuf-compiler-grpc-java-plugin"),
}


def generate(generator, folder):
    """Returns what the generator complained of. A warning does not change protoc's exit code."""
    command = [require_program("protoc", "protobuf-compiler"), f"--{generator}_out={folder}"]
    if generator in _PLUGINS:
        command.append(f"--plugin=protoc-gen-{generator}={require_program(*_PLUGINS[generator])}")
    result = subprocess.run([*command, f"-I{PROTO}", *FILES], capture_output=True, text=True)
    return result.stderr or (f"exit code {result.returncode}" if result.returncode else "")
