"""Callers that share a process with participants, open their own branches, and carry the votes."""

import asyncio
import contextlib
from dataclasses import replace
from functools import partial

from participant_sdk import (
    AbortReason,
    InvalidRequest,
    Participant,
    TransactionAborted,
    TransactionError,
)
from participant_sdk._context.scope import ambient_transaction
from tests.simulation.features import bank_and_lists, sql_replicas
from tests.simulation.mutation import Mutant
from tests.simulation.postgres import SimulatedPostgres
from tests.support.insides import Insides
from txcoord.v1.coordinator_pb2 import Request

_CORE = "coordinator.core.transactions"
_ROOT = "participant_sdk._context.root:Root"
_LOCAL = "participant_sdk._participant.local"
_JOINING = ("join", "create_or_join", "supported")
_ON_STATE, _ON_SQL = ("LocalState",), ("LocalSql",)
# A caller must not keep a branch to itself for as long as a rescan leaves it alone.
_LOOK_S, _LOOKS = 0.05, 8


async def _perform(perform, *given):
    try:
        return await perform(*given)
    except InvalidRequest as error:
        # These processes have no ids, so a call may go to a sibling of the caller's own replica.
        if "another replica" not in str(error):
            raise
        raise TransactionAborted(AbortReason.CALL_REFUSED, str(error)) from None


class _Local:
    """Makes a caller of each participant's process."""

    # Each of these callers would be another identity, and the audit asks about all their work.
    excludes = ("Identities",)

    def configure(self):
        super().configure()
        self._hosted = {}
        self._stalled_until_s = 0
        self.cluster.installers.append(self._host)
        for node in self.cluster.with_role("participant"):
            if node.participant_name in self._names:
                node.main = partial(self._serve_and_call, node.main)
        workload = self.workload
        workload.planner.request = partial(self._draw_request, workload.planner.request)
        workload._perform = partial(_perform, workload._perform)
        self.world.on("sent", self._on_request)
        self.world.on("log written", self._check_branches)

    def draw_mix(self):
        choice = self.world.random.choice
        return replace(super().draw_mix(), one_shots=choice((0.05, 0.3)), nesting=choice((0, 0.1)))

    async def work(self):
        await super().work()
        # Healing would end the stall before any participant had asked.
        await asyncio.sleep(max(0, self._stalled_until_s - self.world.now_s))

    def _draw_request(self, draw):
        """Often one whose calls can all be local, which few are by chance."""
        hosted = self._hosted.get(asyncio.get_running_loop(), ())
        for _ in range(8 if hosted and self.world.chance(0.6) else 1):
            request = draw()
            calls = [step for step in request.steps if step.kind in ("call", "parallel")]
            is_local = all(step.kind == "call" and step.target in hosted for step in calls)
            if is_local and request.form in ("block", "run"):
                break
        return request

    def _host(self, participant, _):
        self._hosted.setdefault(asyncio.get_running_loop(), {})[participant.name] = participant

    async def _serve_and_call(self, serve, process):
        await asyncio.gather(serve(process), self._call(process))

    def new_client(self, process):
        client = super().new_client(process)
        client.send = partial(self._send, process, client.send)
        return client

    def _send(self, process, send, call, **options):
        participant = self._hosted.get(process, {}).get(call.participant)
        is_able = participant and call.method in _JOINING and ambient_transaction()
        if not (is_able and self.world.chance(0.9)):
            return send(call, **options)
        return self._run_here(process, participant, send, call)

    async def _run_here(self, process, participant, send, call):
        if not participant.is_attached:
            return await send(call)
        root = ambient_transaction()
        wanted_abort = root.wants_abort
        self.world.after(_LOOK_S, self._check_told, process, root, _LOOKS)
        try:
            sightings = await participant._methods[call.method].function(**call.arguments)
            if self.world.chance(0.03):
                await asyncio.sleep(_LOOK_S * (_LOOKS + 2))
            if root.wants_abort and not wanted_abort:
                # The workload expects what a method's abort() gives its caller.
                root.wants_abort = False
                raise TransactionAborted(AbortReason.REQUESTED, "It called abort().")
            return sightings
        except Exception as error:
            root.doom_by(error)
            raise error if isinstance(error, TransactionError) else root.error() from None

    # Checks

    def _on_request(self, link, kind, message):
        if not isinstance(message, Request):
            return
        if kind == "enlist":
            self.world.count("path: a local branch was enlisted")
        elif kind == "commit" and (local := message.commit.local).branches:
            is_one_trip = message.commit.HasField("begin")
            path = "carried its Begin" if is_one_trip else "carried votes" if local.voted else None
            self.world.count(f"path: a commit {path or 'had local and remote work'}")
            has_prepared = any(branch.prepared for branch in local.branches)
            if has_prepared and self.run.faults_are_on and self.world.chance(0.4):
                self._upset(link, is_one_trip)
            if local.voted and len(local.branches) > 1:
                self.world.count("path: a commit carried several votes")

    def _upset(self, link, is_unheard_of):
        """The nemesis seldom strikes just here, where only the caller knows of the votes."""
        if is_unheard_of and self.world.chance(0.8):
            self.world.count("fault: local votes are held up")
            link.stall(stall_s := self.world.spread(0.9, 2))
            self._stalled_until_s = max(self._stalled_until_s, self.world.now_s + stall_s)
        else:
            self.world.count("fault: local votes get no answer")
            self.world.after(0, link.break_off, self.cluster.network.delay_s())

    def _check_told(self, process, root, looks):
        if process.is_frozen or not process.is_alive or root._has_asked or root._enlisted:
            return
        if looks:
            self.world.after(_LOOK_S, self._check_told, process, root, looks - bool(root.local))
        else:
            self.world.fail("local branches show", f"{process} has told nobody of {root.id}.")

    def _check_branches(self, disk, write):
        for decision in write.decisions:
            transaction_id, logged = decision.transaction_id, set(decision.participants)
            is_ordinary = decision.committed and not self.ledger.history_was_destroyed
            if is_ordinary and logged & set(self._names) != (
                names := self._writers(transaction_id)
            ):
                explanation = f"{transaction_id} is prepared at {names}, and commits at {logged}."
                self.world.fail("all branches agree", explanation)

    def _writers(self, transaction_id):
        disks = self.ledger.prepared.get(transaction_id, ())
        nodes = self.cluster.with_role("participant")
        return {n.participant_name for n in nodes if n.disk in disks} & set(self._names)

    def unsettled(self):
        yield from super().unsettled()
        if epoch := self.cluster.epoch():
            participants = Insides(epoch.core).participants
            if any(not attachment.accepted for attachment in participants.by_key.values()):
                yield "the key of an attachment that has ended still works"
        for process, hosted in self._hosted.items():
            for name, participant in hosted.items():
                if process.is_alive and participant._host and participant._host.branches.table:
                    yield f"{process} still has a branch at {name}"


class LocalState(_Local, bank_and_lists.BankAndLists):
    share = 0.6
    counters = (
        "fault: local votes are held up",
        "fault: local votes get no answer",
        "path: a local branch was enlisted",
        "path: a commit carried its Begin",
        "path: a commit carried votes",
        "path: a commit had local and remote work",
    )
    mutants = (
        Mutant(
            "send a local vote before its prepare",
            f"{_ROOT}.prepare",
            "await answered",
            "for branch in self.local: branch.wrote = True",
            needs=_ON_STATE,
        ),
        Mutant(
            "let a caller commit an id after a participant was told that it aborted",
            f"{_CORE}.outcomes:Outcomes.on_participant_question",
            "if self.is_unheard_of(transaction_id):",
            "if False:",
            needs=_ON_STATE,
        ),
        Mutant(
            "count a local vote from an attachment that has ended",
            "coordinator.core.participants.registry:Participants.remove",
            "del self.by_key[attachment.key]",
            "pass",
            needs=_ON_STATE,
        ),
        Mutant(
            "undo local branches when the answer to their commit is lost",
            "participant_sdk._client.interactive:_follow",
            "return False",
            "root.undo(lost()); return False",
            needs=_ON_STATE,
        ),
        Mutant(
            "apply local branches whatever the answer",
            "participant_sdk._client.interactive:_follow",
            'if reply.HasField("commit"):',
            "if True:",
            needs=_ON_STATE,
        ),
        Mutant(
            "apply a local branch that wrote before the answer",
            f"{_ROOT}.ask_to_commit",
            "not any(branch.wrote for branch in self.local)",
            "True",
            needs=_ON_STATE,
        ),
        Mutant(
            "never tell the coordinator of a block that lasts",
            "participant_sdk._base.untold:Untold._tick",
            "if tick < self._ticks:",
            "if False:",
            needs=_ON_STATE,
        ),
        Mutant(
            "keep the local branches of an aborted block",
            f"{_ROOT}.abort",
            "self.undo(failure)",
            "pass",
            needs=_ON_STATE,
        ),
    )


class LocalSql(_Local, sql_replicas.SqlReplicas):
    """Each client's process also has a replica of every database."""

    share = 0.4
    counters = ("path: a commit carried several votes",)
    mutants = (
        Mutant(
            "leave a local branch out of the commit",
            f"{_ROOT}.ask_to_commit",
            "for branch in self.local: commit",
            "for branch in self.local[:1]:\n            commit",
            needs=_ON_SQL,
        ),
        Mutant(
            "carry the votes when only the first has come",
            f"{_ROOT}.on_answer",
            "if not self._missing:",
            "if True:",
            needs=_ON_SQL,
        ),
        Mutant(
            "let two replicas each have a branch of one transaction",
            f"{_CORE}.local_branches:LocalBranches._enlist",
            "elif branch.attachment is not attachment:",
            "elif False:",
            needs=_ON_SQL,
        ),
    )

    def configure(self):
        super().configure()
        for node in self.cluster.with_role("client"):
            if node.main == self._call:
                node.main = self._call_beside_replicas

    async def _call_beside_replicas(self, process):
        async with contextlib.AsyncExitStack() as replicas:
            for server in dict.fromkeys(self._servers.values()):
                resource = SimulatedPostgres(server, pool_size=20)
                dialer, random = self.cluster.dialer(process), self.world.new_random()
                participant = Participant(server.name, resource, dialer=dialer, random=random)
                for install in self.cluster.installers:
                    install(participant, resource)
                await replicas.enter_async_context(participant)
            await self._call(process)

    def _writers(self, transaction_id):
        servers = {server.name for server, t in self._branches if t == transaction_id}
        return servers | super()._writers(transaction_id)
