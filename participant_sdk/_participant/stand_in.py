"""Stands in for the coordinator, so that a check can run branches on a resource without one."""

from random import SystemRandom

from participant_sdk._client.client import Client, connection_of
from participant_sdk._context.scope import Scope
from participant_sdk._participant.branches import Stage
from participant_sdk._participant.host import ParticipantHost
from participant_sdk.resource import Resource
from txcoord.wire import ids


class StandIn(ParticipantHost):
    """A host that is never started, so its client never dials."""

    def __init__(self, name: str, resource: Resource) -> None:
        super().__init__(name, resource, {}, connection_of(Client()), {})

    def new_transaction_id(self) -> str:
        return ids.new_transaction_id(ids.id_prefix(self.log.epoch_id, 1), SystemRandom())

    def begin(self) -> str:
        return self.branches.open(self.new_transaction_id(), lambda _: None).id

    def scope(self, transaction_id: str, read_only: bool) -> Scope:
        """For work in the branch."""
        return Scope(self.invocations.enter(self.branches.table[transaction_id]), read_only)

    def end_work(self, transaction_id: str) -> None:
        self.branches.table[transaction_id].enter(Stage.PREPARING)
