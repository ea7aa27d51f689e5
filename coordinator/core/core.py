"""One epoch of the coordinator. Call `advance`, feed it events, then take its effects."""

import math
from collections.abc import Callable
from random import Random
from typing import Any

from coordinator.core.access import ANONYMOUS, RULES, Principal
from coordinator.core.audit import Audit
from coordinator.core.clock import Clock
from coordinator.core.confirmations import Confirmations
from coordinator.core.deadlocks import Deadlocks
from coordinator.core.deciding import Transactions
from coordinator.core.effects import Caller, Effects, Impostor, Lookups, ProtocolViolation
from coordinator.core.evidence import Witnesses
from coordinator.core.guard import ACTIONS, Guard
from coordinator.core.history import History
from coordinator.core.keyring import Keyring
from coordinator.core.left_behind import LeftBehind
from coordinator.core.lifecycle import Lifecycle
from coordinator.core.operator import Operator
from coordinator.core.outside import OutsideCalls
from coordinator.core.records import Findings, LogWrite, Recovered
from coordinator.core.recovery import Recovery
from coordinator.core.relay import Relay
from coordinator.core.roster import Attachment, Roster
from coordinator.core.sagas import Sagas
from coordinator.core.settings import CLOCK_SAVE_S, TIMER_SLACK_S, Settings
from coordinator.core.stats import Stats
from coordinator.core.turned_away import TurnedAway
from txcoord.v1.coordinator_pb2 import Reply, Request
from txcoord.v1.participant_pb2 import AttachRequest, FromParticipant
from txcoord.wire.failures import Refused


class Core:
    def __init__(
        self, recovered: Recovered, settings: Settings, stats: Stats, random: Random, now_s: float
    ) -> None:
        self._stats = stats
        self.clock = clock = Clock(now_s, recovered.elapsed_ms)
        self.effects = effects = Effects(recovered.is_shared)
        self.audit = audit = Audit(recovered.entries, effects)
        self.keyring = Keyring(recovered.entries, effects, audit)
        self.history = history = History(recovered, clock, effects, random)
        self.roster = roster = Roster(recovered.registrations, settings, effects, history)
        self.confirmations = confirmations = Confirmations(
            recovered, settings, clock, effects, stats, random, roster
        )
        self.transactions = transactions = Transactions(
            settings, clock, effects, stats, history, confirmations
        )
        self.lifecycle = lifecycle = Lifecycle(
            settings, effects, history, roster, transactions, clock
        )
        self.outside = outside = OutsideCalls(clock, effects, roster, transactions, lifecycle)
        self.deadlocks = deadlocks = Deadlocks(transactions, outside, clock)
        self.recovery = recovery = Recovery(
            settings, effects, history, roster, transactions, confirmations, outside, deadlocks
        )
        self.turned_away = TurnedAway(clock)
        self.witnesses = witnesses = Witnesses(
            history, roster, confirmations, self.keyring, self.turned_away
        )
        self.operator = Operator(
            clock, effects, history, roster, transactions, confirmations, recovery, witnesses, audit
        )
        self._guard = Guard(history, transactions)
        self.sagas = sagas = Sagas(
            recovered,
            settings,
            clock,
            effects,
            stats,
            random,
            history,
            roster,
            confirmations,
            transactions,
            lifecycle,
            audit,
        )
        relay = Relay(effects, random, history, roster, transactions, lifecycle, outside)
        left_behind = LeftBehind(
            effects, history, transactions, confirmations, lifecycle.externals, recovery
        )
        self._on_request: dict[str, Callable[[Caller, Any], None]] = {
            "begin": lifecycle.on_begin,
            "call": relay.on_call,
            "commit": lifecycle.on_commit,
            "abort": lifecycle.on_abort,
            "transact": lifecycle.on_transact,
            "get_outcome": lifecycle.outcomes.on_query,
            "issue_ticket": relay.on_issue_ticket,
            "start_saga": sagas.admission.on_start,
            "get_saga": sagas.reports.on_get,
        }
        self._on_message: dict[str, Callable[[Attachment, Any], None]] = {
            "result": relay.on_result,
            "vote": transactions.on_vote,
            "acknowledge": recovery.on_acknowledge,
            "inquire": lambda a, inquire: recovery.on_inquiry(a, inquire.transaction_ids),
            "join": relay.on_join,
            "waits": deadlocks.on_waits,
            "checked": sagas.admission.on_checked,
            "left_behind": left_behind.on_report,
            "leave": lambda a, _: deadlocks.on_leave(a),
        }
        self._after_write: list[Callable[[], None]] = []
        self._save_clock_s = now_s + CLOCK_SAVE_S
        self.tick()

    def advance(self, now_s: float) -> None:
        self.clock.now_s = now_s

    def tick(self) -> None:
        """Call when `clock.wake_s` has come."""
        self.clock.wake_s = math.inf
        self.transactions.sweep()
        self.deadlocks.sweep()
        self.outside.sweep()
        self.confirmations.sweep()
        self.history.sweep()
        self.sagas.timers.sweep()
        if self.clock.is_due(self._save_clock_s):
            self.effects.write_is_due = True
        self.clock.wake_s = max(self.clock.wake_s, self.clock.now_s + TIMER_SLACK_S)

    def flush(self) -> None:
        """Call after events, before taking their effects."""
        while True:
            self.transactions.flush()
            self.sagas.runner.flush()
            if not self.transactions.following.stirred:
                break
        self.deadlocks.flush()
        self.confirmations.flush()

    # Clients

    def on_request(self, peer: int, request: Request, who: Principal = ANONYMOUS) -> None:
        kind = request.WhichOneof("kind")
        if kind is None:
            self.effects.replies[peer].append(Reply(number=request.number))
            return
        caller, message = Caller(peer, request.number, kind, who), getattr(request, kind)
        try:
            # While the log has no token, every caller is anonymous and nothing has an owner.
            if self.keyring.tokens or ACTIONS[kind] not in RULES:
                self._guard.check(who, kind, message)
            self._on_request[kind](caller, message)
        except Refused as refusal:
            self._stats.refusals[refusal.failure.reason] += 1
            self.effects.fail(caller, refusal.failure)

    def on_client_gone(self, peer: int) -> None:
        self.transactions.abort_owned_by(peer)

    # Participants

    def on_participant_batch(
        self, peer: int, batch: AttachRequest, who: Principal = ANONYMOUS
    ) -> None:
        try:
            if attachment := self.roster.attachments.get(peer):
                self.roster.advance(attachment, batch.position)
            for message in batch.messages:
                self._dispatch(peer, message, batch.position, who)
        except Impostor as refusal:
            self.recovery.hang_up(peer, str(refusal), denied=True)
        except (ProtocolViolation, Refused) as violation:
            self.effects.notice("warning", "participant broke the protocol", cause=str(violation))
            self.recovery.hang_up(peer, str(violation))

    def _dispatch(self, peer: int, message: FromParticipant, position: int, who: Principal) -> None:
        kind = message.WhichOneof("kind")
        if kind is None:
            return
        attachment = self.roster.attachments.get(peer)
        if kind == "hello":
            if attachment is not None:
                raise ProtocolViolation("Hello came twice.")
            if who.identity not in ("", message.hello.name):
                raise Impostor(f'The token is for participant "{who.identity}", not this one.')
            self.turned_away.forget(message.hello.name)
            self.recovery.on_hello(peer, message.hello, position)
        elif attachment is None or not attachment.accepted:
            raise ProtocolViolation("Send Hello first, and wait for Welcome.")
        else:
            self._on_message[kind](attachment, getattr(message, kind))

    def on_participant_gone(self, peer: int) -> None:
        self.recovery.on_detach(peer)

    # The log

    def take_write(self) -> LogWrite | None:
        """The next write, if one is due. Only one may be under way at a time."""
        effects = self.effects
        if not effects.write_is_due:
            return None
        write, effects.write, effects.write_is_due = effects.write, LogWrite(), False
        self._after_write, effects.after_write = effects.after_write, []
        write.position = self.history.epoch.position + 1
        write.elapsed_ms = self.clock.elapsed_ms
        write.registrations = self.roster.take_changes()
        self.confirmations.lazy_write_s = None
        self._save_clock_s = self.clock.now_s + CLOCK_SAVE_S
        self.clock.wake_at(self._save_clock_s)
        return write

    def written(self, write: LogWrite) -> None:
        self.history.epoch.position = write.position
        for decision in write.decisions:
            # An operator's resolution has no open transaction.
            if decision.transaction_id in self.transactions.open:
                self.transactions.announce(decision)
        self.confirmations.written(write.confirmed)
        for then in self._after_write:
            then()

    def take_lookups(self) -> Lookups | None:
        """Take these together with `take_write`, and run them after that write."""
        lookups = self.effects.lookups
        if not lookups.continuations:
            return None
        self.effects.lookups = Lookups()
        return lookups

    def found(self, lookups: Lookups, findings: Findings) -> None:
        for then in lookups.continuations:
            then(findings)

    # Stopping

    def drain(self) -> None:
        """Refuses new transactions from now on."""
        self.transactions.draining = True

    @property
    def is_idle(self) -> bool:
        """Whether nothing is left that running on could finish."""
        return not (
            self.transactions.open
            or self.outside.open
            or self.sagas.admission.starting
            or any(
                not c.unacknowledged or any(member.attachments for member in c.unacknowledged)
                for c in self.confirmations.pending.values()
            )
        )
