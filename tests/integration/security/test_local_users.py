"""With no tokens, a daemon serves its own user and root, and nobody else."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

from coordinator.core import RULES
from coordinator.server.local_users import Connection, ask_netlink, read_proc
from coordinator.server.security import Auth, Security
from tests.integration.security.other_user import refusals
from txcoord.wire.grpc_link import GrpcDialer
from txcoord.wire.link import LinkClosed, LinkRefused

NOBODY = 65534
PROBES = {"Health.Check", "Health.Watch", "/healthz", "/readyz"}
ADMINS_ONLY = {"Access.CreateToken", "Access.ListTokens", "Access.RevokeToken"}
OPERATING = {action for action, rule in RULES.items() if rule.is_operating}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells users apart.")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can become another user.")


async def refusals_of(user, daemon):
    words = [sys.executable, "-m", "tests.integration.security.other_user", str(user)]
    words += [daemon.address, daemon.http_address]
    return json.loads(await asyncio.to_thread(subprocess.check_output, words))


def refused(answers):
    return {door for door, refusal in answers.items() if refusal}


@as_root
@pytest.mark.parametrize("has_netlink", [True, False], ids=["netlink", "netlink forbidden"])
async def test_another_local_user_gets_only_the_probes(world, monkeypatch, has_netlink):
    if not has_netlink:
        monkeypatch.setattr(socket, "AF_NETLINK", socket.AF_UNSPEC)
    await world.start_daemon()
    answers = await refusals_of(NOBODY, world.daemon)
    assert set(answers) - refused(answers) == PROBES
    assert all("txcoord token bootstrap" in answers[door] for door in refused(answers))
    assert refused(await refusals(world.address, world.daemon.http_address)) == ADMINS_ONLY


@as_root
async def test_the_daemons_own_user_and_root_need_no_token(world, monkeypatch):
    await world.start_daemon()
    monkeypatch.setattr("coordinator.server.gate.os.geteuid", lambda: NOBODY)
    assert refused(await refusals_of(NOBODY, world.daemon)) == ADMINS_ONLY
    assert refused(await refusals(world.address, world.daemon.http_address)) == ADMINS_ONLY


@as_root
async def test_optional_tokens_let_another_user_work_but_not_operate(world):
    world.security = Security(Auth.OPTIONAL)
    await world.start_daemon()
    assert refused(await refusals_of(NOBODY, world.daemon)) == OPERATING | ADMINS_ONLY


async def test_where_users_cannot_be_told_apart_operating_needs_a_token(world, monkeypatch):
    monkeypatch.setattr("coordinator.server.gate.owner_finder", lambda: None)
    await world.start_daemon()
    answers = await refusals(world.address, world.daemon.http_address)
    assert refused(answers) == OPERATING | ADMINS_ONLY
    assert "txcoord token bootstrap" in answers["Operator.Backup"]


async def test_a_caller_whose_socket_is_gone_is_no_stranger(world, monkeypatch):
    # As when a participant gives up on a stalled daemon, which comes to its call later.
    monkeypatch.setattr("coordinator.server.gate.owner_finder", lambda: lambda _: None)
    await world.start_daemon()
    with pytest.raises(LinkClosed, match="cannot learn which user") as caught:
        await GrpcDialer(world.address).dial_participant()
    assert not isinstance(caught.value, LinkRefused)
    assert world.core.turned_away.lately() == []


def test_a_daemon_whose_id_stands_for_all_outsiders_does_not_trust_it():
    program = "from coordinator.server.local_users import owner_finder; print(owner_finder())"
    words = ["unshare", f"--map-user={NOBODY}", sys.executable, "-c", program]
    try:
        subprocess.run([*words[:2], "true"], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("No user namespace can be made here.")
    assert subprocess.check_output(words, text=True).strip() == "None"


@contextlib.contextmanager
def connected(listen, dial):
    def family(host):
        return socket.AF_INET6 if ":" in host else socket.AF_INET

    with contextlib.ExitStack() as stack:
        try:
            caller = stack.enter_context(socket.socket(family(dial)))
            listener = stack.enter_context(socket.create_server((listen, 0), family=family(listen)))
        except OSError:
            pytest.skip("There is no IPv6 here.")
        caller.connect((dial, listener.getsockname()[1]))
        accepted = stack.enter_context(listener.accept()[0])
        yield caller, Connection(accepted.getpeername()[:2], accepted.getsockname()[:2])


@pytest.mark.parametrize("find", [ask_netlink, read_proc])
@pytest.mark.parametrize(
    ("listen", "dial"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.2", "::ffff:127.0.0.2"), ("::1", "::1")],
)
def test_only_an_open_socket_with_the_same_two_ends_has_an_owner(find, listen, dial):
    with connected(listen, dial) as (caller, connection):
        assert find(connection) == os.geteuid()
        elsewhere = ("::2" if ":" in listen else "127.0.0.3", connection.daemon[1])
        assert find(connection._replace(daemon=elsewhere)) is None
        # The caller's port is one that something listens on.
        assert find(Connection(connection.daemon, (listen, 1))) is None
        caller.close()
        assert find(connection) is None
