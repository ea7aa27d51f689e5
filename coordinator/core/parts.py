"""Makes the parts of one core, each from those above it in this file."""

from collections.abc import Callable
from random import Random
from typing import Any

from coordinator.core.access.audit import Audit
from coordinator.core.access.guard import Guard
from coordinator.core.access.keyring import Keyring
from coordinator.core.base.clock import Clock
from coordinator.core.base.effects import Caller, Effects
from coordinator.core.base.history import History
from coordinator.core.base.part import Base, Part
from coordinator.core.base.records import Recovered
from coordinator.core.base.scopes import Scopes
from coordinator.core.base.settings import Settings
from coordinator.core.base.stats import Stats
from coordinator.core.participants.identity import Identities
from coordinator.core.participants.registry import Attachment, Participants
from coordinator.core.participants.turned_away import TurnedAway
from coordinator.core.sagas.admission import Admission
from coordinator.core.sagas.follow_ups import FollowUps
from coordinator.core.sagas.lanes import Lanes
from coordinator.core.sagas.operator import SagaOperator
from coordinator.core.sagas.replays import Replays
from coordinator.core.sagas.reports import Reports
from coordinator.core.sagas.runner import Runner
from coordinator.core.sagas.signals import Signals
from coordinator.core.sagas.table import Table
from coordinator.core.sagas.timers import Timers
from coordinator.core.sagas.vetting import Vetting
from coordinator.core.transactions.attaching import Attaching
from coordinator.core.transactions.confirmations import Confirmations
from coordinator.core.transactions.deadlocks import Deadlocks
from coordinator.core.transactions.deciding import Transactions
from coordinator.core.transactions.external_effects import ExternalEffects
from coordinator.core.transactions.forwarding import Forwarding
from coordinator.core.transactions.left_behind import LeftBehind
from coordinator.core.transactions.lifecycle import Lifecycle
from coordinator.core.transactions.local_branches import LocalBranches
from coordinator.core.transactions.one_shots import OneShots
from coordinator.core.transactions.operations import Operations
from coordinator.core.transactions.outcomes import Outcomes
from coordinator.core.transactions.recovery import Recovery
from coordinator.core.transactions.relay import Relay
from coordinator.core.transactions.routing import Router
from coordinator.core.transactions.snapshots import Snapshots
from coordinator.core.transactions.standalone import StandaloneCalls
from coordinator.core.transactions.voting import Voting
from coordinator.core.transactions.winners import Winners
from txcoord.v1.coordinator_pb2 import EnlistRequest


class Parts(Part):
    def __init__(
        self, recovered: Recovered, settings: Settings, stats: Stats, random: Random, now_s: float
    ) -> None:
        clock = Clock(now_s, recovered.elapsed_ms)
        effects = Effects(settings.bytes, recovered.is_shared)
        history = History(recovered, clock, effects, random)
        super().__init__(base := Base(settings, clock, effects, stats, random, history))

        self.participants = participants = Participants(base, recovered.registrations)
        self.identities = Identities(base, participants)
        self.turned_away = TurnedAway(clock)

        self.scopes = scopes = Scopes(base, recovered.entries)
        self.confirmations = confirmations = Confirmations(base, recovered, participants, scopes)
        self.transactions = transactions = Transactions(base, participants, confirmations)
        self.voting = voting = Voting(transactions)
        self.operations = operations = Operations(transactions, scopes)
        self.outcomes = outcomes = Outcomes(transactions, operations)
        external_effects = ExternalEffects(transactions)
        router = Router(base, external_effects)
        self.one_shots = OneShots(transactions, operations, router)
        self.local_branches = LocalBranches(transactions, self.identities, outcomes)
        self.lifecycle = lifecycle = Lifecycle(
            transactions,
            operations,
            outcomes,
            self.one_shots,
            voting,
            self.local_branches,
            external_effects,
        )
        self.snapshots = snapshots = Snapshots(transactions, lifecycle)
        self.standalone = standalone = StandaloneCalls(transactions, lifecycle, router)
        relay = Relay(transactions, outcomes, router, voting, standalone)
        self.forwarding = forwarding = Forwarding(transactions, outcomes, router)
        winners = Winners(transactions, outcomes)
        self.deadlocks = deadlocks = Deadlocks(transactions, standalone, winners)
        self.recovery = recovery = Recovery(transactions, outcomes)
        left_behind = LeftBehind(transactions, external_effects, recovery)

        self.audit = Audit(recovered.entries, effects)
        self.keyring = Keyring(recovered.entries, effects, self.audit)
        self.guard = Guard(transactions)

        self.sagas = sagas = Sagas(recovered, self)

        # What is done with each kind of a client's request, and of a participant's message.
        self.handlers: dict[str, Callable[[Caller, Any], None]] = {
            "begin": lifecycle.on_begin,
            "call": relay.on_call,
            "commit": lifecycle.on_commit,
            "abort": lifecycle.on_abort,
            "transact": lifecycle.on_transact,
            "get_outcome": winners.on_query,
            "issue_ticket": relay.on_issue_ticket,
            "enlist": self._on_enlist,
            "snapshot": snapshots.on_snapshot,
            "start_saga": sagas.admission.on_start,
            "get_saga": sagas.reports.on_get,
            "signal_saga": sagas.signals.on_signal,
            "cancel_own_saga": sagas.signals.on_cancel,
        }
        on_message: dict[str, Callable[[Attachment, Any], None]] = {
            "result": relay.on_result,
            "vote": voting.on_vote,
            "acknowledge": recovery.on_acknowledge,
            "inquire": lambda a, inquire: recovery.on_inquiry(a, inquire.transaction_ids),
            "join": relay.on_join,
            "serves": Attachment.on_serves,
            "relay": forwarding.on_relay,
            "relayed": forwarding.on_relayed,
            "waits": deadlocks.on_waits,
            "checked": sagas.vetting.on_checked,
            "replayed": sagas.replays.on_replayed,
            "left_behind": left_behind.on_report,
            "snapshot_opened": snapshots.on_opened,
            "snapshot_taken": snapshots.on_taken,
            "leave": lambda a, _: deadlocks.on_leave(a),
        }
        self.attaching = Attaching(
            transactions,
            self.identities,
            self.turned_away,
            standalone,
            forwarding,
            deadlocks,
            recovery,
            on_message,
        )

    def _on_enlist(self, caller: Caller, request: EnlistRequest) -> None:
        self.local_branches.on_enlist(caller, request)
        self.deadlocks.on_enlisted()


class Sagas:
    def __init__(self, recovered: Recovered, parts: Parts) -> None:
        base, participants, transactions = parts.base, parts.participants, parts.transactions
        self.timers = timers = Timers(base.clock)
        self.table = table = Table(base, recovered, parts.scopes)
        self.lanes = lanes = Lanes(transactions, timers)
        self.reports = reports = Reports(base, timers, table, lanes)
        self.replays = replays = Replays(base, timers, table)
        self.runner = runner = Runner(
            transactions, parts.one_shots, timers, table, lanes, replays, reports
        )
        self.vetting = Vetting(transactions, timers)
        self.admission = Admission(transactions, table, lanes, self.vetting, runner)
        self.operator = SagaOperator(base, participants, table, runner, parts.audit)
        self.signals = Signals(base, table, runner, self.operator)
        self.follow_ups = FollowUps(transactions, self.admission, self.signals)
        runner.to_begin += table.unfinished.values()
