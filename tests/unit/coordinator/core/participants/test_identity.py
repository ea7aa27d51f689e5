"""A store and a log that do not belong together wait for an operator (rules 4 and 15)."""


def accepted(s, process, record):
    name = process.name
    s.operator.accept(name).expect(f"log <- {record}; audit")
    s.log.land().expect(f"{process.label} <- welcome", f"operator <- accept {name}: done")


def reached(s, position):
    """Has the log learn that the store of `a` has come this far."""
    s.a.position = position
    s.one_shot("t0", s.a)
    s.a.vote("t0").expect(f"log <- commit t0 at a; a is store-a at position {position}")
    s.log.land().expect("client <- transact t0: committed [1]", "a <- commit t0")
    s.a.acknowledge("t0")
    s.wait(0.1).expect("log <- confirmed t0")
    s.log.land().expect("a <- forget t0")


def test_wiped_store_takes_no_work_until_it_is_accepted(s):
    s.a.disconnect()
    wiped = s.process("a", "wiped", store="empty")
    wiped.hello().expect("wiped <- quarantine")
    assert "txcoord participants accept a" in wiped.last["quarantine"].message
    s.client.transact("t1", "a.add").expect_nothing()
    s.operator.accept("a").expect("log <- a is empty; audit")
    s.log.land().expect(
        "wiped <- welcome", "wiped <- invoke t1 add + prepare", "operator <- accept a: done"
    )


def test_newcomer_with_a_taken_name_never_disturbs_the_holder(s):
    s.working("t1", s.a)
    newcomer = s.process("a", "newcomer", store="another")
    newcomer.hello().expect("newcomer <- quarantine")
    newcomer.vote_no("t1").expect("newcomer <- goodbye", "newcomer <- end of stream")
    s.client.commit("t1").expect("a <- prepare t1")


def test_older_copy_of_a_store_is_quarantined(s):
    reached(s, position=5)
    s.restart()
    s.a.position = 4
    s.a.hello().expect("a <- quarantine")
    assert "older copy" in s.a.last["quarantine"].message
    accepted(s, s.a, "a is store-a at position 4")


def test_older_copy_is_not_welcomed_before_its_accept_is_durable(s):
    # Welcomed, it would write, and pass for the newest copy if the accept were lost.
    reached(s, position=5)
    s.restart()
    s.a.position = 4
    s.a.hello().expect("a <- quarantine")
    s.operator.accept("a").expect("log <- a is store-a at position 4; audit")
    s.a.disconnect()
    s.a.hello().expect_nothing()
    s.restart()
    s.a.hello().expect("a <- quarantine")


def test_hello_that_crosses_an_accept_is_welcomed_once_that_is_durable(s):
    s.a.disconnect()
    wiped = s.process("a", "wiped", store="empty")
    wiped.hello().expect("wiped <- quarantine")
    s.operator.accept("a").expect("log <- a is empty; audit")
    wiped.disconnect()
    wiped.hello().expect_nothing()
    s.log.land().expect("operator <- accept a: done", "wiped <- welcome")


def test_pruned_commit_is_not_taken_for_an_abort_in_an_older_copy(start):
    s = start(retention_s=100)
    reached(s, position=5)
    s.a.disconnect()
    s.wait(101)
    s.log.prune()
    s.a.position = 4
    s.a.hello(prepared=["t0"]).expect("a <- quarantine")
    accepted(s, s.a, "a is store-a at position 4")
    assert s.operator.participant("a").in_doubt == [s.id("t0")]


def test_store_of_another_log_is_quarantined_and_its_branches_stay_in_doubt(s):
    s.committed("t1", s.a)
    s.restart(s.log.empty())
    s.a.hello(prepared=["t1"]).expect("a <- quarantine")
    assert "belongs to log" in s.a.last["quarantine"].message
    accepted(s, s.a, "a is store-a")
    assert s.operator.participant("a").in_doubt == [s.id("t1")]


def test_store_reveals_a_restore_that_nobody_declared(s):
    backup = s.log.copy()
    s.committed("t1", s.a)
    s.a.disconnect()
    s.a.hello(prepared=["t1"]).expect("a <- welcome", "a <- commit t1")
    s.restart(backup)
    s.a.hello(prepared=["t1"]).expect("a <- quarantine", "log <- an epoch is incomplete")
    s.log.land().expect_nothing()
    s.client.outcome("t1").expect("client <- outcome t1: unknown")
    accepted(s, s.a, "a is store-a")


def test_crash_before_a_store_is_registered_quarantines_nobody(s):
    c = s.process("c")
    for _ in range(2):
        c.hello().expect("c <- welcome", "log <- c is store-c")
        s.restart()
    s.a.hello().expect("a <- welcome")


def test_replica_that_a_sibling_overtook_reads_its_position_again(s):
    db = s.attached("db", shared=True)
    db.position = 5
    db.waits_no_more()
    replica = s.process("db", "replica", shared=True)
    replica.position = 4
    replica.hello().expect("replica <- goodbye", "replica <- end of stream")
    replica.position = 5
    replica.hello(known_position=replica.last["goodbye"].position).expect("replica <- welcome")
