"""Follows the manual's procedures, by its own command blocks, under a real systemd."""

import shlex
import subprocess

import click

from tests.soak import duration_option
from tests.soak._machine import booted
from tests.support.manual import blocks

_CONFIG = "/etc/txcoord/txcoord.toml"
_STATE = "/var/lib/private/txcoord"
_BANK = """
import os
from coordinator.cli.demo.bank import make_bank
from participant_sdk import StateStore
store = StateStore(os.environ.get("STORE", "data"))
bank = make_bank("bank-a", store)

@bank.method(read_only=True)
async def back_up() -> None:
    await store.backup("backup")

bank.run()
"""
_CALL = """
import sys
from participant_sdk import Call, sync
with sync.Client() as client:
    if sys.argv[1] == "back_up":
        client.call("bank-a", "back_up")
    else:
        change = Call("bank-a", "change", {"account": "ida", "amount": int(sys.argv[1])})
        client.transact([change], timeout=60)
        print(client.call("bank-a", "balance", account="ida"))
"""
# The database's certificate has both of the manual's names. All of them are this machine.
_POSTGRES = """
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=db \
  -addext subjectAltName=DNS:db1,DNS:db2 -out root.crt \
  -keyout /etc/ssl/private/ssl-cert-snakeoil.key
cp root.crt /etc/ssl/certs/ssl-cert-snakeoil.pem
systemctl restart 'postgresql@*'
cd /
runuser -u postgres -- psql -c "create role txcoord login password 'PASSWORD'" \
  -c "create database txcoord owner txcoord" -c "create database bank owner txcoord"
"""


@click.command()
@duration_option
def soak(duration_s):
    """Runs the manual's procedures in systemd-nspawn. It runs once, as root."""
    with booted() as machine:
        try:
            for procedure in _PROCEDURES:
                procedure(machine)
        except (AssertionError, subprocess.SubprocessError) as error:
            click.echo(machine.attempt("journalctl -n 40 -u 'txcoord*'").stdout)
            raise click.ClickException(f"{error}\nReplay it with: make soak ARGS=systemd") from None
    click.echo("The manual's procedures work as printed.")


def _write(machine, path, text):
    machine.run(f"printf %s {shlex.quote(text)} >> {path}")


def _deposit(machine, balance):
    """Adds 1, and expects this balance, in a deployment that then needs no attention."""
    found = machine.run("/opt/txcoord/bin/python -P call.py 1")
    assert found == str(balance), f"The balance is {found}, not {balance}."
    machine.until("txcoord status")


def _install(machine):
    _write(machine, "/etc/hosts", "127.0.0.1 localhost coordinator.example db1 db2\n")
    _write(machine, "bank-a.py", _BANK)
    _write(machine, "call.py", _CALL)
    machine.follow("deploy.md", "systemd")
    machine.follow("deploy.md", "A participant")
    _deposit(machine, 1001)


def _bootstrap_by_each_name(machine):
    for option in (f"--config {_CONFIG}", "--data-dir /var/lib/txcoord"):
        machine.run(f"TXCOORD_TOKEN=$(txcoord token bootstrap {option}) txcoord token list")


def _check_fails_with_the_unit(machine):
    machine.follow("security.md", "TLS", 1)
    machine.run(f"cp {_CONFIG} good.toml; install -m 0600 tls.crt tls.key /etc/txcoord")
    for setting, words in (
        ('tls-cert = "tls.crt"\ntls-key = "tls.key"', "Cannot read the key"),
        ('tls-cert = "/etc/txcoord/tls.crt"\ntls-key = "/etc/txcoord/tls.key"', "denied"),
        ('otlp-endpoint = "http://127.0.0.1:4318"', "needs OpenTelemetry"),
        ('data-dir = "/srv/txcoord"', "Cannot write"),
    ):
        _write(machine, _CONFIG, f"{setting}\n")
        machine.refuses(f"txcoord serve --check --config {_CONFIG}", words)
        machine.refuses("systemctl restart txcoord", "failed")
        machine.run(f"cp good.toml {_CONFIG}; systemctl restart txcoord")


def _read_a_key_through_a_group(machine):
    drop_in = "/etc/systemd/system/txcoord.service.d/group.conf"
    machine.run(f"install -D -m 0644 /dev/null {drop_in}")
    _write(machine, drop_in, "[Service]\nSupplementaryGroups=ssl-cert\n")
    _write(
        machine, _CONFIG, 'tls-cert = "/etc/txcoord/tls.crt"\ntls-key = "/etc/txcoord/tls.key"\n'
    )
    restart = "systemctl daemon-reload; txcoord serve --check; systemctl restart txcoord"
    machine.run(
        f"install -m 0640 -g ssl-cert tls.crt tls.key /etc/txcoord; {restart}; txcoord ready"
    )
    machine.run(f"rm {drop_in}; cp good.toml {_CONFIG}; {restart}")


def _rotate(machine):
    machine.follow("security.md", "Rotating and revoking")
    _deposit(machine, 1002)


def _lose_the_log(machine):
    def lose(*numbers):
        machine.run(f"rm -rf {_STATE}.lost")
        machine.follow("recovery.md", "A lost log", *numbers)

    machine.follow("backups.md", "Backing up")
    _deposit(machine, 1003)
    # Moving the link in place of its folder must not leave two folders, which systemd refuses.
    machine.run("systemctl stop txcoord; mv /var/lib/txcoord /var/lib/txcoord.old")
    machine.refuses(blocks("recovery.md", "A lost log")[1], "exists")
    lose(0, 1, 3, 4, 5)
    _deposit(machine, 1004)

    machine.run(f"systemctl stop txcoord; cp -r {_STATE} /root/snapshot; systemctl start txcoord")
    _deposit(machine, 1005)
    lose(0)
    machine.run(f"cp -r /root/snapshot {_STATE}")
    lose(2, 3, 4, 5)
    _deposit(machine, 1006)

    lose(0, 3, 4, 5)
    _deposit(machine, 1007)

    lose(0)
    bootstrap = "txcoord token bootstrap --data-dir /var/lib/txcoord"
    machine.run(f"export TXCOORD_TOKEN=$({bootstrap}); systemctl start txcoord")
    machine.follow("recovery.md", "A lost log", 4, 5)
    _deposit(machine, 1008)


def _lose_a_participants_disk(machine):
    state = f"{_STATE}-participant-bank-a"
    machine.run("/opt/txcoord/bin/python -P call.py back_up")
    machine.run(f"mkdir /backups/bank-a; mv {state}/backup /backups/bank-a/2026-12-31")
    _deposit(machine, 1009)
    machine.follow("recovery.md", "A lost participant disk")
    _deposit(machine, 1009)
    machine.run(f"rm -r {state}.lost")
    machine.follow("recovery.md", "A lost participant disk", 0, 2, 3)
    _deposit(machine, 1001)


def _serve_with_tls(machine):
    machine.follow("deploy.md", "Serving other machines")
    machine.run("env | grep -E '^TXCOORD_(ADDRESS|CA_FILE)' > /etc/txcoord/participants/bank-a.env")
    machine.run(
        "systemctl restart txcoord-participant@bank-a; txcoord serve --check; txcoord ready"
    )
    _deposit(machine, 1002)


def _move_to_postgres(machine):
    machine.run(_POSTGRES)
    [setting] = blocks("high-availability.md", "Set-up", "toml")
    _write(machine, _CONFIG, setting)
    machine.follow("high-availability.md", "Set-up")

    # Only root has this copy of the authority, so what passes with it would fail in the unit.
    machine.run("install -D root.crt ~/.postgresql/root.crt")
    url = "'postgresql://txcoord:PASSWORD@db1,db2/txcoord?sslmode=verify-full'"
    machine.refuses(f"txcoord doctor --log {url}", "root")
    machine.refuses(f"systemctl stop txcoord; txcoord move-log /var/lib/txcoord {url}", "root")

    machine.follow("high-availability.md", "From SQLite")
    _deposit(machine, 1003)
    # As on a second machine, whose daemon has never served.
    machine.run(f"systemctl stop txcoord; rm -r {_STATE} /var/lib/txcoord")
    machine.run("txcoord serve --check; systemctl start txcoord")
    _deposit(machine, 1004)


def _restore_databases(machine):
    def dump(name):
        machine.run(f"cd /; runuser -u postgres -- pg_dump --clean {name} > /root/dump.sql")

    def load(name):
        machine.run(f"cd /; runuser -u postgres -- psql -v ON_ERROR_STOP=1 {name} < /root/dump.sql")

    dump("txcoord")
    _deposit(machine, 1005)
    machine.run("systemctl stop txcoord")
    load("txcoord")
    machine.follow("recovery.md", "A lost log", 2, 3, 4, 5)
    _deposit(machine, 1006)

    store = "STORE=postgresql://txcoord:PASSWORD@db1/bank?sslmode=disable\n"
    _write(machine, "/etc/txcoord/participants/bank-a.env", store)
    machine.run("systemctl stop txcoord-participant@bank-a")
    machine.follow("recovery.md", "A lost participant disk", 2)
    _deposit(machine, 1001)
    dump("bank")
    _deposit(machine, 1002)
    machine.run("systemctl stop txcoord-participant@bank-a")
    load("bank")
    machine.follow("recovery.md", "A lost participant disk", 2, 3)
    _deposit(machine, 1002)


_PROCEDURES = (
    _install,
    _bootstrap_by_each_name,
    _check_fails_with_the_unit,
    _read_a_key_through_a_group,
    _rotate,
    _lose_the_log,
    _lose_a_participants_disk,
    _serve_with_tls,
    _move_to_postgres,
    _restore_databases,
)
