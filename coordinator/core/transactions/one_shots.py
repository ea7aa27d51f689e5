"""Runs one-shot calls: in one round if it can, and again in two if a method makes a nested call."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from coordinator.core.participants import methods
from coordinator.core.participants.registry import Attachment, ParticipantRecord
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.early_release import may_depend
from coordinator.core.transactions.operations import Operations
from coordinator.core.transactions.routing import Router, rank_of
from coordinator.core.transactions.transaction import Branch, Invocation, OneShot, Transaction
from txcoord.v1.coordinator_pb2 import TransactionOptions
from txcoord.v1.participant_pb2 import TRANSACTION_OPTION_CREATE, Method
from txcoord.wire import limits
from txcoord.wire.failures import Refused


def find_listable(attachment: Attachment, name: str) -> Method:
    """A one-shot call cannot leave its transaction, or no operation id would cover it (rule 6)."""
    method = methods.find_method(attachment, name)
    if method.option not in methods.JOINING and method.option != TRANSACTION_OPTION_CREATE:
        raise methods.not_allowed(attachment, method)
    return method


@dataclass
class OneShots(TransactionPart):
    operations: Operations
    router: Router
    # Methods that `run_own` has seen make nested calls, by participant and name.
    _nesting: set[tuple[str, str]] = field(default_factory=set)

    def run(self, transaction: Transaction, one_shot: OneShot, size_bytes: int) -> None:
        transaction.one_shot, transaction.hooks = one_shot, one_shot.hooks
        for hook in one_shot.hooks:
            hook.on_open(transaction)
        self.transactions.hold(transaction, size_bytes)
        if not self.transactions.may_wait(transaction):
            return
        if one_shot.follow_ups:
            transaction.follow_ups = {"": one_shot.follow_ups}
        self.operations.claim(transaction, one_shot.operation_id, one_shot.fingerprint, self._start)

    def run_own(
        self, one_shot: OneShot, options: TransactionOptions, identity: str, size_bytes: int
    ) -> None:
        """For one checked call that has no caller but its hooks. Raises Refused."""
        self.transactions.check_room(size_bytes, options)
        transaction = self.transactions.add(self.history.new_id(), options, identity)
        [call] = one_shot.calls
        one_shot.one_round = (call.participant, call.method) not in self._nesting
        one_shot.can_rerun = True
        self.run(transaction, one_shot, size_bytes)

    def rerun(self) -> None:
        """Runs in two rounds each attempt that has given up its one round."""
        while self.transactions.to_rerun:
            old, one_shot, waiters = self.transactions.to_rerun.popleft()
            if one_shot.hooks and not one_shot.in_order:
                if len(self._nesting) >= limits.MAX_METHODS * 10:
                    self._nesting.clear()
                self._nesting.update((c.participant, c.method) for c in one_shot.calls)
            options = TransactionOptions(
                timeout_ms=round(old.timeout_s * 1000),
                context=old.context,
                age=old.age,
                no_wait=not old.waits_for_duplicate,
            )
            new = self.transactions.add(self.history.new_id(), options, old.identity)
            new.waiters = waiters
            # A caller's deadline stands. The coordinator's own work gets a whole timeout again.
            if not one_shot.hooks:
                new.began_s, new.deadline_s = old.began_s, old.deadline_s
            self.run(new, replace(one_shot, one_round=False), old.size_bytes)

    def _start(self, transaction: Transaction) -> None:
        try:
            if transaction.one_shot is not None:
                self._dispatch(transaction, transaction.one_shot)
        except Refused as refusal:
            self.transactions.abort(transaction, refusal.failure)

    def _dispatch(self, transaction: Transaction, one_shot: OneShot) -> None:
        """Sends all the calls at one instant, so every participant sees the same order."""
        calls = one_shot.calls
        slots: dict[ParticipantRecord, list[int]] = {}
        for slot, call in enumerate(calls):
            slots.setdefault(self.participants.known(call.participant), []).append(slot)
        plan: list[tuple[Attachment, list[int]]] = []
        absent, external = None, False
        for participant, own in slots.items():
            self.participants.check_room(participant)
            if len(participant.attachments) > 1:
                names = [calls[slot].method for slot in own]
                attachment = participant.pick(names, [a.hello.process_id for a, _ in plan])
            else:
                attachment = participant.pick()
            if attachment is None:
                absent = participant
                continue
            plan.append((attachment, own))
            if participant.prepare_frees_locks and len(slots) > 1:
                # It must not let go of a lock before the others have taken theirs (rule 23).
                one_shot.one_round = False
            for slot in own:
                external |= find_listable(attachment, calls[slot].method).external
        if external or one_shot.in_order:
            # A nested call would end a one-round attempt, and an external one cannot be run again.
            one_shot.one_round = False
        if absent or (external and not one_shot.is_logged):
            again = partial(self._start, transaction)
            self.router.hold(one_shot, absent, transaction.id, transaction.context, again)
            return
        transaction.results_json = [""] * len(calls)
        transaction.turn = transaction.age if one_shot.in_order else self.clock.next_age()
        rank = 0 if transaction.context is None else rank_of(transaction, self.transactions.open)
        for attachment, own in plan:
            transaction.branches[attachment.participant.name] = Branch(attachment, len(own))
            attachment.participant.load += 1
            if not one_shot.in_order:
                self._invoke(transaction, one_shot, attachment, own, rank)
        if one_shot.in_order and plan:
            self._invoke_in_order(transaction, one_shot, rank)
        if one_shot.one_round or not plan:
            self.transactions.await_votes(transaction, one_round=True)
        else:
            self.transactions.activate(transaction)

    def _invoke_in_order(self, transaction: Transaction, one_shot: OneShot, rank: int) -> None:
        sends: list[Callable[[], None]] = []
        reached: set[str] = set()
        for slot, call in enumerate(one_shot.calls):
            attachment, held = transaction.branches[call.participant].attachment, len(reached)
            sends += [partial(self._invoke, transaction, one_shot, attachment, [slot], rank + held)]
            reached.add(call.participant)
        one_shot.unsent = sends[:0:-1]
        sends[0]()

    def _invoke(
        self,
        transaction: Transaction,
        one_shot: OneShot,
        attachment: Attachment,
        slots: list[int],
        rank: int,
    ) -> None:
        participant = attachment.participant
        transaction.branches[participant.name].slots = slots
        invoke = self.router.send(attachment, transaction.context, transaction)
        if rank:
            invoke.rank = rank
        for slot in slots:
            invoke.calls.append(one_shot.calls[slot])
        for hook in one_shot.hooks:
            hook.on_invoke(invoke)
        if one_shot.one_round:
            invoke.prepare = True
            invoke.may_follow = may_depend(transaction)
        else:
            invoke.number = next(self.router.numbers)
            transaction.invocations[invoke.number] = Invocation(participant, None, attachment)
