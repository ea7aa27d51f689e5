"""Sagas: lists of steps, each of them a transaction that this package runs as a client would.

`saga` says what a saga does next, `runner` when, and `attempt` ties each step to its commit.
"""

from random import Random

from coordinator.core.audit import Audit
from coordinator.core.clock import Clock
from coordinator.core.confirmations import Confirmations
from coordinator.core.deciding import Transactions
from coordinator.core.effects import Effects
from coordinator.core.history import History
from coordinator.core.lifecycle import Lifecycle
from coordinator.core.records import Recovered
from coordinator.core.roster import Roster
from coordinator.core.sagas.admission import Admission
from coordinator.core.sagas.lanes import Lanes
from coordinator.core.sagas.operator import SagaOperator
from coordinator.core.sagas.reports import Reports
from coordinator.core.sagas.runner import Runner
from coordinator.core.sagas.table import Table
from coordinator.core.sagas.timers import Timers
from coordinator.core.settings import Settings
from coordinator.core.stats import Stats


class Sagas:
    def __init__(
        self,
        recovered: Recovered,
        settings: Settings,
        clock: Clock,
        effects: Effects,
        stats: Stats,
        random: Random,
        history: History,
        roster: Roster,
        confirmations: Confirmations,
        transactions: Transactions,
        lifecycle: Lifecycle,
        audit: Audit,
    ) -> None:
        self.timers = timers = Timers(clock)
        self.table = table = Table(recovered, settings, clock, effects, history)
        self.lanes = lanes = Lanes(settings, timers, roster, transactions)
        self.reports = reports = Reports(clock, effects, timers, table, lanes)
        self.runner = runner = Runner(
            settings,
            clock,
            effects,
            stats,
            random,
            confirmations,
            transactions,
            lifecycle,
            timers,
            table,
            lanes,
            reports,
        )
        self.admission = Admission(
            settings, clock, effects, random, roster, transactions, timers, table, lanes, runner
        )
        self.operator = SagaOperator(clock, effects, roster, table, runner, audit)
        for saga in list(table.unfinished.values()):
            runner.proceed(saga)
