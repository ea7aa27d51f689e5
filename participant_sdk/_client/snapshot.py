"""The block of `Client.snapshot`: a read-only transaction that the coordinator cuts first."""

import asyncio
from collections.abc import Sequence

from participant_sdk._base.connection import ASK_AGAIN_S, Connection
from participant_sdk._base.errors import NEVER_STARTED, InvalidRequest, to_error
from participant_sdk._base.options import TransactionOption
from participant_sdk._base.values import codec
from participant_sdk._client import interactive, standing
from participant_sdk._client.block import Block
from participant_sdk._client.interactive import Options
from participant_sdk._context import loop_thread
from participant_sdk._context.accounting import GRACE_S, lost
from participant_sdk._context.root import Root
from participant_sdk._context.scope import Scope, refuse_inside
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire.failures import Failure, fail, reasons
from txcoord.wire.limits import MAX_TIMEOUT_S

# A busy machine may miss a hold. This is time for three, with the rests between, by default.
_HOLDS = 3
_RETRYING_S = 3.0


class SnapshotBlock(Block):
    def __init__(
        self, connection: Connection, names: Sequence[str], timeout_s: float | None
    ) -> None:
        options = Options(MAX_TIMEOUT_S if timeout_s is None else timeout_s, read_only=True)
        super().__init__(connection, TransactionOption.CREATE, options)
        if not names:
            raise InvalidRequest('Name the participants to read: snapshot("orders", "billing").')
        for name in names:
            codec.check_name(name, "participant name")
        self._names = names

    async def enter(self, outer: Scope) -> Scope:
        if self.was_entered:
            raise InvalidRequest("Call snapshot() again for each block.")
        refuse_inside(
            "A snapshot cannot be part of a transaction, or of another snapshot. Take it before, "
            "or under TransactionOption.SUPPRESS."
        )
        loop = loop_thread.loop_for(self._connection)
        self._root = await loop_thread.on_loop(self._cut(outer), loop)
        self.was_entered = True
        return self._options.scope(outer, self._root)

    async def _cut(self, outer: Scope) -> Root:
        connection, options = self._connection, self._options
        began_s = connection.now_s()
        patience_s = min(options.timeout_s or MAX_TIMEOUT_S, connection.timeout_s)
        deadline_s = began_s + patience_s
        retry_until_s = min(deadline_s, began_s + _RETRYING_S)
        missed: list[Failure] = []
        while True:
            await standing.check(connection, self._names, patience_s)
            session = await connection.wait(deadline_s, admitted=interactive.is_admitted(outer))
            await standing.wait_until_attached(connection, self._names, deadline_s)
            now_s = connection.now_s()
            root, begin = interactive.new_root(connection, session, options, outer, began_s, now_s)
            # Its branches exist already, so work here waits to hear that its own is one of them.
            root.has_called_out = root.is_snapshot = True
            request = wire.SnapshotRequest(participants=self._names, begin=begin.begin)
            answered_s = retry_until_s if missed else now_s + 2 * connection.timeout_s + GRACE_S
            reply = None
            try:
                reply = await session.ask(wire.Request(snapshot=request), answered_s)
            finally:
                if reply is None:
                    session.tell(wire.Request(abort=wire.AbortRequest(transaction_id=root.id)))
            if reply is not None and reply.HasField("snapshot"):
                return root
            if reply is not None and not reply.HasField("failure"):
                raise InvalidRequest("This coordinator is too old for snapshots. Upgrade it.")
            failure = lost() if reply is None else reply.failure
            if reply is None and not session.ended:
                silence = fail(reasons.REASON_SNAPSHOT_TIMEOUT, "The coordinator did not answer.")
                failure = missed[-1] if missed else silence
            if reply is not None and failure.reason == reasons.REASON_SNAPSHOT_TIMEOUT:
                missed.append(failure)
                may_retry = len(missed) < _HOLDS
            else:
                may_retry = reply is None or failure.reason in NEVER_STARTED
            if not may_retry or connection.now_s() >= (retry_until_s if missed else deadline_s):
                raise to_error(failure)
            await asyncio.sleep(ASK_AGAIN_S)

    async def end(self, error: BaseException | None) -> None:
        if root := self._root:
            # Its ending deserves no more patience than any other's.
            self._options.timeout_s = None
            root.deadline_s = min(root.deadline_s, root.loop.time() + self._connection.timeout_s)
        await super().end(error)
