import pytest

from participant_sdk import StateStore
from participant_sdk.state._sqlite import SqliteStorage
from participant_sdk.testing.contracts import RESOURCE_CHECKS, STORAGE_CHECKS, ResourceSubject
from tests.support.world import Number


def subject(make):
    def entry(store, key):
        return store.state("numbers", Number)[key]

    return ResourceSubject(
        make,
        write=lambda store, key, value: entry(store, key).update(
            lambda number: setattr(number, "value", value)
        ),
        read=lambda store, key: entry(store, key).read(lambda number: number.value),
    )


@pytest.mark.parametrize("check", RESOURCE_CHECKS)
async def test_state_store_is_a_resource(check, tmp_path):
    await check(subject(lambda: StateStore(tmp_path)))


@pytest.mark.parametrize("check", STORAGE_CHECKS)
async def test_sqlite_is_a_state_storage(check, tmp_path):
    await check(lambda: SqliteStorage(tmp_path))


class TakesUnknownForCommitted(StateStore):
    async def commit(self, transaction_ids):
        return dict.fromkeys(await super().commit(transaction_ids), True)


class RecoversNoLocks(StateStore):
    async def open(self, host):
        await super().open(host)
        for transaction_id in self._open.prepared:
            self._open.locks.release(transaction_id)


class LosesBranches(SqliteStorage):
    async def write(self, changes):
        changes.branches = {}
        await super().write(changes)


class SortsWithoutCase(SqliteStorage):
    async def keys(self, start, limit):
        return sorted(await super().keys(start, limit), key=str.lower, reverse=True)


def named(checks, words):
    [check] = [check for check in checks if words in check.__name__]
    return check


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (TakesUnknownForCommitted, "unknown_branch"),
        (RecoversNoLocks, "keeps_its_locks"),
        (lambda folder: StateStore(LosesBranches(folder)), "go_either_way"),
    ],
)
async def test_a_faulty_resource_fails_the_contract(make, words, tmp_path):
    with pytest.raises(AssertionError):
        await named(RESOURCE_CHECKS, words)(subject(lambda: make(tmp_path)))


@pytest.mark.parametrize(
    ("kind", "words"), [(LosesBranches, "every_part"), (SortsWithoutCase, "paged")]
)
async def test_a_faulty_storage_fails_the_contract(kind, words, tmp_path):
    with pytest.raises(AssertionError, match="expected"):
        await named(STORAGE_CHECKS, words)(lambda: kind(tmp_path))
