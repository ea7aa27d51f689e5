"""Streams that end or are replaced, and replicas (rules 11 and 15)."""


def test_lost_stream_aborts_every_undecided_transaction_on_it_and_no_other(s):
    s.working("t1", s.a, s.b)
    s.preparing("t2", s.a, s.b)
    s.a.vote("t2").expect_nothing()
    s.working("t3", s.b)
    s.a.disconnect().expect(
        "b <- abort t1", "b <- abort t2", "client <- commit t2: PARTICIPANT_UNAVAILABLE"
    )
    s.a.hello(prepared=["t2"]).expect("a <- welcome", "a <- abort t2")


def test_lost_stream_does_not_abort_once_the_write_has_begun(s):
    s.deciding("t1", s.a)
    s.a.disconnect().expect_nothing()
    s.a.hello(prepared=["t1"]).expect("a <- welcome")
    s.log.land().expect("client <- commit t1: committed", "a <- commit t1")


def test_replaced_stream_loses_its_transactions_before_the_new_one_gets_work(s):
    s.working("t1", s.a, s.b)
    s.process("a", "new").hello().expect(
        "a <- goodbye", "a <- end of stream", "b <- abort t1", "new <- welcome"
    )
    s.client.call("t1", "a").expect("client <- call t1: PARTICIPANT_UNAVAILABLE")
    s.client.transact("t2", "a.add").expect("new <- invoke t2 add + prepare")


def test_returning_participant_gets_its_commits_before_new_work(s):
    s.committed("t1", s.a)
    s.a.disconnect()
    s.client.transact("t2", "a.add").expect_nothing()
    s.a.hello(prepared=["t1"]).expect(
        "a <- welcome", "a <- commit t1", "a <- invoke t2 add + prepare"
    )


def test_calls_go_to_the_replica_that_has_the_branch(s):
    db = s.attached("db", shared=True)
    s.working("t1", db)
    s.process("db", "replica", shared=True).hello().expect("replica <- welcome")
    for _ in range(2):
        s.client.call("t1", "db").expect("db <- invoke t1 add")


def test_a_replica_gets_the_aborts_that_a_lost_one_may_have_missed(s):
    db = s.attached("db", shared=True)
    s.working("t1", db)
    s.process("db", "replica", shared=True).hello().expect("replica <- welcome")
    s.client.disconnect().expect("db <- abort t1")
    db.disconnect().expect("replica <- abort t1")


def test_any_replica_finishes_a_prepared_branch(s):
    db = s.attached("db", shared=True)
    s.deciding("t1", db)
    replica = s.process("db", "replica", shared=True)
    replica.hello(prepared=["t1"]).expect("replica <- welcome")
    s.log.land().expect("db <- commit t1")
    db.disconnect().expect("replica <- commit t1")
    replica.acknowledge("t1").expect("client <- commit t1: committed")
