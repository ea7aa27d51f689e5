"""Forces outcomes by rewriting messages on its links. Neither end knows of it."""

from coordinator.core import ANONYMOUS, Principal
from coordinator.runtime.engine import Engine
from participant_sdk.testing._stores import InheritingLink, ParticipantLink
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire.failures import Failure, fail, reasons
from txcoord.wire.link import Link

ClientLink = Link[wire.ExchangeResponse, wire.ExchangeRequest]

_HIDDEN = "The test hid the outcome."


class Fault:
    """A forced outcome. `transaction_ids` lists the transactions that have met it."""

    def __init__(self, abort: Failure | None, *, hides_outcome: bool, times: int) -> None:
        if not (isinstance(times, int) and times >= 1):
            raise ValueError(f"times must be a whole number from 1 up, not {times!r}.")
        self.transaction_ids: list[str] = []
        self._abort = abort
        self._hides_outcome = hides_outcome
        self._left = times


class FaultyEngine(Engine):
    faults: list[Fault]

    async def serve_client(self, link: ClientLink, who: Principal = ANONYMOUS) -> None:
        await super().serve_client(_FaultyLink(link, self), who)

    async def serve_participant(self, link: ParticipantLink, who: Principal = ANONYMOUS) -> None:
        await super().serve_participant(InheritingLink(link), who)

    def take_fault(self, request: wire.Request) -> tuple[Fault, str] | None:
        """The oldest fault that is not spent, and the transaction, if this asks for a commit."""
        fault = next((fault for fault in self.faults if fault._left), None)
        if fault is None or not (transaction_id := self._committing(request)):
            return None
        fault._left -= 1
        return fault, transaction_id

    def _committing(self, request: wire.Request) -> str:
        call, epoch = request.call, self.epoch
        if epoch and epoch.core.gives_transaction(call.participant, call.method):
            return call.new_transaction_id
        return request.commit.transaction_id or request.transact.transaction_id


class _FaultyLink:
    def __init__(self, link: ClientLink, engine: FaultyEngine) -> None:
        self._link = link
        self._engine = engine
        self.close = link.close
        # By request number.
        self._struck: dict[int, tuple[Fault, str]] = {}
        # The SDK asks once about a lost reply. That answer is hidden too, and later ones are true.
        self._hidden: set[str] = set()

    async def receive(self) -> wire.ExchangeRequest:
        batch = await self._link.receive()
        for request in batch.requests:
            if struck := self._engine.take_fault(request):
                fault, transaction_id = self._struck[request.number] = struck
                if fault._abort is not None:
                    abort = wire.AbortRequest(transaction_id=transaction_id, cause=fault._abort)
                    request.abort.CopyFrom(abort)
        return batch

    async def send(self, batch: wire.ExchangeResponse) -> None:
        for reply in batch.replies:
            if struck := self._struck.pop(reply.number, None):
                self._rewrite(reply, *struck)
            elif (transaction_id := reply.get_outcome.transaction_id) in self._hidden:
                self._hidden.remove(transaction_id)
                unknown = fail(reasons.REASON_OUTCOME_UNKNOWN, _HIDDEN)
                reply.get_outcome.CopyFrom(
                    wire.GetOutcomeResponse(outcome=wire.OUTCOME_UNKNOWN, failure=unknown)
                )
        await self._link.send(batch)

    def _rewrite(self, reply: wire.Reply, fault: Fault, transaction_id: str) -> None:
        if fault._abort is None and reply.HasField("failure"):
            # It failed by itself, so the fault waits for one that commits.
            fault._left += 1
            return
        fault.transaction_ids.append(transaction_id)
        if fault._hides_outcome:
            self._hidden.add(transaction_id)
            reply.failure.CopyFrom(fail(reasons.REASON_OUTCOME_UNKNOWN, _HIDDEN))
        elif fault._abort is not None:
            reply.failure.CopyFrom(fault._abort)
        reply.failure.transaction_id = transaction_id
