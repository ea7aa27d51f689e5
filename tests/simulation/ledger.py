"""What really happened, as seen from the disks and the wire. It survives every fault.

Emits "told" (link, transaction id, whether committed) each time a coordinator states a decision.
"""

from collections import defaultdict

from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire.failures import is_abort


class Ledger:
    def __init__(self, world):
        self._world = world
        # By transaction id: every commit that was ever durable, and every one that was pruned.
        self.commits = {}
        self.pruned = {}
        # By transaction id: the store disks on which it was ever prepared, and ever applied.
        self.prepared = defaultdict(dict)
        self.applied = defaultdict(dict)
        # What a fault destroyed: epochs that the log no longer holds whole, and store disks.
        self.lost_epochs = {}
        self.damaged_stores = {}
        # Names that an operator gave up on.
        self.retired = {}
        # Whether an operator accepted a loss of data, after which the data proves nothing.
        self.data_was_lost = False
        self._requests = {}
        world.on("log written", self._on_log_written)
        world.on("log pruned", self._on_log_pruned)
        world.on("store writing", self._on_store_writing)
        world.on("sent", self._on_sent)

    @property
    def history_was_destroyed(self):
        return bool(self.lost_epochs or self.damaged_stores or self.retired)

    def _on_log_written(self, disk, write):
        self.commits.update((d.transaction_id, d) for d in write.decisions if d.committed)

    def _on_log_pruned(self, disk, decision):
        self.pruned[decision.transaction_id] = None

    def _on_store_writing(self, disk, changes):
        for transaction_id, record in changes.branches.items():
            (self.applied if record is None else self.prepared)[transaction_id][disk] = None

    def _on_sent(self, link, kind, message):
        if isinstance(message, wire.Request):
            if kind in ("abort", "call"):
                self._requests[link, message.number] = getattr(message, kind)
        elif kind == "decide":
            for transaction_id in message.decide.transaction_ids:
                self._world.emit("told", link, transaction_id, message.decide.commit)
        elif isinstance(message, wire.Reply):
            transaction_id, committed = self._verdict(link, kind, message)
            if transaction_id:
                self._world.emit("told", link, transaction_id, committed)

    def _verdict(self, link, kind, reply):
        request = self._requests.pop((link.peer, reply.number), None)
        match kind:
            case "commit" | "transact":
                return getattr(reply, kind).transaction_id, True
            case "begin" if reply.begin.replayed:
                return reply.begin.transaction_id, True
            case "call":
                return request.new_transaction_id, True
            case "abort":
                return request.transaction_id, False
            case "failure" if is_abort(reply.failure):
                return reply.failure.transaction_id, False
            case "get_outcome":
                outcome = reply.get_outcome.outcome
                if outcome in (wire.OUTCOME_COMMITTED, wire.OUTCOME_ABORTED):
                    return reply.get_outcome.transaction_id, outcome == wire.OUTCOME_COMMITTED
        return "", False
