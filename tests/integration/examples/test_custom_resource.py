import asyncio
import os

import pytest

from examples.custom_resource.json_file import JsonFile
from participant_sdk import ResourceUnusable, TransactionOption
from participant_sdk.testing.contracts import RESOURCE_CHECKS, SNAPSHOT_CHECKS, ResourceSubject


async def read(file, key):
    return await file.get(key) or 0


@pytest.mark.parametrize("check", RESOURCE_CHECKS + SNAPSHOT_CHECKS)
async def test_the_json_file_is_a_resource(check, tmp_path):
    await check(ResourceSubject(lambda: JsonFile(tmp_path), write=JsonFile.set, read=read))


async def test_a_snapshot_that_is_taken_too_early_fails_the_contract(tmp_path):
    class Early(JsonFile):
        async def open_snapshot(self, work):
            await super().take_snapshot(work.transaction_id)

        async def take_snapshot(self, transaction_id):
            pass

    with pytest.raises(AssertionError, match="values in the snapshot"):
        await SNAPSHOT_CHECKS[0](ResourceSubject(lambda: Early(tmp_path), Early.set, read))


@pytest.fixture
async def file(world):
    file = JsonFile(world.folder / "file")
    participant = world.participant("file", file)

    @participant.method(TransactionOption.CREATE_OR_JOIN)
    async def add(key: str, amount: int) -> int:
        await file.set(key, value := (await file.get(key) or 0) + amount)
        return value

    await world.start(participant, world.counter("state"))
    return file


async def test_a_deadlock_with_a_state_store_is_broken(file, client):
    attempts, both_hold = [], asyncio.Barrier(2)

    async def cross(first, second):
        attempts.append(first)
        await client.call(first, "add", key="k", amount=1)
        if len(attempts) <= 2:
            await both_hold.wait()
        await client.call(second, "add", key="k", amount=1)

    await asyncio.gather(
        client.run(lambda: cross("file", "state"), timeout=3600),
        client.run(lambda: cross("state", "file"), timeout=3600),
    )
    assert len(attempts) == 3
    assert await client.call("file", "add", key="k", amount=0) == 2
    assert await client.call("state", "get") == 2


async def test_a_write_that_lands_but_reports_failure_applies_once(file, client, monkeypatch):
    errors, fsync = [OSError("the disk failed")], os.fsync

    def failing(descriptor):
        if descriptor == file._folder and errors:
            raise errors.pop()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    await client.run(lambda: client.call("file", "add", key="k", amount=1))
    assert not errors
    assert await client.call("file", "add", key="k", amount=0) == 1


async def test_a_second_owner_is_refused(file, world):
    with pytest.raises(ResourceUnusable, match="in use"):
        await world.start(world.participant("rival", JsonFile(world.folder / "file")))
