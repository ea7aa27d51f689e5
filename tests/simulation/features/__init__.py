"""Each module adds workloads, faults, checks, counters and mutants. See the parent package."""
