"""Limits in bytes so low that ordinary transactions meet them, and a log whose disk fills up."""

from coordinator.core import ByteLimits, Space
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from tests.simulation.nemesis import Fault

_TRANSACTIONS = "coordinator.core.transactions"
_SAGAS = "coordinator.core.sagas"
_NEEDS = ("TightBytes",)
# The least that the core counts for a commit.
_RECORD_BYTES = 256
# By the method that waits for its turn.
_SAGA_TURNS = {
    "Runner._set_off": "bytes: a saga awaited a write",
    "Runner._take_in": "bytes: the end of a step awaited a write",
    "Signals._act": "bytes: a signal or a cancel awaited a write",
}


class TightBytes(Feature):
    share = 0.15
    counters = (
        *("bytes: a commit awaited a write", "bytes: a full disk was noticed"),
        *_SAGA_TURNS.values(),
    )
    mutants = (
        Mutant(
            "put any number of commits in one write",
            f"{_TRANSACTIONS}.deciding:Transactions._commit_in_turn",
            "self.effects.has_room_for(transaction.size_bytes)",
            "True",
            needs=_NEEDS,
        ),
        Mutant(
            "commit what aborted while it awaited a write",
            f"{_TRANSACTIONS}.deciding:Transactions._on_turn",
            "if transaction.phase < Phase.FAILING:",
            "if transaction.phase is Phase.ABORTED: self.effects.write.decisions.append("
            "Decision(transaction.id, expires_ms=1 << 40))\n"
            "        if transaction.phase < Phase.FAILING:",
            needs=_NEEDS,
        ),
        Mutant(
            "keep the share of a transaction that has ended",
            f"{_TRANSACTIONS}.deciding:Transactions._remove",
            "self.shares.release(transaction)",
            "pass",
            needs=_NEEDS,
        ),
        Mutant(
            "let a participant overrun its share",
            f"{_TRANSACTIONS}.shares:Shares.charge",
            "self.check(name, transaction.size_bytes)",
            "pass",
            needs=_NEEDS,
        ),
        Mutant(
            "drop look-ups whose answers are heavy",
            "coordinator.core.base.effects:Effects.give_back_lookups",
            "self._asked + self.questions",
            "self.questions",
            needs=_NEEDS,
        ),
        Mutant(
            "commit into the room that pruning needs",
            f"{_TRANSACTIONS}.deciding:Transactions._commit",
            "self.stats.disk.check_write(write_bytes)",
            "pass",
            needs=_NEEDS,
        ),
        Mutant(
            "forget a saga that is due while the write is full",
            f"{_SAGAS}.runner:Runner.proceed",
            "self.effects.in_turn(",
            "self.effects.is_write_full or self.effects.in_turn(",
            needs=(*_NEEDS, "Sagas"),
        ),
        Mutant(
            "forget a step that ends while the write is full",
            f"{_SAGAS}.runner:Runner.flush",
            "self.effects.in_turn(",
            "self._ended.popleft() if self.effects.is_write_full else self.effects.in_turn(",
            needs=(*_NEEDS, "Sagas"),
        ),
        Mutant(
            "answer a signal that still awaits its turn",
            f"{_SAGAS}.signals:Signals._find",
            "self.effects.in_turn(",
            "self.effects.reply(caller, Reply(number=caller.number, signal_saga={})) "
            "if self.effects.is_write_full and caller.kind == 'signal_saga' "
            "else self.effects.in_turn(",
            needs=(*_NEEDS, "SagaFunctions"),
        ),
    )

    def configure(self):
        choice = self.world.random.choice
        self._limits = self.cluster.settings["bytes"] = ByteLimits(
            small=choice((0, 200)),
            open=choice((3_000, 1 << 20)),
            per_participant=choice((1_500, 1 << 20)),
            write=choice((1, 1, 600)),
            queued=choice((0, 2_000)),
            found=choice((1, 400)),
        )
        # What the coordinator had measured by its last write.
        self._measured = None
        self._stalls_left = 3
        self.world.on("log written", self._check)

    def faults(self):
        return [Fault("the log's disk fills", self._fill)]

    def _fill(self, _):
        free_mib = self.world.random.choice((0, 0, 20, 28))
        self.cluster.log_disk.data.space = Space(1 << 20, free_mib << 20)
        self.world.after(self.world.spread(0.5, 4), self._free)
        return True

    def _free(self):
        self.cluster.log_disk.data.space = Space()

    def _check(self, disk, write):
        if (epoch := self.cluster.epoch()) is None:
            return
        parts, before = epoch.core._parts, self._measured
        self._measured = (epoch, parts.stats.disk.space)
        # An operator's decisions are no transaction's.
        commits = [d for d in write.decisions if d.transaction_id in parts.transactions.open]
        if len(commits) > 1 + 2 * self._limits.write // _RECORD_BYTES:
            self.world.fail("a write is bounded", f"One held {len(commits)} commits.")
        if parts.transactions.queued:
            self.world.count("bytes: a commit awaited a write")
            if self._stalls_left and self.world.chance(0.3):
                # So that some time out while they wait.
                self._stalls_left -= 1
                disk.slowness_s, disk.slow_until_s = 3, self.world.now_s + 0.05
        for _, then in parts.effects.queued:
            if counter := _SAGA_TURNS.get(then.func.__qualname__):
                self.world.count(counter)
        if parts.stats.disk.is_full:
            self.world.count("bytes: a full disk was noticed")
        space = parts.stats.disk.space
        if (
            commits
            and before
            and before[0] is epoch
            and before[1] is space
            and not space.free_bytes
        ):
            self.world.fail("the reserve is kept", f"{commits[0].transaction_id} took from it.")

    def heal(self):
        self._free()
        self._stalls_left = 0
        # An audit reads all at once.
        for name in ("open", "per_participant"):
            object.__setattr__(self._limits, name, getattr(ByteLimits, name))

    def unsettled(self):
        if (epoch := self.cluster.epoch()) and epoch.core._parts.stats.disk.is_full:
            yield "the coordinator takes its disk for full"
