"""Which commands run as the systemd unit. `make soak ARGS=systemd` runs them under a real one."""

import shlex

import pytest
from click.testing import CliRunner

from coordinator.cli import txcoord, unit
from tests.support.paths import ROOT

SHIPPED = "".join(
    (ROOT / "deploy/systemd" / name).read_text() for name in ("txcoord.service", "tls.conf")
)
URL = "postgresql://ida@127.0.0.1:1/log"


def test_the_transient_unit_has_the_user_credentials_and_sandbox_of_the_real_one():
    service = unit.parse(SHIPPED, "trial")
    assert service.options == ["--config", "/run/credentials/trial.service/txcoord.toml"]
    assert {
        "User=txcoord",
        "ProtectHome=yes",
        "StateDirectory=txcoord",
        "LoadCredential=tls.key:/etc/txcoord/tls.key",
    } <= set(service.settings)
    assert any("KEY=/run/credentials/trial.service/tls.key" in s for s in service.settings)
    assert not [s for s in service.settings if s.startswith(("Restart", "Type", "Want", "Watch"))]


def test_a_drop_in_replaces_the_command():
    text = f"{SHIPPED}[Service]\nExecStart=\nExecStart=/bin/tx serve \\\n# why\n  --lease '9 s'\n"
    assert unit.parse(text, "trial")[:2] == ("/bin/tx", ["--lease", "9 s"])


@pytest.mark.parametrize("text", ["", "[Service]\nExecStart=/usr/bin/docker run txcoord serve"])
def test_another_kind_of_unit_is_left_alone(text):
    assert unit.parse(text, "trial") is None


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Beside an installed unit, in which every command exits with 77."""
    (tmp_path / "CONFIG").touch()
    monkeypatch.setattr(unit, "CONFIG", tmp_path / "CONFIG")
    monkeypatch.setattr(unit, "DATA_DIR", tmp_path / "STATE")
    monkeypatch.setattr(unit, "_installed", lambda: unit.parse(SHIPPED, "trial"))
    monkeypatch.setattr(unit, "_run", lambda *_: 77)

    def invoke(line, **variables):
        words = [str(tmp_path / word) if word.isupper() else word for word in shlex.split(line)]
        return CliRunner().invoke(txcoord, words, env=variables)

    return invoke


@pytest.mark.parametrize(
    ("line", "is_for_unit"),
    [
        ("serve --check", True),
        ("serve --check --config CONFIG --max-open 5", True),
        ("ready", True),
        ("token bootstrap", True),
        ("token bootstrap --config CONFIG", True),
        ("token bootstrap --data-dir STATE", True),
        ("mark-restored", True),
        ("mark-restored STATE", True),
        (f"move-log STATE {URL}", True),
        ("doctor --log", True),
        (f"doctor --log {URL}", True),
        ("serve --check --data-dir OTHER", False),
        ("token bootstrap --config CONFIG --data-dir OTHER", False),
        ("mark-restored OTHER", False),
        ("mark-restored postgresql://ida@%2Fnowhere/log", False),
        ("move-log OTHER", False),
    ],
)
def test_a_command_is_for_the_unit_unless_it_names_another_daemon(invoke, line, is_for_unit):
    assert (invoke(line).exit_code == 77) == is_for_unit


@pytest.mark.parametrize("line", ["move-log STATE", "mark-restored", "doctor --log"])
def test_the_units_log_never_stands_in_for_the_one_in_the_shell(invoke, tmp_path, line):
    done = invoke(line, TXCOORD_LOG=URL, TXCOORD_CONFIG=str(tmp_path / "CONFIG"))
    assert (done.exit_code, "TXCOORD_LOG is set" in done.stderr) == (2, True)


def test_an_empty_argument_does_not_mean_the_units_log(invoke, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Cannot find" in invoke("mark-restored ''").stderr


def test_an_interrupted_command_does_not_go_on_unseen(monkeypatch):
    ran = []

    def run(command, **_):
        ran.append(command)
        if command[0] == "systemd-run":
            raise KeyboardInterrupt

    monkeypatch.setattr(unit.subprocess, "run", run)
    with pytest.raises(KeyboardInterrupt):
        unit._run(unit.parse(SHIPPED, "trial"), "move-log")
    assert ran[1:] == [["systemctl", "stop", unit._transient_name()]]
