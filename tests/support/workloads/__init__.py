"""Random transactions and their checker, for the simulator and for real processes alike.

    install(participant, store)                     # in each participant, before it starts
    workload = Workload(["a", "b"], Random(seed))   # one for all callers, on one event loop
    await workload.step(client)                     # from any number of tasks, while faults fire
    await workload.verify(client)                   # once they stop; raises Violated

Nothing here uses the wall clock, threads or hash order, so a seed replays exactly.
"""

from tests.support.workloads.callers import Workload
from tests.support.workloads.checker import Violated, Violation, check
from tests.support.workloads.methods import Lists, install, install_on
from tests.support.workloads.plans import Mix

__all__ = ["Lists", "Mix", "Violated", "Violation", "Workload", "check", "install", "install_on"]
