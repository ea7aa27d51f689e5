"""Runs root's commands as the systemd unit, so that they see what the daemon sees.

The unit has a user, variables, credentials and a view of the disk of its own, and any drop-in may
change them. So a command is run again, in a transient unit with the same settings.
"""

import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

import click

CONFIG = Path("/etc/txcoord/txcoord.toml")
DATA_DIR = Path("/var/lib/txcoord")

_NAME = "txcoord"
# Set inside the transient unit, to the options that the real one gives `serve`.
_INSIDE = "TXCOORD_UNIT_OPTIONS"
# These are about the daemon's own life. A runtime folder would be removed when the command ends.
_NOT_SHARED = re.compile(
    "Exec(Start|Stop|Reload|Condition)|Type|Restart|Watchdog|Notify|Standard|RuntimeDirectory|PID"
)
# From here on, a status is systemd's own, and says that the command never ran.
_SYSTEMD_STATUS = 200


class Service(NamedTuple):
    program: str
    # Of `serve`.
    options: list[str]
    settings: list[str]


def parse(text: str, name: str) -> Service | None:
    """A unit and its drop-ins, for a transient unit of this name. None if it is not `serve`."""
    specifiers = {"d": f"/run/credentials/{name}.service", "S": "/var/lib", "E": "/etc", "%": "%"}
    section, command, settings = "", [], []
    for line in re.sub(r"(?m)^\s*[#;].*\n?", "", text).replace("\\\n", " ").splitlines():
        key, equals, value = (part.strip() for part in line.partition("="))
        value = re.sub("%(.)", lambda match: specifiers.get(match[1], match[0]), value)
        if key.startswith("["):
            section = key
        elif section == "[Service]" and key == "ExecStart":
            command = shlex.split(value)
        elif section == "[Service]" and equals and not _NOT_SHARED.match(key):
            settings.append(f"{key}={value}")
    if command[1:2] != ["serve"]:
        return None
    # A dynamic user is named after its unit, and another one would take the state folder over.
    last = dict(setting.split("=", 1) for setting in settings)
    if last.get("DynamicUser", "").lower() in ("1", "y", "yes", "t", "true", "on"):
        settings.insert(0, f"User={_NAME}")
    return Service(command[0], command[2:], settings)


def _transient_name() -> str:
    return f"{_NAME}-command-{os.getpid()}"


@functools.cache
def _installed() -> Service | None:
    if os.geteuid() != 0 or _INSIDE in os.environ or not os.path.isdir("/run/systemd/system"):
        return None
    shown = subprocess.run(["systemctl", "cat", f"{_NAME}.service"], capture_output=True, text=True)
    return parse(shown.stdout, _transient_name())


def is_meant(*places: Path) -> bool:
    """Whether root runs this beside the unit, and has named no file or folder but the unit's."""
    own = (CONFIG.resolve(), DATA_DIR.resolve())
    return _installed() is not None and all(p.is_absolute() and p.resolve() in own for p in places)


def options() -> list[str]:
    """Those that the unit gives `serve`, if this runs as the unit."""
    return shlex.split(os.environ.get(_INSIDE, ""))


def rerun(*, with_options: bool = False) -> NoReturn:
    """Runs this command line as the unit, and exits as that does. Ask `is_meant` first."""
    service = _installed()
    assert service is not None
    status = _run(service, *sys.argv[1:], *(service.options if with_options else ()))
    if status:
        click.echo(
            f"That ran as {_NAME}.service. It has none of this shell's variables, and reads only "
            "its credentials and what every user may read, outside /home, /root and /tmp.",
            err=True,
        )
    raise SystemExit(status)


def make_data_dir() -> None:
    """Has systemd make the folder and the link to it, if either is gone. Ask `is_meant` first."""
    service = _installed()
    assert service is not None
    _run(service._replace(program="/bin/true"))


def _run(service: Service, *arguments: str) -> int:
    name = _transient_name()
    command = [
        *("systemd-run", "--quiet", "--pipe", "--wait", "--collect", f"--unit={name}"),
        # The default is the command line, which may hold a password.
        "--description=A txcoord command",
        f"--setenv={_INSIDE}={shlex.join(service.options)}",
        *(f"--property={setting}" for setting in service.settings),
        service.program,
        *(argument.replace("$", "$$") for argument in arguments),
    ]
    try:
        status = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
    except KeyboardInterrupt:
        # The unit is not our child, and would go on.
        subprocess.run(["systemctl", "stop", name])
        raise
    if status >= _SYSTEMD_STATUS:
        raise click.ClickException(
            f"systemd cannot start {_NAME}.service as it is set up (status {status}). "
            f"See why with: journalctl -u {name}"
        )
    return status
