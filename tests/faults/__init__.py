"""Real faults on real processes. Linux only.

    async with Cluster(folder) as cluster:                  # see it for other logs and resources
        report = await run_trial(cluster, seed, kills=5)    # load, random faults, then the audit

For one exact fault, use the cluster's own `kill`, `set_trap`, `freeze`, `proxies`, `limit_disk`.
"""
