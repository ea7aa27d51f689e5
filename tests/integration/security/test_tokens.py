"""Making, showing and revoking tokens, as the SDK's user and the operator see it."""

import asyncio
import os

import grpc
import pytest

from coordinator.core.access import keyring
from coordinator.server import bootstrap
from coordinator.server.security import Auth
from participant_sdk import (
    Call,
    Client,
    Outcome,
    PermissionDenied,
    TransactionAborted,
    TransactionInDoubt,
    Unauthenticated,
)
from tests.integration.operating.console import cli
from tests.support.secured import SecuredWorld
from tests.support.waiting import until
from txcoord.v1 import access_pb2 as wire

# A call that waited for its deadline would outlast the test's own limit.
FOREVER_S = 3600
LIST = ("Access.ListTokens", wire.ListTokensRequest())


@pytest.mark.parametrize(
    ("token", "error", "words"),
    [
        (None, Unauthenticated, "Set TXCOORD_TOKEN"),
        ("txc_wrong", Unauthenticated, "wrong, revoked"),
        ("monitor", PermissionDenied, '"watcher" has monitor'),
    ],
)
async def test_refused_client_is_told_at_once(secured, token, error, words):
    if token == "monitor":
        token = await secured.token("watcher", "monitor")
    client = await secured.client(token)
    with pytest.raises(error, match=words):
        await client.transact([Call("a", "get")], timeout=FOREVER_S)
    with pytest.raises(error, match=words):
        await client.run(lambda: client.call("a", "get"), timeout=FOREVER_S)
    with pytest.raises(error, match=words):
        await client.outcome(operation_id="x", timeout=FOREVER_S)


@pytest.mark.parametrize(
    ("owner", "role", "error", "words"),
    [
        (None, None, Unauthenticated, "needs a token"),
        ("a", "client", PermissionDenied, "needs the role participant"),
        ("b", "participant", PermissionDenied, 'is for participant "b"'),
    ],
)
async def test_refused_participant_fails_to_start(secured, owner, role, error, words):
    secured.tokens["a"] = owner and await secured.token(owner, role)
    with pytest.raises(error, match=words):
        await secured.start(secured.counter("a"))
    assert not secured.core.participants.records


async def test_revoking_ends_live_streams_and_their_open_work(secured):
    a, b = await secured.start(await secured.counter_of("a"), await secured.counter_of("b"))
    ida, xiao = await secured.client_of("ida"), await secured.client_of("xiao")
    holding = asyncio.Event()

    async def hold():
        await ida.call("a", "add", amount=1)
        holding.set()
        await until(lambda: ida._connection._current.ended)

    work = asyncio.create_task(ida.run(hold, timeout=FOREVER_S))
    await holding.wait()
    await secured.revoke(secured.tokens["ida"])
    await secured.revoke(secured.tokens["b"])

    with pytest.raises(TransactionAborted, match="INTERRUPTED"):
        await work
    with pytest.raises(Unauthenticated):
        await ida.call("a", "get")
    await until(
        lambda: not b.is_attached and not secured.core.participants.records["b"].attachments
    )
    assert a.is_attached
    assert await xiao.call("a", "get") == 0


async def test_caller_revoked_while_it_commits_is_told_in_doubt_not_refused(secured):
    a = await secured.counter_of("a")
    running, release = asyncio.Event(), asyncio.Event()

    @a.method
    async def slow() -> None:
        await a.numbers["k"].update(lambda number: setattr(number, "value", 1))
        running.set()
        await release.wait()

    await secured.start(a)
    ida = await secured.client_of("ida")
    work = asyncio.create_task(ida.transact([Call("a", "slow")], operation_id="order"))
    await running.wait()
    await secured.revoke(secured.tokens["ida"])
    release.set()

    with pytest.raises(TransactionInDoubt, match="revoked"):
        await work
    assert await (await secured.client_of("ida")).call("a", "get") == 1


async def test_token_file_is_rotated_without_a_restart(secured, tmp_path, monkeypatch):
    files = {name: tmp_path / f"{name}.token" for name in ("a", "ida")}
    roles = {"a": "participant", "ida": "client"}
    for name, file in files.items():
        file.write_text(await secured.token(name, roles[name]) + "\r\n", encoding="utf-8-sig")
    old = dict(secured.tokens)
    secured.tokens["a"] = files["a"]
    await secured.start(secured.counter("a"))
    monkeypatch.setenv("TXCOORD_TOKEN_FILE", str(files["ida"]))
    ida = await secured.client()
    await ida.call("a", "set", value=1)

    for name, file in files.items():
        file.write_text(await secured.token(name, roles[name]))
        await secured.revoke(old[name])
    assert await ida.transact([Call("a", "get")]) == [1]


async def test_tokens_and_revocations_survive_a_restart_and_are_stored_hashed(secured):
    kept, revoked = await secured.token("kept", "admin"), await secured.token("gone", "admin")
    await secured.revoke(revoked)
    await secured.start_daemon()
    assert await secured.code(kept, *LIST) == grpc.StatusCode.OK
    assert await secured.code(revoked, *LIST) == grpc.StatusCode.UNAUTHENTICATED

    await secured.stop_daemon()
    stored = b"".join(path.read_bytes() for path in (secured.folder / "log").iterdir())
    for token in (kept, secured.admin):
        _, token_id, secret = token.split("_")
        assert token_id.encode() in stored
        assert secret.encode() not in stored


async def test_lost_admin_token_is_replaced_while_the_daemon_runs(secured):
    lost, secured.admin = secured.admin, bootstrap.leave(secured.folder / "log", "admin")
    await secured.revoke(lost)
    await secured.start_daemon()
    assert await secured.code(lost, *LIST) == grpc.StatusCode.UNAUTHENTICATED
    assert len((await secured.ask(secured.admin, *LIST)).tokens) == 1


@pytest.mark.parametrize("flaw", ["writable", "foreign", "garbled"])
async def test_bootstrap_file_that_cannot_be_trusted_is_ignored(secured, flaw):
    token = bootstrap.leave(secured.folder / "log", "other")
    [file] = (secured.folder / "log").glob("bootstrap-*")
    if flaw == "writable":
        file.chmod(0o666)
    elif flaw == "garbled":
        file.write_text("{")
    elif os.geteuid() == 0:
        os.chown(file, 12345, -1)
    else:
        pytest.skip("Only root can give a file away.")
    assert await secured.code(token, *LIST) == grpc.StatusCode.UNAUTHENTICATED
    assert await secured.code(secured.admin, *LIST) == grpc.StatusCode.OK


async def test_revoking_prints_a_name_as_text(secured):
    token = await secured.token("web\u202e")
    result = await cli(secured, "token", "revoke", token, "--yes", token=secured.admin)
    assert '"web\\u202e" is revoked' in result.stdout


async def test_revoking_says_who_is_shut_out_and_asks_first(secured):
    token = await secured.token("grafana", "monitor")
    words = ("token", "revoke", token.split("_")[1])
    refused = await cli(secured, *words, typed="n\n", token=secured.admin)
    assert refused.exit_code == 1 and '"grafana" has no other token' in refused.stderr
    assert (await cli(secured, "status", token=token)).exit_code == 0
    await secured.token("grafana", "monitor")
    assert "1 other token" in (await cli(secured, *words, typed="y\n", token=secured.admin)).stderr
    assert (await cli(secured, "status", token=token)).exit_code == 1


async def test_a_backup_needs_no_admins_token(secured, tmp_path):
    made = await cli(secured, "token", "create", "nightly", "--role", "backup", token=secured.admin)
    await secured.stop_daemon()
    await secured.start_daemon()
    result = await cli(secured, "backup", tmp_path / "copy", token=made.stdout.strip())
    assert result.exit_code == 0 and (tmp_path / "copy" / "log.sqlite").exists()


async def test_last_admin_token_cannot_be_revoked(secured):
    with pytest.raises(grpc.aio.AioRpcError, match="last admin token"):
        await secured.revoke(secured.admin)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("admin", "client"), "has the role admin"),
        (("", "client"), "name is empty"),
        (("a\x1fb", "client"), "control character"),
        (("watcher", "monitor", ["a"]), "Only a client or a participant"),
        (("nobody", "unspecified"), "Give a role"),
    ],
)
async def test_token_that_makes_no_sense_is_refused(secured, arguments, words):
    with pytest.raises(grpc.aio.AioRpcError, match=words):
        await secured.token(*arguments)


async def test_full_keyring_still_takes_an_admin(secured, monkeypatch):
    monkeypatch.setattr(keyring, "MAX_TOKENS", 1)
    with pytest.raises(grpc.aio.AioRpcError, match="limit of 1 tokens"):
        await secured.token("ida")
    await secured.token("admin", "admin")


@pytest.fixture
async def open_world(tmp_path):
    """Starts with no token anywhere."""
    worlds = []

    async def start(auth):
        worlds.append(world := SecuredWorld(tmp_path, auth=auth))
        next((tmp_path / "log").glob("bootstrap-*")).unlink()
        await world.start_daemon()
        return world

    yield start
    await worlds[0].close()


async def test_first_token_closes_an_open_daemon_and_its_streams(open_world):
    world = await open_world(Auth.AUTO)
    a = await world.start(world.counter("a"))
    anonymous = await world.client()
    await anonymous.call("a", "get")
    assert await world.code(None, *LIST) == grpc.StatusCode.UNAUTHENTICATED

    bootstrap.leave(world.folder / "log", "admin")
    # A call that is sent while its own stream is being cut would be in doubt.
    await until(lambda: not a.is_attached and anonymous._connection._current.ended)
    with pytest.raises(Unauthenticated):
        await anonymous.call("a", "get")


async def test_required_tokens_are_required_before_there_are_any(open_world):
    world = await open_world(Auth.REQUIRED)
    with pytest.raises(Unauthenticated, match="token bootstrap"):
        await (await world.client()).call("a", "get")


async def test_optional_tokens_let_callers_change_over_one_by_one(open_world):
    world = await open_world(Auth.OPTIONAL)
    world.admin = bootstrap.leave(world.folder / "log", "admin")
    await world.start(world.counter("a"))
    ida, anonymous = await world.client_of("ida"), await world.client()
    async with ida.transaction() as tx:
        await ida.call("a", "add", amount=1)
    assert await anonymous.call("a", "get") == 1
    with pytest.raises(PermissionDenied):
        await anonymous.outcome(tx.id)
    with pytest.raises(Unauthenticated):
        await (await world.client("txc_wrong")).call("a", "get")


@pytest.mark.parametrize(
    ("variables", "keywords", "words"),
    [
        ({"TXCOORD_TOKEN": "x", "TXCOORD_TOKEN_FILE": "y"}, {}, "both set"),
        ({"TXCOORD_TOKEN_FILE": "/no/such/file"}, {}, "Cannot read the token file"),
        ({}, {"token": "canary\nmore"}, "must hold one word"),
        ({"TXCOORD_TLS": "maybe"}, {}, "on or off"),
        ({"TXCOORD_CA_FILE": __file__}, {}, "no certificate in PEM form"),
        ({"TXCOORD_CERT_FILE": __file__}, {}, "both a certificate file and a key file"),
    ],
)
def test_unusable_credentials_are_refused_before_any_call(monkeypatch, variables, keywords, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=words) as caught:
        Client(**keywords)
    assert "canary" not in str(caught.value)


async def test_empty_token_and_tls_off_override_the_shells_settings(world, monkeypatch):
    """As the demo needs, for a daemon of its own."""
    monkeypatch.setenv("TXCOORD_TOKEN", "txc_of_another_daemon")
    monkeypatch.setenv("TXCOORD_CA_FILE", "/no/such/file")
    async with Client(world.address, token="", tls=False) as client:
        assert await client.outcome(operation_id="none") is Outcome.UNKNOWN


@pytest.mark.parametrize("fields", [{"name": "web"}, {"name": "", "role": wire.ROLE_CLIENT}])
async def test_a_token_with_no_role_or_no_name_is_an_invalid_request(secured, fields):
    code = await secured.code(
        secured.admin, "Access.CreateToken", wire.CreateTokenRequest(**fields)
    )
    assert code is grpc.StatusCode.INVALID_ARGUMENT
