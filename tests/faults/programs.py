"""What the cluster's processes run: the real command and SDK, with traps laid from outside."""

import logging
import sys

from coordinator.cli import main
from coordinator.runtime.engine import Engine
from participant_sdk import Participant, StateStore, TransactionOption
from participant_sdk._base import connection
from tests.faults import traps
from tests.support.workloads import install


def coordinator(*arguments):
    construct = Engine.__init__

    def construct_watched(engine, log, *rest, **keywords):
        traps.watch(log, "write", _name_log_write)
        construct(engine, log, *rest, **keywords)

    Engine.__init__ = construct_watched
    sys.argv = ["txcoord", "serve", *arguments]
    main()


def state_participant(name, location, address):
    store = StateStore(location)
    traps.watch(store._storage_for(name), "write", _name_store_write)
    participant = Participant(name, store, address=address)
    install(participant, store)
    serve(participant)


def serve(participant):
    """Runs a participant of any kind."""
    offer_leftovers(participant)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    participant.run()


def offer_leftovers(participant):
    """Adds the method by which the cluster learns that it has settled."""

    @participant.method(TransactionOption.NOT_ALLOWED)
    async def leftovers() -> list[str]:
        inventory = await participant.resource.scan()
        return [*inventory.prepared, *inventory.applied, *participant._host.branches.table]


def redial_quickly():
    """A hook. Restarts in quick succession would otherwise spend their time in the back-off."""
    connection._REDIAL = connection._REDIAL._replace(max_s=0.03)


def _name_log_write(write):
    return ["decision"] * len(write.decisions) + ["confirmed"] * len(write.confirmed)


def _name_store_write(changes):
    names = ["commit" if record is None else "prepare" for record in changes.branches.values()]
    return names + ["end"] * len(changes.ended)
