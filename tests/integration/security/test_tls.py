import shutil
import ssl

import aiohttp
import pytest

from coordinator.server.certificates import Certificates
from coordinator.server.daemon import CannotStart, Daemon
from coordinator.server.security import Auth, Security
from participant_sdk import Client, CoordinatorUnavailable, Tls
from tests.support.secured import Authority, SecuredWorld
from tests.support.waiting import until
from txcoord.wire.credentials import Credentials


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
async def start(tmp_path, ca):
    worlds = []

    async def start(tls, client_ca=None, subject="IP:127.0.0.1"):
        certificates = Certificates(*ca.issue("server", subject), client_ca)
        worlds.append(world := SecuredWorld(tmp_path, tls, certificates=certificates))
        await world.start_daemon()
        return world

    yield start
    await worlds[0].close()


async def connects(world, tls=None, timeout_s=60):
    async with Client(world.address, token=world.admin, tls=tls) as client:
        return await client.outcome(operation_id="none", timeout=timeout_s) is not None


async def is_turned_away(world, tls, words):
    async def says_why():
        with pytest.raises(CoordinatorUnavailable) as caught:
            await connects(world, tls, timeout_s=0.1)
        return words in str(caught.value)

    return await until(says_why)


async def https_status(world, ca):
    context = ssl.create_default_context(cafile=ca.cert)
    url = f"https://{world.daemon.http_address}/readyz"
    async with aiohttp.ClientSession() as session, session.get(url, ssl=context) as response:
        return response.status


async def test_transaction_commits_over_tls_and_nothing_else_gets_in(start, ca, tmp_path):
    world = await start(Tls(ca_file=ca.cert))
    await world.start(await world.counter_of("a"))
    client = await world.client_of("ida")
    await client.call("a", "set", value=7)
    assert await client.call("a", "get") == 7
    assert await https_status(world, ca) == 200

    assert await is_turned_away(world, False, "may need TLS")
    other = Tls(ca_file=Authority(tmp_path, "other").cert)
    assert await is_turned_away(world, other, "certificate is not trusted")


async def test_certificate_must_be_for_the_name_that_is_dialled(start, ca):
    world = await start(None, subject="DNS:coordinator.example")
    assert await is_turned_away(world, Tls(ca_file=ca.cert), "for another name")
    assert await connects(world, Tls(ca_file=ca.cert, server_name="coordinator.example"))


async def test_mutual_tls_admits_only_the_authoritys_certificates(start, ca, tmp_path, monkeypatch):
    world = await start(None, client_ca=ca.cert)
    cert, key = Authority(tmp_path, "other").issue("stranger")
    for tls in (Tls(ca_file=ca.cert), Tls(ca_file=ca.cert, cert_file=cert, key_file=key)):
        assert await is_turned_away(world, tls, "client certificate")

    for name, path in zip(("CA", "CERT", "KEY"), (ca.cert, *ca.issue("ida")), strict=True):
        monkeypatch.setenv(f"TXCOORD_{name}_FILE", str(path))
    assert await connects(world)


async def test_certificates_reload_on_both_ends_and_a_half_done_change_is_harmless(
    start, ca, tmp_path
):
    trusted = shutil.copy(ca.cert, tmp_path / "trusted.crt")
    cert, key = ca.issue("ida")
    world = await start(Tls(ca_file=trusted, cert_file=cert, key_file=key), client_ca=trusted)
    await world.start(await world.counter_of("a"))
    early, late = await world.client_of("early"), await world.client_of("late")
    await early.call("a", "set", value=1)

    successor = Authority(tmp_path, "successor")
    new_cert, new_key = successor.issue("new")
    shutil.copy(new_cert, tmp_path / "server.crt")
    assert await connects(world, world.tls)

    shutil.copy(new_key, tmp_path / "server.key")
    shutil.copy(successor.cert, trusted)
    successor.issue("ida")
    assert [await client.call("a", "get") for client in (early, late)] == [1, 1]
    assert await https_status(world, successor) == 200


async def test_tls_to_a_plaintext_daemon_says_so(secured):
    assert await is_turned_away(secured, True, "does not speak TLS")


def test_unusable_certificate_is_refused_with_its_cause(ca, tmp_path):
    cert, key = ca.issue("one")
    for files, words in (
        ((cert, ca.issue("two")[1]), "does not belong"),
        ((key, cert), "PEM form"),
        ((cert, tmp_path / "missing"), "Cannot read the key"),
        ((cert, key, key), "holds no certificate"),
    ):
        with pytest.raises(ValueError, match=words):
            Certificates(*files)


@pytest.mark.parametrize("address", ["0.0.0.0:7420", "[::]:7420", "coordinator.example:7420"])
@pytest.mark.parametrize("option", ["--listen", "--http-listen"])
def test_off_loopback_needs_tokens_always_and_tls_unless_plaintext_is_named(ca, option, address):
    addresses = {"--listen": "127.0.0.1:1", "--http-listen": "[::1]:2", option: address}
    for security in (
        Security(allow_plaintext=True),
        Security(certificates=Certificates(*ca.issue("s"))),
    ):
        assert security.auth_at(addresses, dev=False) is Auth.REQUIRED
    for security, dev, words in (
        (Security(), False, "needs TLS"),
        (Security(auth=Auth.OPTIONAL, allow_plaintext=True), False, "cannot be optional"),
        (Security(allow_plaintext=True), True, "--dev is for loopback"),
    ):
        with pytest.raises(ValueError, match=f"{option} .* {words}"):
            security.auth_at(addresses, dev=dev)


async def test_embedded_daemon_makes_the_same_check(world):
    with pytest.raises(CannotStart, match="needs TLS"):
        Daemon(world.daemon.engine, "0.0.0.0:0", None)


def test_caller_uses_tls_off_loopback_unless_plaintext_is_named(monkeypatch):
    addresses = ("127.0.0.1:1", "localhost:1", "[::1]:1", "coordinator.example:1", "192.0.2.1:1")
    assert [Credentials().uses_tls(a) for a in addresses] == [False, False, False, True, True]
    assert not any(map(Credentials(tls=False).uses_tls, addresses))
    monkeypatch.setenv("TXCOORD_TLS", " Off ")
    assert not any(map(Credentials().uses_tls, addresses))
    assert all(map(Credentials(tls=True).uses_tls, addresses))
