"""Carries out the Dockerfile's own instructions under a folder, as no engine is needed for that."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from coordinator.cli.demo.cluster import free_addresses
from tests.support.paths import ROOT


def instructions():
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    return [line.split(maxsplit=1) for line in text.splitlines() if line and line[0] != "#"]


class Image:
    def __init__(self, root):
        self.root = root
        self.source = root / "source"
        self.source.mkdir(parents=True)
        self.settings = {}
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("TXCOORD_")}
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def _moved(self, text):
        return re.sub(r"/opt/txcoord|/var/lib/txcoord", lambda m: f"{self.root}{m[0]}", text)

    def build(self, adapt=lambda command: command):
        admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
        for word, rest in instructions():
            self.settings[word] = rest = self._moved(rest)
            if word == "COPY" and not rest.startswith("--from"):
                *names, target = rest.split()
                assert set(names) <= set(admitted), f".dockerignore keeps out some of {names}"
                for name in names:
                    copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
                    copy(ROOT / name, self.source / target)
            elif word == "RUN":
                rest = rest.replace("-o 10001 -g 10001", f"-o {os.getuid()} -g {os.getgid()}")
                subprocess.run(
                    adapt(rest), shell=True, check=True, cwd=self.source, env=self.environment
                )
            elif word == "ENV":
                name, value = rest.split("=")
                self.environment[name] = value.replace("$PATH", self.environment["PATH"])
        shutil.rmtree(self.source)

    def check(self):
        """Starts it, asks its health check, makes a token in it, and stops it."""
        address, http_address = free_addresses(2)
        ports = {"LISTEN": address, "ADDRESS": address, "HTTP_LISTEN": http_address}
        self.environment |= {f"TXCOORD_{name}": value for name, value in ports.items()}
        entry = json.loads(self.settings["ENTRYPOINT"])
        health = json.loads(self.settings["HEALTHCHECK"].partition("CMD ")[2])
        assert shutil.which(entry[0], path=self.environment["PATH"]).startswith(str(self.root))
        here = {"env": self.environment, "cwd": self.root, "text": True}
        command = [*entry, *json.loads(self.settings["CMD"])]
        with subprocess.Popen(command, stderr=subprocess.PIPE, **here) as process:
            try:
                next(line for line in process.stderr if '"ready"' in line)
                token = subprocess.check_output([*entry, "token", "bootstrap"], **here).strip()
                self.environment["TXCOORD_TOKEN"] = token
                assert "admin" in subprocess.check_output([*entry, "token", "list"], **here)
                assert subprocess.run(health, **here).returncode == 0
                process.send_signal(signal.SIGTERM)
                assert process.wait() == 0
            finally:
                process.kill()
        assert subprocess.run(health, **here).returncode == 1
        assert (Path(self.settings["VOLUME"]) / "log.sqlite").exists()
