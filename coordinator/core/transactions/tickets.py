"""Tickets: each lets one request over the application's own transport join, once (rule 9)."""

from coordinator.core.base.principals import Principal, out_of_reach
from txcoord.v1.coordinator_pb2 import CallContext
from txcoord.wire.failures import Refused, reasons


class Tickets:
    """Those of one transaction."""

    def __init__(self) -> None:
        # Each with its context and its issuer, or None once it is used.
        self._issued: dict[str, tuple[CallContext, Principal] | None] = {}

    def __contains__(self, ticket: str) -> bool:
        return ticket in self._issued

    @property
    def has_unused(self) -> bool:
        return any(self._issued.values())

    def issue(self, ticket: str, context: CallContext, issuer: Principal) -> None:
        self._issued[ticket] = (context, issuer)

    def use(self, ticket: str, participant: str) -> CallContext:
        context, self._issued[ticket] = self.check(ticket, participant), None
        return context

    def check(self, ticket: str, participant: str) -> CallContext:
        """Raises unless that participant may use it."""
        issued = self._issued[ticket]
        if issued is None:
            message = "A txcoord-context header was used twice. Make one for each request."
            raise Refused(reasons.REASON_ORPHAN_CALL, message)
        context, issuer = issued
        if not issuer.reaches(participant):
            raise out_of_reach(issuer.identity, participant)
        return context
