"""Checks each client request against its caller's role, its limit and what it owns."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from coordinator.core.access.rules import authorize
from coordinator.core.base.principals import Principal, Role, not_yours, out_of_reach
from coordinator.core.transactions.deciding import TransactionPart
from txcoord.v1 import saga_pb2
from txcoord.v1.coordinator_pb2 import Request
from txcoord.wire.partitions import covers

_RPC_BY_INPUT: dict[object, str] = {
    method.input_type: f"{service.name}.{method.name}"
    for file in (Request.DESCRIPTOR.file, saga_pb2.DESCRIPTOR)
    for service in file.services_by_name.values()
    for method in service.methods
}
# For each kind of request on the stream, the name of its rule.
ACTIONS = {
    kind.name: _RPC_BY_INPUT.get(kind.message_type, f"Exchange.{kind.name}")
    for kind in Request.DESCRIPTOR.oneofs_by_name["kind"].fields
}


class Guard(TransactionPart):
    def check(self, who: Principal, kind: str, message: Message) -> None:
        """Raises Refused. Transactions that have ended are guarded where they are looked up."""
        rule = authorize(who, ACTIONS[kind])
        transaction = self.transactions.open.get(getattr(message, "transaction_id", ""))
        if transaction is not None and not who.owns(transaction.identity):
            takes_part = who.role is Role.PARTICIPANT and any(
                covers(who.identity, name) for name in transaction.branches
            )
            if not (rule.is_work and takes_part):
                raise not_yours(transaction.id)
        if who.role is not Role.PARTICIPANT:
            self._drop_foreign_parent(who, getattr(message, "begin", message))
        if who.reach is None:
            return
        for name in _participants_in(message):
            if not who.reaches(name):
                refusal = out_of_reach(who.identity, name)
                if transaction is not None and rule.is_work:
                    self.transactions.abort(transaction, refusal.failure)
                raise refusal

    def _drop_foreign_parent(self, who: Principal, message: Any) -> None:
        """Posing as the child of another's transaction could get that one aborted."""
        if hasattr(message, "options") and message.HasField("options"):
            context = message.options.context
        elif hasattr(message, "context"):
            context = message.context
        else:
            return
        if parent_id := context.parent_id:
            parent = self.transactions.open.get(parent_id)
            identity = parent.identity if parent else self.history.identity_of_abort(parent_id)
            if not who.owns(identity):
                context.parent_id = ""


def _participants_in(message: Message) -> Iterator[str]:
    """Every `participant` or `participants`, at any depth, so that a new request is covered too."""
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if isinstance(value, Message) else value:
                if isinstance(inner, Message):
                    yield from _participants_in(inner)
        elif field.name == "participant":
            yield value
        elif field.name == "participants":
            yield from value
