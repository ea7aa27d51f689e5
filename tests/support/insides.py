"""The parts of a core, for tests that look inside it."""

from coordinator.core import Actor
from txcoord.v1 import operator_pb2 as wire
from txcoord.wire.failures import Failure


class Insides:
    """Has the core's parts, its `operator`, and the facade's own names."""

    def __init__(self, core):
        vars(self).update(vars(core._parts), parts=core._parts, facade=core)
        self.operator = Operator(core._commands.operator)

    def __getattr__(self, name):
        return getattr(self.facade, name)


class Operator:
    """Acts at once, with no wait for the fence. `done` gets a Failure, or None."""

    def __init__(self, operator):
        self._operator = operator
        self.parts = operator.parts
        self.participants = operator.list_participants

    def abort(self, transaction_id, done):
        request = wire.AbortTransactionRequest(transaction_id=transaction_id)
        self._ask(self._operator.abort, request, done)

    def accept(self, name, done, **fields):
        self._ask(self._operator.accept, wire.AcceptParticipantRequest(name=name, **fields), done)

    def retire(self, name, done, **fields):
        self._ask(self._operator.retire, wire.RetireParticipantRequest(name=name, **fields), done)

    def resolve(self, transaction_id, commit, done, **fields):
        request = wire.ResolveRequest(transaction_id=transaction_id, commit=commit, **fields)
        self._ask(self._operator.resolve, request, done)

    def clear_heuristic(self, transaction_id, done, **fields):
        request = wire.ClearHeuristicRequest(transaction_id=transaction_id, **fields)
        self._ask(self._operator.clear_heuristic, request, done)

    def _ask(self, action, request, done):
        action(request, lambda end: done(end if isinstance(end, Failure) else None), Actor())
