"""The proto files, as other languages and released callers see them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.integration.languages.generators import FILES, PROTO, generate
from tests.support.paths import ROOT
from txcoord.v1 import operator_pb2

RELEASED = ROOT / "tests/integration/formats/b0cefd5/wire.binpb"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_file_has_the_same_options(path):
    outer_class = f"{path.stem.title().replace('_', '')}Proto"
    assert re.findall(r"^option .*", path.read_text(), re.MULTILINE) == [
        'option csharp_namespace = "Txcoord.V1";',
        'option go_package = "txcoord/v1;txcoordv1";',
        "option java_multiple_files = true;",
        f'option java_outer_classname = "{outer_class}";',
        'option java_package = "txcoord.v1";',
    ]


@pytest.mark.parametrize(
    ("generator", "made"),
    [
        ("go", "txcoord/v1/participant.pb.go"),
        ("go-grpc", "txcoord/v1/participant_grpc.pb.go"),
        ("java", "txcoord/v1/Hello.java"),
        ("csharp", "Participant.cs"),
    ],
)
def test_code_generates_with_no_flags_and_no_warnings(generator, made, tmp_path):
    assert generate(generator, tmp_path) == ""
    assert (tmp_path / made).exists()


def breaking(folder):
    command = [Path(sys.executable).with_name("buf"), "breaking", folder, "--against", RELEASED]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_released_wire_is_kept_and_each_kind_of_break_is_caught(tmp_path):
    kept = breaking(PROTO)
    assert kept.returncode == 0, kept.stdout + kept.stderr
    copy = shutil.copytree(PROTO, tmp_path / "proto")
    breaks = {
        "store_id": ("participant", "string store_id = 2;", "string store_id = 999;"),
        "vanished": ("participant", "bool vanished = 2;", "bool gone = 2;"),
        "REASON_CASCADE": ("failure", "REASON_CASCADE =", "REASON_FOLLOWED ="),
        "GetOutcome": ("coordinator", "rpc GetOutcome(", "rpc Outcomes("),
    }
    for name, old, new in breaks.values():
        path = copy / f"txcoord/v1/{name}.proto"
        path.write_text(path.read_text().replace(old, new))
    broken = breaking(copy)
    assert broken.returncode != 0
    assert [name for name in breaks if f'"{name}"' not in broken.stdout] == []


def test_only_two_fields_are_renamed_in_the_file_whose_names_buf_ignores():
    current = operator_pb2.DESCRIPTOR
    files = FileDescriptorSet.FromString(RELEASED.read_bytes()).file
    renamed = [
        field.name
        for message in next(file for file in files if file.name == current.name).message_type
        for field in message.field
        if current.message_types_by_name[message.name].fields_by_number[field.number].name
        != field.name
    ]
    assert renamed == ["in_doubt_count", "heuristic_count"]
