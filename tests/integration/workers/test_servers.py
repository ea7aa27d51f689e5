"""`Participant.start`, called at import, under the real servers."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from participant_sdk import Call, TransactionError
from tests.support.waiting import until

GUNICORN = "-m gunicorn service:wsgi --bind 127.0.0.1:0"
UVICORN = "-m uvicorn service:asgi --port 0 --lifespan off"
CELERY = "-m celery -A service:celery worker --without-mingle --without-gossip"


@pytest.fixture
async def serve(world, tmp_path):
    folder = tmp_path / "application"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("service.py"), folder)
    servers = []

    def start(arguments, **variables):
        variables |= {"TXCOORD_ADDRESS": world.address, "PYTHONDONTWRITEBYTECODE": "1"}
        server = subprocess.Popen(
            [sys.executable, *arguments.split()],
            cwd=folder,
            env=os.environ | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)} | variables,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        servers.append(server)
        return server

    start.source = folder / "service.py"
    yield start
    for server in servers:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def attached(world):
    record = world.core.participants.records.get("service")
    return len(record.attachments) if record else 0


async def answers(client):
    """From every replica, as they take turns. Empty while they come and go."""
    try:
        return {tuple(await client.send(Call("service", "who"), timeout=1)) for _ in range(6)}
    except TransactionError:
        return set()


async def workers(client, count, *, version="first version", without=()):
    async def found():
        # Asking without a pause would take the CPU from the server that is starting.
        await asyncio.sleep(0.1)
        seen = await answers(client)
        pids = {pid for pid, _ in seen}
        is_right = {v for _, v in seen} == {version} and pids.isdisjoint(without)
        return is_right and len(pids) == count and pids

    return await until(found)


@pytest.mark.parametrize(
    "command",
    [f"{GUNICORN} -w 2", f"{GUNICORN} -w 2 --preload", f"{UVICORN} --workers 2", f"{CELERY} -c 2"],
    ids=["gunicorn", "preload", "uvicorn", "celery"],
)
async def test_each_worker_serves_and_their_parent_does_not(world, client, serve, command):
    server = serve(command)
    await workers(client, 2, without=[server.pid])
    assert attached(world) == 2
    server.terminate()
    await until(lambda: server.poll() is not None and not attached(world))


async def test_a_celery_pool_that_does_not_fork_serves_in_its_one_process(client, serve):
    server = serve(f"{CELERY} --pool solo")
    assert await workers(client, 1) == {server.pid}


@pytest.mark.parametrize(
    "command",
    [
        "-m flask --app service run --debug --port 0",
        "service.py",
        "-m django runserver 127.0.0.1:0 --settings service",
        f"{UVICORN} --reload",
    ],
    ids=["flask", "flask-script", "django", "uvicorn"],
)
async def test_after_an_edit_only_the_new_code_runs(world, client, serve, command):
    server = serve(command)
    [first] = await workers(client, 1, without=[server.pid])
    edited = serve.source.read_text().replace("first version", "second version")

    async def has_reloaded():
        # A reloader misses an edit that comes before its first look.
        if attached(world) and any(pid == first for pid, _ in await answers(client)):
            serve.source.write_text(edited)
            await asyncio.sleep(0.2)
            return False
        return True

    await until(has_reloaded)
    await workers(client, 1, version="second version", without=[server.pid])
    assert attached(world) == 1


async def test_a_new_worker_finishes_the_branch_of_a_killed_one_with_no_request(
    postgres, world, client, serve
):
    postgres.query("create table rows (n int)")
    url = postgres.url.replace("postgresql://", "postgresql+psycopg://")
    serve(f"{GUNICORN} --preload", DATABASE=url)
    await until(lambda: attached(world))
    [killed] = await client.transact([Call("service", "add_and_die_at_commit")])
    await until(lambda: postgres.query("select n from rows"))
    await workers(client, 1, without=[killed])


async def test_it_starts_while_the_daemon_is_down_and_attaches_later(world, client, serve):
    await world.stop_daemon()
    serve.source.with_name("main.py").write_text(
        "import service, pathlib, signal\npathlib.Path('started').touch()\nsignal.pause()"
    )
    server = serve("main.py")
    await until(serve.source.with_name("started").exists)
    await world.start_daemon()
    assert await workers(client, 1) == {server.pid}


@pytest.mark.parametrize(
    "start",
    [
        "p.start()",
        "p.start(); atexit.register(p.stop)",
        "p.__enter__(); atexit.register(p.__exit__)",
    ],
)
async def test_it_stops_cleanly_at_exit(postgres, world, start):
    postgres.query("create table rows (n int)")
    script = f"""
import atexit, sys
from sqlalchemy import create_engine, text
from participant_sdk import Participant, sync
from participant_sdk.sql import SQLAlchemy

engine = create_engine(sys.argv[1].replace("postgresql://", "postgresql+psycopg://"))
p = Participant("service", SQLAlchemy(engine), address=sys.argv[2])
atexit.register(lambda: print(p.is_attached))
{start}
with sync.Client(sys.argv[2]).transaction(), engine.begin() as connection:
    connection.execute(text("insert into rows values (1)"))
"""
    command = [sys.executable, "-c", script, postgres.url, world.address]
    done = await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")
    assert len(postgres.query("select n from rows")) == 1


@pytest.mark.parametrize(
    "command", ["-m flask --app service shell", "-m django shell --settings service"]
)
async def test_a_shell_takes_none_of_the_services_calls(world, tmp_path, command):
    shutil.copy(Path(__file__).with_name("service.py"), tmp_path)
    # Any other program would have opened it by then.
    typed = "import service, time; time.sleep(1.5); print('ended')\n"
    done = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, *command.split()],
        cwd=tmp_path,
        env=os.environ | {"TXCOORD_ADDRESS": world.address, "HOME": str(tmp_path)},
        input=typed,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert "ended" in done.stdout, done
    assert "service" not in world.core.participants.records
