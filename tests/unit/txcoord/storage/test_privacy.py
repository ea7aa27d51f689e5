import os
import stat

import pytest

from participant_sdk import StateStore


def modes(folder):
    return {p.name: stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.iterdir())}


def open_up(folder):
    for path in folder.iterdir():
        path.chmod(0o666)
    folder.chmod(0o777)


@pytest.fixture(autouse=True)
def careless_umask():
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.mark.parametrize("existing", [False, True])
async def test_log_and_store_are_private_to_their_owner(world, client, tmp_path, existing):
    bank = await world.start(world.counter("bank"))
    if existing:
        await world.stop(bank)
        await world.stop_daemon()
        open_up(tmp_path / "log")
        open_up(tmp_path / "bank")
        await world.start_daemon()
        await world.start(world.counter("bank"))
    await client.call("bank", "set", value=1)

    for folder in ("log", "bank"):
        found = modes(tmp_path / folder)
        assert found.pop(folder) == 0o700
        assert any(name.endswith("-wal") for name in found)
        assert set(found.values()) == {0o600}


async def test_folder_that_serves_something_else_too_keeps_its_mode(world, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir(mode=0o755)
    (shared / "index.html").touch(mode=0o644)

    await world.start(world.counter("bank", StateStore(shared)))

    found = modes(shared)
    assert (found.pop("shared"), found.pop("index.html")) == (0o755, 0o644)
    assert set(found.values()) == {0o600}
