"""The least that a transport does to relay its requests."""

from participant_sdk._context.scope import Scope, ambient
from participant_sdk._participant.participant import host_of, serve_relayed
from participant_sdk._participant.relays import Elsewhere
from txcoord.wire import ids


class Worker:
    """`view(request)` runs in the request's transaction. An error's name is its response."""

    def __init__(self, participant, view):
        self.participant = participant
        self._view = view
        serve_relayed(participant, "test", self.serve_relayed)

    async def serve_relayed(self, header, request):
        return await self.serve(header, request)

    async def serve(self, header, request):
        host = host_of(self.participant)
        try:
            branch, context = await host.joins.join(*ids.parse_header(header), kind="test")
        except Elsewhere as elsewhere:
            return await elsewhere.relay(request)
        transaction = host.invocations.enter(branch)
        try:
            with ambient(Scope(transaction, context.read_only, context.exclusive, 1)):
                answer = await self._view(request)
            transaction.close()
            if transaction.failure is not None:
                raise transaction.error()
            return answer
        except Exception as error:
            host.branches.fail(branch, transaction.fail_with(error))
            return type(error).__name__.encode()
        finally:
            branch.running -= 1
            branch.calls += 1
