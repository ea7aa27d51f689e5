from tests.faults.snapshots.trial import Trial, ledger_cluster


async def test_snapshots_give_the_exact_total_through_faults_and_plain_reads_do_not(tmp_path):
    faults = [("kill the leader", "the leader"), ("kill", "b")]
    async with ledger_cluster(tmp_path) as cluster:
        counts = await Trial(cluster, 1).run(20, faults)
    assert counts["exact snapshots"] >= 20 and counts["plain totals that were wrong"]
    assert counts["faults"] == len(faults)
