"""The facade: one epoch of the coordinator. Call `advance`, give it events, then `take_output`."""

import math
from collections import Counter
from random import Random

from coordinator.core.access.audit import Actor
from coordinator.core.access.guard import ACTIONS
from coordinator.core.access.keyring import Token, Tokens
from coordinator.core.access.rules import RULES
from coordinator.core.base.disk import Space
from coordinator.core.base.effects import Caller, Lookups, Output, Unfenced
from coordinator.core.base.principals import ANONYMOUS, Principal
from coordinator.core.base.records import Findings, LogWrite, Recovered
from coordinator.core.base.settings import CLOCK_SAVE_S, TIMER_SLACK_S, Settings
from coordinator.core.base.stats import Gauges, Stats
from coordinator.core.invariants import check_invariants
from coordinator.core.operating.commands import Command, Commands
from coordinator.core.operating.status import gauges
from coordinator.core.participants.methods import CREATING
from coordinator.core.parts import Parts
from coordinator.core.sagas import skipping
from coordinator.core.transactions.timeouts import abort_overdue
from txcoord.v1.coordinator_pb2 import Reply, Request
from txcoord.v1.participant_pb2 import AttachRequest
from txcoord.wire.failures import Refused, fail, reasons


class Core:
    def __init__(
        self, recovered: Recovered, settings: Settings, stats: Stats, random: Random, now_s: float
    ) -> None:
        self._parts = parts = Parts(recovered, settings, stats, random, now_s)
        self._commands = Commands(parts)
        self._clock, self._effects = parts.clock, parts.effects
        self._save_clock_s = now_s + CLOCK_SAVE_S
        self.tick()

    def advance(self, now_s: float) -> None:
        self._clock.now_s = now_s

    def tick(self) -> None:
        """Call when `Output.wake_s` has come."""
        parts, clock = self._parts, self._clock
        clock.wake_s = math.inf
        # First, since it knows better what a snapshot was waiting for.
        parts.snapshots.flush()
        abort_overdue(parts.transactions, clock)
        parts.deadlocks.sweep()
        parts.standalone.sweep()
        parts.confirmations.sweep()
        parts.history.sweep()
        parts.sagas.timers.sweep()
        if clock.is_due(self._save_clock_s):
            self.request_write()
        clock.wake_s = max(clock.wake_s, clock.now_s + TIMER_SLACK_S)

    def take_output(self) -> Output:
        """Finishes what the events have queued, and says what is to be done."""
        parts, effects = self._parts, self._effects
        transactions = parts.transactions
        while True:
            if effects.queued:
                effects.fill_write()
            if parts.snapshots.uncut:
                parts.snapshots.flush()
            if transactions.early_release.to_recheck:
                transactions.recheck()
            if transactions.to_rerun:
                parts.one_shots.rerun()
            if transactions.to_vet:
                parts.sagas.follow_ups.flush()
            parts.sagas.runner.flush()
            if not (transactions.early_release.to_recheck or transactions.to_rerun):
                break
        parts.deadlocks.flush()
        parts.confirmations.flush()
        output, effects.out = effects.out, Output()
        output.needs_log = effects.write_is_due or bool(effects.questions)
        output.wake_s = self._clock.wake_s
        return output

    # Clients

    def on_request(self, peer: int, request: Request, who: Principal = ANONYMOUS) -> None:
        parts, kind = self._parts, request.WhichOneof("kind")
        caller = Caller(peer, request.number, kind or "ping", who, request.quiet)
        if kind is None:
            self._effects.reply(caller, Reply(number=request.number), Unfenced.PROVISIONAL)
            return
        message = getattr(request, kind)
        try:
            # While the log has no token, every caller is anonymous and nothing has an owner.
            if parts.keyring.tokens or ACTIONS[kind] not in RULES:
                parts.guard.check(who, kind, message)
            parts.handlers[kind](caller, message)
        except Refused as refusal:
            parts.stats.refusals[refusal.failure.reason] += 1
            self._effects.fail(caller, refusal.failure, Unfenced.NOT_DONE)

    def on_call_abandoned(self, transaction_id: str) -> None:
        """A caller that gave up on a call cannot know what it did, so must not commit (rule 8)."""
        if transaction := self._parts.transactions.open.get(transaction_id):
            message = "The caller gave up on a call that was running."
            self._parts.transactions.abort(transaction, fail(reasons.REASON_ORPHAN_CALL, message))

    def on_client_gone(self, peer: int) -> None:
        self._parts.transactions.abort_owned_by(peer)

    # Participants

    def on_participant_batch(
        self, peer: int, batch: AttachRequest, who: Principal = ANONYMOUS
    ) -> None:
        """Give it no further batch of this peer's while it `is_holding` one."""
        self._parts.attaching.on_batch(peer, batch, who)

    def is_holding(self, peer: int) -> bool:
        return peer in self._parts.attaching.held

    def on_participant_gone(self, peer: int) -> None:
        self._parts.attaching.on_detach(peer)

    def on_turned_away(self, origin: str, name: str, token_id: str) -> None:
        self._parts.turned_away.note(origin, name, token_id)

    # Operators

    def on_command(self, number: int, command: Command) -> None:
        """Its response, or a Failure, comes in `Output.answers`."""
        self._commands.on_command(number, command)

    def on_bootstrap_token(self, token: Token, origin: str = "the data folder") -> None:
        actor = Actor(token.identity, token.id, origin, token.created_ms)
        try:
            self._parts.keyring.add(token, actor, "token bootstrap")
        except Refused as refusal:
            self._effects.notice("error", "ignored a bootstrap token", cause=str(refusal))

    # Tests of applications

    def skip_saga_time(self, seconds: float) -> None:
        """Moves on the sleeps, waits, delays and deadlines that have begun."""
        skipping.skip(self._parts.sagas.runner, seconds)

    def next_saga_wake_s(self) -> float | None:
        return skipping.next_wake_s(self._parts.sagas.runner)

    @property
    def sagas_at_rest(self) -> bool:
        return skipping.is_at_rest(self._parts.sagas.runner)

    # The log

    def request_write(self) -> None:
        """Even with nothing to record, as a write renews the lease and saves the clock."""
        self._effects.write_is_due = True

    def take_write(self) -> LogWrite | None:
        """The next write, if one is due. Only one may be under way at a time."""
        if not self._effects.write_is_due:
            return None
        self._parts.stats.disk.written_bytes += self._effects.write_bytes
        parts, write = self._parts, self._effects.take_write()
        write.position = self.position + 1
        write.elapsed_ms = self.elapsed_ms
        write.registrations = parts.identities.take_changes()
        parts.confirmations.lazy_write_s = None
        self._save_clock_s = self._clock.now_s + CLOCK_SAVE_S
        self._clock.wake_at(self._save_clock_s)
        return write

    def written(self, write: LogWrite) -> None:
        """Only once it is durable. If it fails, drop this core and open a new epoch (rule 2)."""
        self._parts.history.epoch.position = write.position
        self._parts.confirmations.written(write.confirmed)
        self._effects.written()

    def take_lookups(self) -> Lookups | None:
        """Take these together with `take_write`, and run them after that write."""
        return self._effects.take_lookups() if self._effects.questions else None

    def found(self, findings: Findings) -> None:
        self._effects.found(findings)

    def found_too_heavy(self) -> None:
        """In place of `found`. The questions come again, fewer at a time."""
        self._effects.give_back_lookups()

    def measured(self, space: Space) -> None:
        """Call between writes: now and then, and whenever `Stats.disk` needs it."""
        disk = self._parts.stats.disk
        was_full = disk.is_full
        disk.measured(space)
        if disk.is_full and not was_full:
            self._effects.notice("error", "refusing new work", cause=disk.complaint())
        elif was_full and not disk.is_full:
            self._effects.notice("info", "the log's disk has room again")

    # Stopping

    def drain(self) -> None:
        """Refuses new transactions from now on."""
        self._parts.transactions.draining = True

    @property
    def is_draining(self) -> bool:
        return self._parts.transactions.draining

    @property
    def is_idle(self) -> bool:
        """Whether nothing is left that running on could finish. A snapshot may last for hours."""
        parts = self._parts
        return not (
            any(not transaction.is_snapshot for transaction in parts.transactions.open.values())
            or parts.standalone.open
            or parts.sagas.admission.starting
            or parts.effects.queued
            or any(
                not c.unacknowledged or any(p.attachments for p in c.unacknowledged)
                for c in parts.confirmations.pending.values()
            )
        )

    # Readings

    @property
    def position(self) -> int:
        """How many writes of this epoch are durable."""
        return self._parts.history.epoch.position

    @property
    def elapsed_ms(self) -> int:
        return self._clock.elapsed_ms

    def has_lookups_queued(self, count: int) -> bool:
        """That many, or fewer if their answers have been heavy."""
        return len(self._effects.questions) >= min(count, self._effects.round_size)

    def has_writes_queued(self) -> bool:
        """Whether the log is so far behind that no more large records should be let in."""
        return self._effects.queued_bytes > self._parts.settings.bytes.queued

    def id_prefix(self) -> str:
        return self._parts.history.id_prefix()

    def tokens(self) -> Tokens:
        return self._parts.keyring.copy()

    def gauges(self) -> Gauges:
        return gauges(self._parts)

    def saga_counts(self) -> Counter[str]:
        return self._parts.sagas.table.counts()

    def gives_transaction(self, participant: str, method: str) -> bool:
        """Whether a call that brings no transaction would now get one of its own."""
        record = self._parts.participants.records.get(participant)
        attachment = record.offering([method]) if record else None
        declared = attachment.methods.get(method) if attachment else None
        return declared is not None and declared.option in CREATING

    def check_invariants(self) -> None:
        """Raises BrokenInvariant. It walks every table, so it is for tests and the simulator."""
        check_invariants(self._parts)
