"""Once faults stop, everything resolves, and no lock, timer, task or table entry is left."""

import asyncio
import gc
from collections import deque

from coordinator.core.access.audit import Audit
from coordinator.core.base.history import History
from participant_sdk.resource import Inventory
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from tests.simulation.storage import StoreData
from tests.support.insides import Insides
from txcoord.wire import ids

_PRODUCT = ("coordinator.", "participant_sdk.", "txcoord.wire.link")
# History and Audit remember within bounds of their own, and an Inventory is a snapshot.
_REMEMBERING = (History, Audit, Inventory)
# The timers of an idle process, by the name of their callback. The first is a task's `sleep`.
_STANDING_TIMERS = ("_set_result_unless_cancelled", "_on_timer", "_prune_soon", "give_up")
# A daemon on a shared log is always renewing its lease, or waiting to look at another's.
_LEASE_TIMERS = ("_renew_lease", "_on_timeout", "_release_waiter")


class NothingIsLeft(Feature):
    mutants = (
        Mutant(
            "keep the locks of a branch that aborted",
            "participant_sdk.state._open_store:OpenStore.rollback",
            "self.locks.release(transaction_id)",
            "()",
        ),
        Mutant(
            "give up confirming",
            "coordinator.core.transactions.recovery:Recovery.on_acknowledge",
            "if confirmation := pending.get(transaction_id):",
            "if (confirmation := pending.get(transaction_id)) and not confirmation.failures:",
        ),
        Mutant(
            "keep the table entry of an operation id",
            "coordinator.core.transactions.operations:Operations.release",
            "del self.attempts[claim.operation_id]",
            "vars(self).setdefault('ended', []).append(claim); "
            "del self.attempts[claim.operation_id]",
        ),
        Mutant(
            "leave the lock timer running",
            "participant_sdk.state._waiting:Locks._check",
            "elif self.waits:",
            "else:",
        ),
    )

    def configure(self):
        self.world.on("stopped", self._on_stopped)

    def unsettled(self):
        """Cheap looks come first, since the run stops at the first thing that it is given."""
        cluster = self.cluster
        if (epoch := cluster.epoch()) is None:
            yield "no coordinator serves"
            return
        for node in cluster.with_role("participant"):
            process = node.process
            if not (process.is_alive and process.participant and process.participant.is_attached):
                yield f"{node} is not attached"
                return
        for disk in cluster.disks():
            if isinstance(disk.data, StoreData) and disk.data.branches:
                yield f"{disk} holds {disk.data.branches}"
        for decision in cluster.log_disk.data.decisions.values():
            if decision.expires_ms is None:
                yield f"{decision.transaction_id} is not confirmed"
        yield from self._counts(Insides(epoch.core))
        for process in cluster.alive():
            is_sharing = process.engine is not None and process.engine.standby is not None
            standing = _STANDING_TIMERS + _LEASE_TIMERS * is_sharing
            for timer in process.timers:
                if (name := getattr(timer.function, "__name__", "")) not in standing:
                    yield f"{process} has a timer for {name or timer.function}"
            if host := process.participant and process.participant._host:
                if host.invocations.tasks or host.branches.chores:
                    yield f"{process} still runs a method or a chore"
                yield from _mentions(process, host)
        yield from _mentions("the coordinator", epoch)

    def _counts(self, core):
        counts = {
            "open bytes": core.transactions.open_bytes,
            "outside calls": core.transactions.standalone_calls,
            "operation ids": len(core.operations.attempts),
            "wait reports": len(core.deadlocks.reports),
        }
        for name, member in core.participants.records.items():
            counts[f"load on {name}"] = member.load
            counts[f"calls parked on {name}"] = len(member.parked)
        return (f"the coordinator counts {n} {what}" for what, n in counts.items() if n)

    def _on_stopped(self, process):
        if not self.cluster.is_stopping:
            return
        tasks = [task for task in process.tasks if task is not asyncio.current_task()]
        left = [task.get_coro().__qualname__ for task in tasks]
        left += [getattr(timer.function, "__qualname__", "a timer") for timer in process.timers]
        if left:
            self.world.fail("nothing is left", f"{process} has stopped, and left {left}.")


def _mentions(owner, root):
    """Finds transaction ids in any of the product's tables, so that a new table is covered too."""
    seen, stack = {id(root)}, [(root, type(root).__name__)]
    while stack:
        holder, path = stack.pop()
        parts = (
            [*holder, *holder.values()] if isinstance(holder, dict) else gc.get_referents(holder)
        )
        for part in parts:
            kind = type(part)
            if kind is str:
                if len(part) == 50 and ids.is_transaction_id(part):
                    yield f"{owner} still has {part} in {path}"
            elif kind is deque and part.maxlen:
                # It keeps the last few on purpose, and cannot grow.
                continue
            elif id(part) not in seen and kind not in _REMEMBERING:
                seen.add(id(part))
                if kind.__module__.startswith(_PRODUCT):
                    stack.append((part, kind.__name__))
                elif isinstance(part, dict | list | tuple | set | deque):
                    stack.append((part, path))
