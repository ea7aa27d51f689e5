"""Options from flags, variables and a file."""

import inspect
import json
import re

import pytest
from click.testing import CliRunner

from coordinator.cli import txcoord
from coordinator.cli.serve import serve, serve_options
from participant_sdk import Client, Participant, StateStore, Tls
from tests.support.paths import ROOT
from txcoord.wire import credentials


@pytest.fixture
def file(tmp_path):
    return tmp_path / "txcoord.toml"


def check(*arguments, **variables):
    return CliRunner().invoke(txcoord, ["serve", "--check", *map(str, arguments)], env=variables)


def test_flag_beats_variable_beats_file(file):
    file.write_text('max-open = 1\nmax-sagas = 1\nretention = "1m"\ndev = true\n')
    variables = {"TXCOORD_MAX_OPEN": "2", "TXCOORD_MAX_SAGAS": "2", "TXCOORD_CONFIG": str(file)}
    rows = {
        row[0]: row[1:]
        for row in map(str.split, check("--max-open", 3, **variables).stdout.splitlines())
    }
    assert rows["max-open"] == ["3", "flag"]
    assert rows["max-sagas"] == ["2", "variable"]
    assert rows["retention"] == ["60s", "file"]
    assert rows["prepare-timeout"] == ["3600s", "default"]


def test_variable_can_turn_off_what_the_file_turns_on(file, monkeypatch):
    file.write_text("allow-plaintext = true\n")
    monkeypatch.setenv("TXCOORD_ALLOW_PLAINTEXT", "false")
    assert serve_options(["--config", str(file)])["allow_plaintext"] is False


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_file_is_read_as_editors_save_it_and_people_type_it(file, encoding, line_end):
    lines = [
        "# Zoë's",
        'Data_Dir = "données" ',
        'RETENTION = " 2H"',
        'max-open = "7"',
        "dev = 'no'",
    ]
    file.write_bytes(line_end.join([*lines, 'http-host = ["a", "b"]']).encode(encoding))
    options = serve_options(["--config", str(file)])
    assert options["data_dir"] == file.parent / "données"
    assert (options["retention_s"], options["max_open"], options["dev"]) == (7200, 7, False)
    assert options["http_host"] == ("a", "b")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('lisen = "127.0.0.1:1"', "unknown key 'lisen'. Did you mean 'listen'?"),
        ('TXCOORD_DATA_DIR = "x"', "Did you mean 'data-dir'?"),
        ("zzz = 1", "See `txcoord serve --help`"),
        ('config = "other.toml"', "unknown key 'config'"),
        ("[serve]\ndev = true", "Put every key at the top level"),
        ("max-open = 1\nmax_open = 2", "set twice"),
        ("max-open = 2.5", "max-open: '2.5' is not a valid integer"),
        ("max-open = true", "not true or false"),
        ("retention = 60", "Write it with a unit"),
        ('listen = ["a:1", "b:2"]', "one value, not a list"),
        ('data-dir = ""', "is empty"),
        ("\nretention = 60s", "line 2"),
        ("\n# Zo\udceb", "line 2 is not UTF-8"),
        pytest.param("#" * (2 << 20), "limit of 1 MiB", id="huge"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
    ],
)
def test_bad_file_is_refused_with_the_cause_and_the_way_out(file, text, words):
    file.write_text(text, errors="surrogateescape")
    done = check("--config", file)
    assert done.exit_code == 2
    assert f"{file}: " in done.stderr
    assert words in done.stderr


def test_missing_file_is_no_reason_to_run_with_defaults(file):
    assert "cannot read it: No such file" in check("--config", file).stderr


def test_misspelt_variable_is_pointed_out_and_a_foreign_one_is_not():
    foreign = {"TXCOORD_PORT": "1", "TXCOORD_SERVICE_HOST": "x", "TXCOORD_TLS": "off"}
    done = check(TXCOORD_DATADIR="x", TXCOORD_MAX_OPEN="5", **foreign)
    [warning] = map(json.loads, done.stderr.splitlines())
    assert (warning["variable"], warning["did_you_mean"]) == ("TXCOORD_DATADIR", "TXCOORD_DATA_DIR")
    assert done.exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--listen", "0.0.0.0:7420"], "needs TLS"),
        (["--http-listen", "0.0.0.0:7421"], "needs TLS"),
        (["--tls-client-ca", "ca.crt"], "both --tls-cert and --tls-key"),
        (["--http-host", "https://status.example"], "only the name"),
    ],
)
def test_unsafe_or_half_given_security_is_refused(arguments, words):
    done = check(*arguments)
    assert (done.exit_code, words in done.stderr) == (2, True)


def test_sample_file_holds_the_defaults():
    assert serve_options(["--config", str(ROOT / "deploy/txcoord.toml")]) == serve_options([])


def test_settings_page_names_every_option_keyword_and_variable():
    names = [option.opts[0] for option in serve.params] + list(credentials.VARIABLES)
    for kind in (Client, Participant, StateStore, Tls):
        names += inspect.signature(kind).parameters
    documented = set(re.findall(r"`([\w-]+)", (ROOT / "docs/operate/settings.md").read_text()))
    assert set(names) - documented == set()
