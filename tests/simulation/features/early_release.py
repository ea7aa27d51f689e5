"""One-shots that pass each other's locks (rule 18): a workload for them, and their own checks."""

from collections import defaultdict
from dataclasses import replace
from unittest import mock

from participant_sdk.state import _chains
from tests.simulation.feature import Feature
from tests.simulation.features.bank_and_lists import BankAndLists
from tests.simulation.mutation import Mutant
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.failures import reasons

_PATHS = (
    "a writer used undecided writes",
    "a reader used undecided writes",
    "an error rested on undecided writes",
    "a writer passed a reader",
    "a nested call was kept from undecided writes",
    "a dependent was logged with its predecessor",
    "a dependent aborted at its participant",
    "a store recovered a dependent with its predecessor",
    "a dependent was told to commit before its predecessor",
    "a deadlock ran through a dependent",
)
_KILL = "kill after a group commit"
_HOT = ("HotOneShots",)


class HotOneShots(BankAndLists):
    """Many one-shots at once on a key or two, and a few others that must wait for them."""

    share = 3
    tasks_per_client = (4, 8)
    counters = (*(f"path: {path}" for path in _PATHS), "failure: CASCADE", f"fault: {_KILL}")
    mutants = (
        Mutant(
            "decide a dependent before its predecessor",
            "coordinator.core.transactions.deciding:Transactions.on_unanimous",
            "if self.early_release.of(transaction).predecessors:",
            "if False:",
            needs=_HOT,
        ),
        Mutant(
            "miss a read-write edge",
            "participant_sdk.state._chains:Chains.try_pass",
            "reversed(chain.members if exclusive else chain.writers)",
            "reversed(chain.writers)",
            needs=_HOT,
        ),
        Mutant(
            "report an error that rests on aborted data",
            "coordinator.core.transactions.early_release:EarlyRelease.hold_back",
            "if not (rests_on_data and self.of(transaction).has_depended):",
            "if True:",
            needs=_HOT,
        ),
        Mutant(
            "apply writes in the order of their decisions",
            "participant_sdk.state._open_store:OpenStore._apply",
            "if not chains.is_first_writer(transaction_id):",
            "if False:",
            needs=_HOT,
        ),
        Mutant(
            "apply writes out of order after a restart",
            "participant_sdk.state._open_store:OpenStore._recover",
            "key=lambda t: records[t].sequence",
            "key=None",
            needs=_HOT,
        ),
        Mutant(
            "commit a dependent whose predecessor aborted",
            "coordinator.core.transactions.early_release:EarlyRelease._end",
            "and not commits:",
            "and False:",
            needs=_HOT,
        ),
        Mutant(
            "take a predecessor that has ended for committed",
            "coordinator.core.transactions.early_release:EarlyRelease._add",
            "if uses and not self._history.has_committed(predecessor_id):",
            "if False:",
            needs=_HOT,
        ),
        Mutant(
            "answer a reader before its predecessor is durable",
            "coordinator.core.transactions.deciding:Transactions._commit",
            "if self.early_release.of(transaction).has_depended:",
            "if False:",
            needs=_HOT,
        ),
        Mutant(
            "let everyone past a released lock",
            "participant_sdk.state._waiting:Locks.try_acquire",
            "if key not in self.chains.by_key:",
            "if key not in self.chains.by_key or not work.may_follow:",
            needs=_HOT,
        ),
    )

    def draw_mix(self):
        choice = self.world.random.choice
        return replace(
            super().draw_mix(),
            transfers=choice((0, 0.3, 0.9)),
            one_shots=choice((0.8, 0.95, 1)),
            operation_ids=choice((0, 0.1)),
            cancels=choice((0, 0.04)),
            nesting=choice((0, 0, 0.1)),
            exclusive=0.1,
            failures=choice((0, 0.03)),
            pauses=choice((0, 0.2)),
            keys=choice((1, 1, 2)),
        )

    def configure(self):
        super().configure()
        self.requests_left += 15
        self._think_s /= 2
        self._kills_left = self.world.random.choice((0, 0, 1, 2))
        self.world.on("log written", self._kill_mid_chain)
        # No run is long enough to reach the real bounds of a chain.
        for name in ("MAX_PREDECESSORS", "MAX_WRITERS"):
            bound = self.world.random.choice((2, 3, *[getattr(_chains, name)] * 3))
            self.world.patches.enter_context(mock.patch.object(_chains, name, bound))

    def _kill_mid_chain(self, disk, write):
        """Leaves committed chains to be recovered, which faults at random steps seldom do."""
        world = self.world
        if len(write.decisions) > 2 and self._kills_left and self.run.faults_are_on:
            self._kills_left -= 1
            participants = [node.process for node in self.cluster.with_role("participant")]
            victims = world.random.choice(([disk.owning_process], participants))
            world.note("FAULT", "{}: {}", _KILL, victims)
            world.count(f"fault: {_KILL}")
            for process in victims:
                world.after(0, process.kill)


class DependentsWait(Feature):
    """Nothing that rests on a transaction's writes is logged or told before its commit is."""

    def configure(self):
        self._uses = defaultdict(dict)
        # The messages of errors that rest on undecided writes, with those that made them.
        self._errors = {}
        self._told_to_commit = {}
        self.world.on("sent", self._on_sent)
        self.world.on("told", self._on_told)
        self.world.on("log written", self._on_log_written)

    def _count(self, path, reached=True):
        if reached:
            self.world.count(f"path: {path}")

    def _on_sent(self, link, kind, message):
        match kind:
            case "vote":
                self._on_vote(message.vote)
            case "hello":
                prepared = message.hello.prepared
                both = any(t in prepared for d in message.hello.dependencies for t in d.uses)
                self._count("a store recovered a dependent with its predecessor", both)
            case "failure":
                failure = message.failure
                self._count("a deadlock ran through a dependent", "its turn" in failure.message)
                if uses := self._errors.get((failure.transaction_id, failure.message)):
                    self._check(uses, f"The error of {failure.transaction_id} is reported")

    def _on_vote(self, vote):
        self._uses[vote.transaction_id].update(dict.fromkeys(vote.uses))
        reason = vote.failure.reason
        self._count("a writer passed a reader", vote.follows)
        self._count("a dependent aborted at its participant", reason == reasons.REASON_CASCADE)
        if not vote.uses:
            return
        self._count("a writer used undecided writes", vote.ballot == wire.BALLOT_PREPARED)
        self._count("a reader used undecided writes", vote.ballot == wire.BALLOT_READ_ONLY)
        is_nested = reason == reasons.REASON_NEEDS_SEPARATE_PREPARE
        self._count("a nested call was kept from undecided writes", is_nested)
        # Other errors of the workload do not depend on data, and a sibling may raise the same.
        if vote.failure.error_type == "Overdrawn":
            self._count("an error rested on undecided writes")
            self._errors[vote.transaction_id, vote.failure.message] = list(vote.uses)

    def _on_told(self, link, transaction_id, committed):
        if not committed:
            return
        uses = self._uses[transaction_id]
        self._check(uses, f"{link.peer.process} is told that {transaction_id} committed")
        if link.kind == "participant":
            disk, ledger = link.peer.process.node.disk, self.ledger
            self._told_to_commit[link, transaction_id] = None
            is_early = any(
                disk in ledger.prepared[t]
                and disk not in ledger.applied[t]
                and (link, t) not in self._told_to_commit
                for t in uses
            )
            self._count("a dependent was told to commit before its predecessor", is_early)

    def _on_log_written(self, disk, write):
        logged = [decision.transaction_id for decision in write.decisions if decision.committed]
        for transaction_id in logged:
            uses = self._uses[transaction_id]
            self._check(uses, f"{transaction_id} commits")
            self._count(
                "a dependent was logged with its predecessor", any(t in logged for t in uses)
            )

    def _check(self, uses, what):
        for predecessor in uses:
            if predecessor not in self.ledger.commits:
                explanation = f"{what}, but it used the writes of {predecessor}, which no log has."
                self.world.fail("dependents wait", explanation)
