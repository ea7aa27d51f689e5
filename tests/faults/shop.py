"""The services of examples/place_order/, as programs of the cluster."""

from examples.place_order.services import make_service
from participant_sdk import StateStore
from tests.faults import programs, traps


def service(name, location, address):
    folder, provider_url = location
    store = StateStore(folder)
    traps.watch(store._storage_for(name), "write", programs._name_store_write)
    programs.serve(make_service(name, store, address, provider_url))
