import re
import shutil
import subprocess
import sys

import yaml
from click.testing import CliRunner

from coordinator.cli import txcoord
from tests.integration.deploy.image import ROOT, Image, instructions
from tests.support.programs import require_program

DEPLOY = ROOT / "deploy"
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]


def test_what_the_dockerfile_copies_installs_serves_and_passes_its_health_check(tmp_path):
    def without_downloads(command):
        """Borrows this environment's dependencies. `make soak ARGS=image` installs them anew."""
        if not (match := re.search(r"python -m venv (\S+).* install (.*)", command)):
            return command
        quick = (
            f"--no-deps --no-build-isolation --no-compile --ignore-installed --prefix {match[1]}"
        )
        return f"{sys.executable} -m pip install -q {quick} {match[2]}"

    image = Image(tmp_path)
    image.build(without_downloads)
    [packages] = tmp_path.glob("opt/txcoord/lib/*/site-packages")
    assert {"coordinator", "participant_sdk", "txcoord"} <= {p.name for p in packages.iterdir()}
    image.environment["PYTHONPATH"] = str(packages)
    image.check()


def test_image_is_not_root_and_opens_nothing_by_default():
    steps = instructions()
    assert [word for word, _ in steps].count("FROM") == 2
    assert int(dict(steps)["USER"].split(":")[0]) > 0
    variables = {rest.split("=")[0] for word, rest in steps if word == "ENV"}
    assert variables == {"PATH", "TXCOORD_DATA_DIR"}
    assert dict(steps)["CMD"] == '["serve"]'


def test_compose_publishes_only_on_loopback_and_mounts_only_what_exists():
    for service in COMPOSE.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        for volume in service["volumes"]:
            assert not volume.startswith(".") or (DEPLOY / volume.split(":")[0]).exists()


def test_daemon_accepts_the_settings_in_the_compose_file():
    done = CliRunner().invoke(txcoord, ["serve", "--check"], env=COMPOSE["txcoord"]["environment"])
    assert done.exit_code == 0, done.output
    assert len(re.findall(r"variable\s*$", done.output, re.MULTILINE)) == 3


def test_prometheus_accepts_its_configuration(tmp_path):
    folder = shutil.copytree(DEPLOY / "prometheus", tmp_path / "prometheus")
    (folder / "monitor_token").write_text("token")
    config = folder / "prometheus.yml"
    config.write_text(config.read_text().replace("/run/secrets/", ""))
    assert COMPOSE["prometheus"]["secrets"] == ["monitor_token"]
    promtool = require_program("promtool", "prometheus")
    subprocess.run([promtool, "check", "config", config], check=True)
