from bench import sql
from bench.ledger import Ledger
from bench.sites import Site, local_site
from bench.workloads import KEYS, MODES, Workload
from participant_sdk import Call


def test_a_wrong_a_missing_and_an_extra_account_and_a_prepared_branch_are_faults():
    ledger = Ledger([5, 5])
    assert ledger.faults("b", {0: 5, 1: 5}) == []
    for found in ({0: 4, 1: 6}, {0: 5}, {0: 5, 1: 5, 2: 5}):
        assert "wrong accounts" in ledger.faults("b", found)[0]
    assert ledger.faults("b", {0: 5, 1: 5}, prepared=1) == ["b still has 1 prepared branches"]


async def test_every_workload_balances_and_a_change_behind_the_ledger_does_not():
    async with local_site(2, 20, records=100, small_banks=1) as site:
        workloads = [*map(Workload, MODES), *(Workload(keys=keys) for keys in KEYS)]
        for workload in (*workloads, Workload(participants=3), Workload(scattered=True)):
            await workload.operation(site)()
        assert await Site.audit(site) == []
        await site.client.transact([Call("bench-2", "change", {"account": "7", "amount": 1})])
        [live], [on_disk] = await Site.audit(site), await site.audit()
    assert live == on_disk
    assert live.startswith("bench-2 has 1 wrong accounts: account 7 holds")


def test_a_half_commit_between_databases_is_a_fault(new_postgres):
    databases, ledgers = [new_postgres(), new_postgres()], [Ledger([-1]), Ledger([1])]
    for database, balance in zip(databases, (-1, 0), strict=True):
        database.query(f"create table accounts as select 0 as id, {balance} as balance")
    assert sql.audit(databases, ledgers) == [
        "database 2 has 1 wrong accounts: account 0 holds 0, not 1"
    ]
    databases[1].query("update accounts set balance = 1")
    assert sql.audit(databases, ledgers) == []
