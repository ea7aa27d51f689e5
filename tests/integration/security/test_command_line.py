"""The operator's story, from the first token on, against a real daemon with mutual TLS."""

import asyncio
import contextlib
import json
import logging
import signal
import ssl
import subprocess
import sys

import aiohttp
import prometheus_client
import pytest
from click.testing import CliRunner

from coordinator.cli import txcoord
from participant_sdk import (
    Call,
    Client,
    Command,
    Participant,
    SagaCompensated,
    StateStore,
    Tls,
    TransactionError,
)
from tests.support.secured import Authority
from tests.support.waiting import until
from tests.support.world import Number

CANARY = "c4n4ry"


async def run(*arguments, **variables):
    return await asyncio.to_thread(
        CliRunner().invoke, txcoord, list(map(str, arguments)), env=variables
    )


async def output(*arguments, **variables):
    done = await run(*arguments, **variables)
    assert done.exit_code == 0, done.output
    return done.stdout.strip()


@contextlib.asynccontextmanager
async def serving(config, log):
    command = [sys.executable, "-m", "coordinator", "serve", "--config", config]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            lines = await until(
                lambda: [t for t in log.read_text().split("\n")[:-1] if "ready" in t]
            )
            yield json.loads(lines[0])
            process.send_signal(signal.SIGTERM)
            assert await asyncio.to_thread(process.wait) == 0
        finally:
            process.kill()


async def handle_secrets(address, tls, tokens, folder):
    """Passes the canary as an argument, a key, a result and an error, on each path there is."""
    store = StateStore(folder)
    numbers = store.state("numbers", Number)
    bank = Participant("bank", store, address=address, token=tokens["bank"], tls=tls)

    @bank.method
    async def echo(text: str) -> str:
        await numbers[text].update(lambda number: setattr(number, "value", 1))
        return text

    @bank.method
    async def refuse(text: str) -> None:
        raise ValueError(text)

    text = {"text": CANARY}
    async with bank, Client(address, token=tokens["web"], tls=tls) as client:
        assert await client.transact([Call("bank", "echo", text)], operation_id="one") == [CANARY]
        assert await client.run(lambda: client.call("bank", "echo", **text)) == CANARY
        for call in (
            Call("bank", "refuse", text),
            Call("bank", "echo", {"text": [CANARY]}),
            Call("bank", "echo", text, returns=int),
            Call("vault", "echo", text),
        ):
            with pytest.raises(TransactionError):
                await client.transact([call])
        steps = [Command("bank", name, text, compensate="echo") for name in ("echo", "refuse")]
        with pytest.raises(SagaCompensated):
            await (await client.start_saga(steps)).result()


async def test_operator_secures_a_daemon_and_no_secret_reaches_a_log_or_a_metric(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    ca = Authority(tmp_path)
    ca.issue("server")
    cert, key = ca.issue("caller")
    config, log = tmp_path / "txcoord.toml", tmp_path / "daemon.log"
    config.write_text(
        'listen = "127.0.0.1:0"\nhttp-listen = "127.0.0.1:0"\ndata-dir = "data"\n'
        'tls-cert = "server.crt"\ntls-key = "server.key"\ntls-client-ca = "ca.crt"\n'
    )
    tokens = {"lost": await output("token", "bootstrap", "--config", config)}

    async with serving(config, log) as ready:
        assert await output("ready", "--config", config, "--http-listen", ready["http_address"])
        reach = ["--address", ready["address"], "--ca-file", ca.cert]
        reach += ["--cert-file", cert, "--key-file", key]
        assert "may need TLS" in (await run("participants", *reach[:2])).stderr
        assert "needs a token" in (await run("participants", *reach)).stderr

        tokens["admin"] = await output("token", "bootstrap", "--data-dir", tmp_path / "data")
        (tmp_path / "admin.token").write_text(tokens["admin"])
        admin = [*reach, "--token-file", tmp_path / "admin.token"]
        assert "is revoked" in await output("token", "revoke", tokens["lost"], "--yes", *admin)
        for name, *options in (
            ("bank", "--role", "participant"),
            ("web", "--role", "Client", "--participant", "bank"),
            ("grafana", "--role", "monitor"),
        ):
            tokens[name] = await output("token", "create", name, *options, *admin)
        listed = json.loads(await output("token", "list", "--json", *admin))["tokens"]
        assert [(t["name"], t["participants"]) for t in listed] == [
            ("admin", []),
            ("bank", []),
            ("grafana", []),
            ("web", ["bank"]),
        ]
        refused = await run("token", "list", *reach, TXCOORD_TOKEN=tokens["grafana"])
        assert (refused.exit_code, "needs the role admin" in refused.stderr) == (1, True)
        assert "wrong" in (await run("audit", *reach, TXCOORD_TOKEN=CANARY)).stderr

        tls = Tls(ca_file=ca.cert, cert_file=cert, key_file=key)
        await handle_secrets(ready["address"], tls, tokens, tmp_path / "bank")

        shown = [
            await output(*command, *reach, TXCOORD_TOKEN=tokens["grafana"])
            for command in (["audit"], ["participants"], ["sagas", "list", "--json"])
        ]
        assert "token revoke" in shown[0]
        shown.append(await output("token", "list", *admin))
        async with (
            aiohttp.ClientSession(headers={"Authorization": f"Bearer {tokens['grafana']}"}) as http,
            http.get(
                f"https://{ready['http_address']}/metrics",
                ssl=ssl.create_default_context(cafile=ca.cert),
            ) as response,
        ):
            shown.append(await response.text())
        assert 'txcoord_refusals_total{reason="unauthenticated"} 2' in shown[-1]

    seen = [log.read_text(), caplog.text, prometheus_client.generate_latest().decode(), *shown]
    assert "participant attached" in seen[0]
    assert "A method raised ValueError" in seen[1]
    for secret in (CANARY, *(token[-64:] for token in tokens.values())):
        assert [line for text in seen for line in text.splitlines() if secret in line] == []
