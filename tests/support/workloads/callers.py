"""Sends the planned requests, and records what each caller is told."""

import asyncio
import contextlib
import itertools
from collections import Counter

import msgspec

from participant_sdk import (
    AlreadyCommitted,
    Call,
    CoordinatorUnavailable,
    OperationInProgress,
    Outcome,
    Overloaded,
    TransactionAborted,
    TransactionInDoubt,
    TransactionNotAllowed,
    UnknownParticipant,
    current_transaction,
)
from tests.support.workloads.checker import Violated, check
from tests.support.workloads.history import Answer, History, Row, Sighting, Told, label_of
from tests.support.workloads.methods import Planned, Sightings, call_of, interpret
from tests.support.workloads.plans import Mix, Planner

# Each of these promises that nothing changed. Any error not listed here fails the run.
_REFUSALS = (
    TransactionAborted,
    TransactionNotAllowed,
    CoordinatorUnavailable,
    OperationInProgress,
    Overloaded,
    UnknownParticipant,
    Planned,
)
_KEYS_PER_AUDIT_CALL = 200


class Workload:
    def __init__(self, participants, random, mix=None):
        self.mix = mix or Mix()
        self.history = History()
        self.planner = Planner(participants, random, self.mix, self.history)
        # How often each form, answer and cause was met.
        self.counts = Counter()
        self._random = random
        # By transaction id, the answers that `verify` asks about again.
        self._doubts = {}

    async def step(self, client):
        """Sends one random request, and perhaps duplicates of it."""
        random, mix = self._random, self.mix
        request = self.planner.request()

        async def send_after(delay_s):
            await asyncio.sleep(delay_s)
            cancels = random.random() < mix.cancels
            await self.send(
                client,
                request,
                attempts=random.choice((1, 2, 3)),
                wait=random.random() < 0.8,
                cancel_after_s=random.random() * mix.delay_s if cancels else None,
            )

        if request.plan.operation_id and random.random() < mix.duplicates:
            self.counts["duplicate"] += 1
            async with asyncio.TaskGroup() as group:
                group.create_task(send_after(0))
                group.create_task(send_after(random.random() * mix.delay_s))
            if random.random() < 0.5:
                return
        await send_after(0)

    async def send(self, client, request, *, attempts=1, wait=True, cancel_after_s=None):
        """Returns the Answer. A caller that is cancelled leaves an unknown one."""
        plan, history = request.plan, self.history
        answer = Answer(plan.number, Told.UNKNOWN, history.tick(), 0, note="cancelled")
        history.began.setdefault(plan.number, answer.began)
        # The transaction id and the sightings of each attempt whose code ran here.
        tries = []
        transaction_id = ""
        try:
            async with asyncio.timeout(cancel_after_s):
                sightings = await self._perform(client, request, tries, attempts, wait)
            if sightings is None:
                answer.told, answer.note = Told.ABORTED, "requested"
            else:
                replayed = tries and sightings[0].label != label_of(tries[-1][0])
                if tries and not replayed:
                    tries.pop()
                answer.told, answer.note = Told.COMMITTED, ""
                answer.label, answer.sightings = sightings[0].label, sightings
        except AlreadyCommitted as error:
            answer.told, answer.note = Told.COMMITTED, "already"
            transaction_id = error.transaction_id
        except TransactionInDoubt as error:
            answer.note, transaction_id = "in doubt", error.transaction_id
        except TimeoutError:
            if cancel_after_s is None:
                raise
        except _REFUSALS as error:
            answer.told, answer.note = Told.ABORTED, type(error).__name__
            if isinstance(error, TransactionAborted):
                answer.note, transaction_id = str(error.reason), error.transaction_id or ""
                if error.error_type == "Overdrawn":
                    # A long message arrives cut short.
                    with contextlib.suppress(msgspec.DecodeError):
                        answer.sightings = [msgspec.json.decode(error.message, type=Sighting)]
        finally:
            self._record(request, answer, transaction_id, tries)
        return answer

    def _record(self, request, answer, transaction_id, tries):
        answer.ended = self.history.tick()
        if tries and answer.told is not Told.COMMITTED:
            transaction_id, sightings = tries.pop()
            answer.sightings = sightings + answer.sightings
        if transaction_id:
            answer.label = label_of(transaction_id)
            if answer.told is Told.UNKNOWN:
                self._doubts[transaction_id] = answer
        # The SDK may run the code again only after an abort.
        self.history.answers += [
            Answer(answer.plan, Told.ABORTED, answer.began, answer.ended, label_of(t), s, "retried")
            for t, s in tries
        ]
        self.history.answers.append(answer)
        self.counts[f"{request.form} {answer.told}"] += 1
        if answer.note:
            self.counts[answer.note] += 1

    async def _perform(self, client, request, tries, attempts, wait):
        """The sightings of a commit, or None after the caller's own `abort()`."""
        steps, timeout_s = request.steps, self.mix.timeout_s
        options = {
            "timeout": timeout_s,
            "read_only": request.read_only,
            "exclusive": request.exclusive,
            "operation_id": request.plan.operation_id,
            "wait": wait,
        }
        if request.form == "call":
            return await client.send(call_of(steps[0]), timeout=timeout_s)
        if request.form == "transact":
            results = await client.transact(map(call_of, steps), attempts=attempts, **options)
            return list(itertools.chain(*results))

        options["request"] = request.plan.number

        async def body():
            sightings = []
            tries.append((current_transaction()._local.id, sightings))
            await interpret(client, None, request.plan.number, steps, sightings)
            return sightings

        if request.form == "run":
            sightings = await client.run(body, attempts=attempts, returns=Sightings, **options)
        else:
            async with client.transaction(**options):
                sightings = await body()
        return None if any(step.kind == "abort" for step in steps) else sightings

    async def ask_about_doubts(self, client):
        """Asks for each outcome that a caller missed. Returns the ids that are still unknown."""
        doubts, self._doubts = self._doubts, {}
        for transaction_id, old in doubts.items():
            while (outcome := await client.outcome(transaction_id)) is Outcome.PENDING:
                await asyncio.sleep(0.05)
            if outcome is Outcome.UNKNOWN:
                self._doubts[transaction_id] = old
                continue
            old.told, old.ended = Told[outcome.name], self.history.tick()
            self.counts[f"later {old.told}"] += 1
        return list(self._doubts)

    async def read_rows(self, client):
        """Every key's final row, read in one transaction so that a late commit cannot split it."""
        calls = []
        for name in dict.fromkeys(self.planner.keys.values()):
            keys = [key for key, owner in self.planner.keys.items() if owner == name]
            for start in range(0, len(keys), _KEYS_PER_AUDIT_CALL):
                some = keys[start : start + _KEYS_PER_AUDIT_CALL]
                calls.append(Call(name, "rows", {"keys": some}, list[Row]))

        async def read():
            rows = {}
            for call in calls:
                rows.update(zip(call.arguments["keys"], await client.send(call), strict=True))
            return rows

        return await client.run(read, timeout=60, attempts=20)

    async def verify(self, client, *, serializable=True):
        """Call it once the callers have ended and the faults have stopped. Returns the rows."""
        await self.ask_about_doubts(client)
        rows = await self.read_rows(client)
        if violations := check(self.history, rows, serializable=serializable):
            raise Violated(violations)
        return rows
