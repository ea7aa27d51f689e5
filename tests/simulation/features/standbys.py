"""Several coordinators on one log. Callers reach any that believes it leads, deposed or not."""

import asyncio

from tests.simulation.feature import Feature
from tests.simulation.features.process_faults import thaw
from tests.simulation.mutation import Mutant
from tests.simulation.nemesis import Fault
from tests.simulation.shared_log import Head, SimulatedSharedLog
from txcoord.v1.coordinator_pb2 import Request

_NEEDS = ("Standbys",)


class Standbys(Feature):
    share = 0.2
    # Their operator stops and starts a single coordinator.
    excludes = ("WipedLog", "RestoredLog")
    counters = (
        "fault: freeze the leader past its lease",
        "fault: cut the leader off its log",
        "fault: the lease looks free",
        "failover: a standby took over from a live leader",
        "failover: a takeover lost the race",
        "failover: a late decision was fenced",
        "failover: a look-up was fenced",
        "failover: a deposed leader got a hello",
        "failover: a deposed leader got a transaction",
    )
    mutants = (
        Mutant(
            "judge a hello without checking the lead",
            "coordinator.core.transactions.attaching:Attaching.on_batch",
            "self.effects.after_fence(partial(self._judge, peer, batch, who, hello))",
            "self._judge(peer, batch, who, hello)",
            needs=_NEEDS,
        ),
        Mutant(
            "commit a read without checking the lead",
            "coordinator.core.transactions.deciding:Transactions._commit",
            "self.effects.after_fence(announce)",
            "announce()",
            needs=_NEEDS,
        ),
        Mutant(
            "let an idle leader stop writing",
            "coordinator.runtime.epoch:Epoch._renew_lease",
            "self.core.request_write()",
            "self.core.position or self.core.request_write()",
            needs=_NEEDS,
        ),
    )

    def configure(self):
        world, cluster = self.world, self.cluster
        self._head, self._logs, self._too_late = Head(), {}, set()
        self._leader = None
        self._lease_s = cluster.settings["lease_s"] = round(world.spread(0.5, 4), 3)
        for number in range(world.random.randint(1, 2)):
            cluster.add_coordinator(f"standby-{number}")
        cluster.new_log, cluster.route = self._new_log, self._route
        world.on("log opened", self._on_log_opened)
        world.on("log written", self._on_log_written)
        world.on("received", self._on_received)
        world.on("told", self._on_told)
        world.on("sent", self._on_sent)
        world.on("notice", self._on_notice)

    def _new_log(self, process):
        log = self._logs[process] = SimulatedSharedLog(self.cluster.log_disk, self._head)
        # A machine that is lost closes no connection.
        if self.world.chance(0.8):
            process.on_death.append(log.end_session)
        return log

    def _route(self, _):
        up = [p for p in self._logs if p.is_alive and p.engine is not None]
        up = [p for p in up if p.engine.serving()] or up
        return self.world.random.choice(up) if up else None

    # Faults

    def faults(self):
        return [
            Fault("freeze the leader past its lease", self._freeze, 2),
            Fault("cut the leader off its log", self._cut),
            Fault("the lease looks free", self._drop_session, 4),
        ]

    def _outage_s(self):
        return self._lease_s * self.world.random.uniform(0.8, 1.6)

    def _freeze(self, process):
        if process is not self._leader or process.is_frozen:
            return False
        process.freeze()
        self.world.after(self._outage_s(), thaw, self.world, process)
        return True

    def _cut(self, process):
        if process is self._leader:
            self._logs[process].cut_until_s = self.world.now_s + self._outage_s()
        return process is self._leader

    def _drop_session(self, _):
        """Safety must not depend on the lease, so this deposes a leader in full flight."""
        held, self._head.session = self._head.session, None
        if held is not None and self.world.chance(0.5):
            # Its streams run on while its next write is on the way.
            held.cut_until_s = self.world.now_s + self._lease_s * self.world.random.random()
        return held is not None

    def heal(self):
        for log in self._logs.values():
            log.cut_until_s = 0.0

    # Checks

    def _on_log_opened(self, disk, _):
        old, self._leader = self._leader, disk.owning_process
        if old not in (None, self._leader) and old.is_alive and old.engine and old.engine.serving():
            self.world.count("failover: a standby took over from a live leader")

    def _on_received(self, link, kind, message):
        if link.process not in self._logs or link.process is self._leader:
            return
        if kind == "hello":
            self.world.count("failover: a deposed leader got a hello")
        elif isinstance(message, Request) and kind in ("begin", "transact"):
            self.world.count("failover: a deposed leader got a transaction")
            self._too_late.add((link.process, getattr(message, kind).transaction_id))

    def _on_told(self, link, transaction_id, committed):
        is_new = transaction_id not in self.ledger.commits
        if committed and is_new and (link.process, transaction_id) in self._too_late:
            self.world.fail(
                "only the leader commits",
                f"{link.process} was deposed before {transaction_id} began, and commits it.",
            )

    def _on_sent(self, link, kind, message):
        if kind == "quarantine" and "log is an older copy" in message.quarantine.message:
            self._alarm(link.process, message.quarantine.message)

    def _on_notice(self, process, event, fields):
        if "heuristic outcome" in event or "lacks their history" in event:
            self._alarm(process, f"{event}: {fields}")

    def _on_log_written(self, _, write):
        if write.incomplete_epochs:
            self._alarm(self._leader, f"distrusts {write.incomplete_epochs}")

    def _alarm(self, process, text):
        if not self.ledger.history_was_destroyed:
            self.world.fail("no false alarm", f"{process}: {text}")

    def unsettled(self):
        for process in self._logs:
            is_deposed = process.is_alive and process is not self._leader and process.engine
            if is_deposed and process.engine.serving():
                yield f"{process} still believes that it leads"

    async def audit(self):
        # The second wait has no aftermath of faults in it.
        await asyncio.sleep(1.5 * self._lease_s)
        await self.run.settle()
        epoch = self.cluster.epoch()
        await asyncio.sleep(1.5 * self._lease_s)
        if self.cluster.epoch() is not epoch:
            self.world.fail("a healthy leader stays", "It was replaced while nothing was wrong.")
