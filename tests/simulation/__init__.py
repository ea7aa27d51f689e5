"""A deterministic simulator: the real coordinator and SDK, on virtual time and simulated seams.

One seed picks the features, the settings, the transactions and the faults of one run. The run
starts a cluster, works while faults fire, heals, waits until nothing is left, audits and stops.
docs/internals/simulation.md says how to run and replay it.

    loop  world  trace        virtual time and processes; chance, events and counters; the story
    network  log  storage     the seams, the last two on a disk
    cluster                   nodes that restart, with the real Engine and Participant in them
    ledger                    what really happened, for checks to judge by
    nemesis                   when faults strike
    run  runner  mutation     one seed; many seeds; broken copies of the product's functions
    features/                 every workload, fault, check, counter and mutant

To add a feature, add one module to features/ with a subclass of `Feature`. It is found by itself,
and no other file changes. features/bank_and_lists.py is a workload, features/process_faults.py has
faults, and features/agreement.py has checks and their mutants.

    class Example(Feature):
        share = 0.2                                  # of the seeds
        counters = ("path: example",)                # many seeds must reach each of these
        mutants = (Mutant("name", "module:Class.function", "old source", "new source"),)

        def configure(self):                         # before any process starts
            self.cluster.settings["max_open"] = 5
            self.cluster.installers.append(declare_methods)   # (participant, resource)
            self.cluster.add(Node(self.cluster, "name", "role", main))
            self.world.on("sent", self.watch)        # may call world.count and world.fail

        def faults(self):
            return [Fault("name", strike)]           # strike(process) says whether it fired

feature.py lists the other hooks. A seam of your own calls `world.step(name, process)` wherever a
fault may strike, and the nemesis then aims there too; build it on `Disk` to get the disk faults.

Take all chance from `world.random` or `world.new_random()`, and all time from the running loop or
`world.now_s`. Start no thread, and never iterate over a set. Processes share nothing but seams.
"""
