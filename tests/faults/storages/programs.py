from participant_sdk import Participant, StateStore, TransactionOption
from tests.faults import programs, traps
from tests.support.workloads import install


def participant(name, location, address):
    """The location is a Redis URL, or an Azure table's name and then its connection string."""
    if not location.startswith("redis://"):
        from azure.data.tables.aio import TableClient

        from participant_sdk.state.azure import AzureTableStorage

        table, connection_string = location.split()
        client = TableClient.from_connection_string(connection_string, table)
        location = AzureTableStorage(client, name)
    store = StateStore(location)
    traps.watch(store._storage_for(name), "write", programs._name_store_write)
    participant, notes = Participant(name, store, address=address), store.state("notes", list[str])
    install(participant, store)

    @participant.method(TransactionOption.JOIN)
    async def replace(old: str, new: str, size_bytes: int) -> None:
        await notes[old].delete()
        await notes[new].update(lambda note: note.append("x" * size_bytes))

    programs.serve(participant)
