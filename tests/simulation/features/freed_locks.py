"""Resources that free their read locks when they prepare, as MariaDB does (rule 23)."""

from dataclasses import replace

from participant_sdk import StateStore
from tests.simulation.disk import Disk
from tests.simulation.features import bank_and_lists
from tests.simulation.mutation import Mutant
from tests.simulation.storage import SimulatedStorage, StoreData
from tests.support.workloads import install

_NEEDS = ("FreedReadLocks",)


class _FreeingStore(StateStore):
    prepare_keeps_locks = False

    def __init__(self, world, disk, **settings):
        super().__init__(SimulatedStorage(disk), random=world.new_random(), **settings)
        self._world = world

    async def prepare(self, transaction_id):
        wrote = await super().prepare(transaction_id)
        store = self._opened()
        table, written = store.locks.table, store.prepared.get(transaction_id, {})
        held = table.keys.get(transaction_id, {})
        if read := {key: None for key in held if not table.locks[key].exclusive}:
            table.keys[transaction_id] = read
            store.locks._wake(table.release(transaction_id))
            table.keys[transaction_id] = {key: None for key in held if key not in read}
            self._world.count(f"path: a {'writer' if written else 'reader'} freed its read locks")
        return wrote


class FreedReadLocks(bank_and_lists.HotKeys):
    share = 0.5
    counters = ("path: a reader freed its read locks", "path: a writer freed its read locks")
    mutants = (
        Mutant(
            "prepare a branch that frees locks before its siblings have locked",
            "coordinator.core.transactions.one_shots:OneShots._dispatch",
            "if participant.prepare_frees_locks and len(slots) > 1:",
            "if False:",
            needs=_NEEDS,
        ),
        Mutant(
            "keep quiet about the locks that a prepare frees",
            "participant_sdk._participant.attachment:make_hello",
            'not getattr(host.resource, "prepare_keeps_locks", True)',
            "False",
            needs=_NEEDS,
        ),
    )

    def add_participants(self):
        names = ["a", "b", "c"][: self.world.random.choice((2, 2, 3))]
        for name in names:
            if name == "a" or self.world.chance(0.7):
                self._add_freeing(name)
            else:
                self.cluster.add_state_participant(name)
        self.cluster.installers.append(install)
        return names

    def _add_freeing(self, name):
        disk = Disk(self.world, f"{name} store", StoreData())

        def new_store(_):
            settings = self.cluster.store_settings | {"early_release": False}
            return _FreeingStore(self.world, disk, **settings)

        self.cluster.add_participant(name, new_store, disk)

    def draw_mix(self):
        choice = self.world.random.choice
        return replace(
            super().draw_mix(), one_shots=0.9, keys=choice((1, 2)), nesting=choice((0, 0, 0.1))
        )
