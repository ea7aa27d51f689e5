"""A commit is repeated until every writer has applied it (rules 5 and 13)."""


def test_evidence_is_forgotten_only_once_every_acknowledgement_is_durable(s):
    s.committed("t1", s.a, s.b)
    s.a.acknowledge("t1").expect_nothing()
    s.a.acknowledge("t1").expect_nothing()
    s.wait(0.1).expect_nothing()
    s.b.acknowledge("t1").expect_nothing()
    s.wait(0.1).expect("log <- confirmed t1")
    s.log.land().expect("a <- forget t1", "b <- forget t1")


def test_confirmation_never_gives_up(s):
    s.committed("t1", s.a, s.b)
    s.a.acknowledge("t1")
    s.wait(0.5).expect_nothing()
    for pause_s in (1, 2, 4, 8, 16, *[30] * 200):
        s.wait(pause_s).expect("b <- commit t1")
    s.log.prune()
    s.other.outcome("t1").expect("other <- outcome t1: committed")
    s.b.acknowledge("t1")
    s.wait(0.1).expect("log <- confirmed t1")


def test_next_epoch_confirms_what_the_last_one_left(s):
    s.committed("t1", s.a, s.b)
    s.a.acknowledge("t1")
    s.restart()
    s.b.hello(prepared=["t1"]).expect("b <- welcome", "b <- commit t1")
    s.a.hello().expect("a <- welcome", "a <- commit t1")


def test_repeated_acknowledgement_of_a_confirmed_commit_is_told_to_forget(s):
    s.confirmed("t1", s.a)
    s.a.acknowledge("t1").expect("a <- forget t1")


def test_vanished_branch_is_a_heuristic_outcome_that_outlasts_a_restart(s):
    s.committed("t1", s.a)
    s.a.acknowledge("t1", vanished=True).expect("log <- confirmed t1; heuristic t1 at a")
    s.log.land().expect("a <- forget t1")
    s.restart()
    assert s.operator.participant("a").heuristic == [s.id("t1")]


def test_branch_committed_by_hand_after_an_abort_is_a_heuristic_outcome(s):
    s.working("t1", s.a)
    s.client.abort("t1").expect("client <- abort t1: aborted", "a <- abort t1")
    s.a.acknowledge("t1").expect("log <- heuristic t1 at a")
    s.log.land().expect("a <- forget t1")


def test_work_that_cannot_be_undone_is_recorded_and_not_retried(s):
    s.preparing("t1", s.a)
    s.a.left_behind("t1").expect(
        "client <- commit t1: RESOURCE_ERROR (external)",
        "a <- abort t1",
        "log <- heuristic t1 at a; external t1",
    )
    s.log.land().expect("a <- noted t1")


def test_reply_waits_for_a_database_to_apply_the_commit(s):
    db = s.attached("db", shared=True)
    s.deciding("t1", s.a, db)
    s.log.land().expect("a <- commit t1", "db <- commit t1")
    db.acknowledge("t1").expect("client <- commit t1: committed")


def test_reply_waits_for_a_database_only_so_long(s):
    db = s.attached("db", shared=True)
    s.deciding("t1", db)
    s.log.land().expect("db <- commit t1")
    s.wait(1.9).expect("db <- commit t1")
    s.wait(0.2).expect("client <- commit t1: committed")
