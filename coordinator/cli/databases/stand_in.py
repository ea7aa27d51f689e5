"""Stands in for the coordinator, so that a real participant can run branches without one."""

import contextlib
from collections.abc import Iterator
from random import SystemRandom

from participant_sdk import Client
from participant_sdk._context.transaction import Scope, scope_variable
from participant_sdk._participant.branches import Stage
from participant_sdk._participant.host import ParticipantHost
from participant_sdk.resource import LogMark, Resource
from txcoord.wire import ids

_random = SystemRandom()


class StandIn:
    def __init__(self, name: str, resource: Resource) -> None:
        # It is never started, so its client never dials.
        self.host = ParticipantHost(name, resource, {}, Client()._connection)
        self.host.log = LogMark(ids.new_identity(_random), ids.new_identity(_random), 1)

    def new_transaction_id(self) -> str:
        return ids.new_transaction_id(ids.id_prefix(self.host.log.epoch_id, 1), _random)

    @contextlib.contextmanager
    def transaction(self, *, read_only: bool = False) -> Iterator[str]:
        """A new one is ambient inside. The caller then has the resource end its branch."""
        transaction_id, branches = self.new_transaction_id(), self.host.branches
        branches.open(transaction_id, lambda _: None)
        branch = branches.table[transaction_id]
        token = scope_variable.set(Scope(self.host.invocations.handle(branch), read_only))
        try:
            yield transaction_id
        finally:
            scope_variable.reset(token)
        branch.enter(Stage.PREPARING)
