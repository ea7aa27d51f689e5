"""The resource of a participant that was given none, and only calls others."""

from collections.abc import Mapping, Sequence

from participant_sdk.resource import Host, Inventory, LogMark, Work


class NoResource:
    """Every process has the same empty store, so any may attach, to any log."""

    shared = True
    position = 0

    async def open(self, host: Host) -> None:
        pass

    async def scan(self) -> Inventory:
        return Inventory("none", LogMark(), (), ())

    async def bind(self, log: LogMark) -> None:
        pass

    async def prepare(self, transaction_id: str) -> bool:
        return False

    async def commit(self, transaction_ids: Sequence[str]) -> Mapping[str, bool]:
        # Asked only if an operator gave it the name of a store that had prepared these.
        return dict.fromkeys(transaction_ids, False)

    async def rollback(self, transaction_id: str) -> None:
        pass

    async def forget(self, transaction_ids: Sequence[str]) -> None:
        pass

    async def open_snapshot(self, work: Work) -> None:
        pass

    async def take_snapshot(self, transaction_id: str) -> None:
        pass

    async def close(self) -> None:
        pass
