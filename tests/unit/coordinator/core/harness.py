"""Drives one core as the runtime does. No other part of the scripts imports the coordinator."""

import copy
from random import Random

from coordinator.core import Command, Core, EpochRecord, Findings, Recovered, Settings, Stats
from coordinator.core.sagas import stored
from txcoord.wire import ids

_UNSPOKEN = ("epochs named", stored.PIECE)


class NoJitter(Random):
    """Ids are random, and every back-off takes its longest."""

    def random(self):
        return 1.0


class MemoryLog:
    def __init__(self, shared=False):
        self.shared = shared
        self.log_id = ""
        self.elapsed_ms = 0
        self.epochs = {}
        self.watermarks_ms = {}
        self.decisions = {}
        self.registrations = {}
        self.heuristics = []
        self.entries = {}

    def open(self, random, restored):
        self.log_id = self.log_id or ids.new_identity(random)
        if restored:
            self._epoch.whole = False
        self._epoch = EpochRecord(ids.new_identity(random))
        self.epochs[self._epoch.epoch_id] = self._epoch
        recovered = Recovered(
            self.log_id,
            self.elapsed_ms,
            list(self.epochs.values()),
            [d for d in self.decisions.values() if d.expires_ms is None],
            list(self.registrations.values()),
            self.heuristics,
            [e for _, e in sorted(self.entries.items()) if e.expires_ms is None],
            is_shared=self.shared,
        )
        return copy.deepcopy(recovered)

    def write(self, write):
        write = copy.deepcopy(write)
        self._epoch.position, self.elapsed_ms = write.position, write.elapsed_ms
        self.decisions.update((d.transaction_id, d) for d in write.decisions)
        for transaction_id, expires_ms in write.confirmed:
            self.decisions[transaction_id].expires_ms = expires_ms
        self.registrations.update((r.name, r) for r in write.registrations)
        heuristics = self.heuristics + write.heuristics
        self.heuristics = [
            h for h in heuristics if h.transaction_id not in write.cleared_heuristics
        ]
        for epoch_id in write.incomplete_epochs:
            self.epochs[epoch_id].whole = False
        self.entries.update(write.entries)

    def find(self, lookups):
        decisions, entries = self.decisions.values(), self.entries.values()
        findings = Findings(
            {d.transaction_id: d for d in decisions if d.transaction_id in lookups.transaction_ids},
            {d.operation_id: d for d in decisions if d.operation_id in lookups.operation_ids},
            self.watermarks_ms,
            {n: e for e in entries for n in (e.key, e.alias) if n in lookups.entry_names},
        )
        return copy.deepcopy(findings)

    def prune(self, elapsed_ms):
        for transaction_id, decision in list(self.decisions.items()):
            if decision.expires_ms is not None and decision.expires_ms <= elapsed_ms:
                del self.decisions[transaction_id]
                epoch_id, above_ms = ids.epoch_of(transaction_id), ids.stamp_of(transaction_id) + 1
                self.watermarks_ms[epoch_id] = max(self.watermarks_ms.get(epoch_id, 0), above_ms)


class Harness:
    """One epoch. It hands each effect to `observer`: see the `on_` methods of `Script`.

    A write that holds no record is a fence. Fences pass and look-ups are answered as soon as the
    writes before them have landed, unless they are held.
    """

    def __init__(self, observer, log, random, now_s, settings, restored=False):
        self.holds_fences = False
        self.holds_lookups = False
        self._observer = observer
        self._log = log
        self._now_s = now_s
        self._write = self._lookups = None
        self._wake_s = now_s
        self._awaiting = []
        self._core = Core(log.open(random, restored), Settings(**settings), Stats(), random, now_s)

    # Events

    def start(self):
        self._step(self._core.tick)

    def request(self, peer, request):
        self._step(self._core.on_request, peer, request)

    def client_gone(self, peer):
        self._step(self._core.on_client_gone, peer)

    def batch(self, peer, batch):
        self._step(self._core.on_participant_batch, peer, batch)

    def participant_gone(self, peer):
        self._step(self._core.on_participant_gone, peer)

    def drain(self):
        self._step(self._core.drain)

    def operate(self, request, done):
        """An operator's request. `done` gets its response, or a Failure."""
        self._awaiting.append(done)
        self._step(self._core.on_command, len(self._awaiting) - 1, Command(request))

    def pass_time(self, seconds):
        until_s = self._now_s + seconds
        while self._wake_s <= until_s:
            self._now_s = max(self._now_s, self._wake_s)
            self._step(self._core.tick)
        self._now_s = until_s
        self._core.advance(until_s)

    def id_prefix(self):
        return self._core.id_prefix()

    # The log

    @property
    def is_writing(self):
        return self._write is not None

    def land_write(self, unheard=False):
        """`unheard`: the write is durable, and the core never learns that."""
        assert self._write is not None, "No write is under way."
        if unheard:
            self._log.write(self._write)
        else:
            self._step(self._land)

    def answer_lookups(self):
        assert self._write is None and self._lookups is not None, "No look-up is under way."
        self._step(self._answer)

    def measure(self, space):
        self._step(self._core.measured, space)

    def prune(self):
        self._log.prune(self._core.elapsed_ms)

    def _land(self):
        write, self._write = self._write, None
        self._log.write(write)
        self._core.written(write)

    def _answer(self):
        lookups, self._lookups = self._lookups, None
        self._core.found(self._log.find(lookups))

    # Effects

    def _step(self, event, *arguments):
        core = self._core
        core.advance(self._now_s)
        event(*arguments)
        output = core.take_output()
        core.check_invariants()
        self._wake_s = output.wake_s
        for peer, replies in output.replies.items():
            for reply in replies:
                self._observer.on_reply(peer, reply)
        for peer, messages in output.messages.items():
            for message in messages:
                self._observer.on_message(peer, message)
        for peer in output.hangups:
            self._observer.on_hangup(peer)
        for number, answer in output.answers.items():
            self._awaiting[number](answer)
        self._use_log()

    def _use_log(self):
        if self._write is None and self._lookups is None:
            self._write, self._lookups = self._core.take_write(), self._core.take_lookups()
            if self._lookups is not None and self.holds_lookups:
                asked = (*self._lookups.transaction_ids, *self._lookups.operation_ids)
                self._observer.on_log(f"look up {' '.join(asked)}")
            if self._write is not None:
                records = "; ".join(_records(self._write))
                if records or self.holds_fences:
                    self._observer.on_log(records or "fence")
                else:
                    self._step(self._land)
                    return
        if self._write is None and self._lookups is not None and not self.holds_lookups:
            self._step(self._answer)


def _records(write):
    for decision in write.decisions:
        words = ["commit" if decision.committed else "abort", decision.transaction_id]
        if decision.participants:
            words += ["at", *decision.participants]
        if decision.operation_id:
            words += ["as", decision.operation_id]
        yield " ".join(words)
    yield from (f"confirmed {transaction_id}" for transaction_id, _ in write.confirmed)
    for r in write.registrations:
        position = f" at position {r.position}" if r.position else ""
        yield f"{r.name} is retired" if r.retired else f"{r.name} is {r.store_id}{position}"
    yield from (f"heuristic {h.transaction_id} at {h.participant}" for h in write.heuristics)
    yield from (f"cleared {transaction_id}" for transaction_id in write.cleared_heuristics)
    yield from ("an epoch is incomplete" for _ in write.incomplete_epochs)
    entries = [entry for entry in write.entries.values() if entry.kind not in _UNSPOKEN]
    yield from sorted(map(_entry, entries), key=lambda text: (text == "audit", text))


def _entry(entry):
    if entry.kind == "external call":
        return entry.key.replace("/", " ")
    if entry.kind.endswith(" saga"):
        return f"{entry.key} {entry.kind.removesuffix(' saga')}"
    if entry.kind not in (stored.UNFINISHED, stored.CALL):
        return entry.kind
    if not entry.body:
        return f"{entry.key} gone"
    saga = stored.decode(entry.body)
    if saga.is_enqueued:
        place = "delivered" if saga.is_finished else "enqueued"
    else:
        place = f"undoing step {saga.undoing}" if saga.cause else f"at step {saga.settled}"
    flags = {
        "uncertain": not saga.cause and any(step.uncertain for step in saga.due),
        "stuck": saga.stuck,
        "parked": any(step.parked for step in saga.due),
    }
    return ", ".join([f"{entry.key} {place}", *filter(flags.get, flags)])
