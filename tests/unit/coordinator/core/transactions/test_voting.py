"""What a commit needs from its branches (rules 8, 9, 10 and 14)."""


def test_one_no_aborts_every_branch(s):
    s.preparing("t1", s.a, s.b)
    s.a.vote("t1").expect_nothing()
    s.b.vote_no("t1", "RESOURCE_ERROR").expect(
        "client <- commit t1: RESOURCE_ERROR", "a <- abort t1", "b <- abort t1"
    )


def test_reader_is_told_the_decision_but_is_not_in_the_record(s):
    s.preparing("t1", s.a, s.b)
    s.a.vote("t1", read_only=True).expect_nothing()
    s.b.vote("t1").expect("log <- commit t1 at b")
    s.log.land().expect("client <- commit t1: committed", "a <- commit t1", "b <- commit t1")


def test_transaction_that_only_read_logs_nothing(s):
    s.preparing("t1", s.a)
    s.a.vote("t1", read_only=True).expect("client <- commit t1: committed", "a <- commit t1")


def test_write_in_a_read_only_transaction_aborts_it(s):
    s.client.transact("t1", "a.add", context={"read_only": True})
    s.expect("a <- invoke t1 add + prepare")
    s.a.vote("t1").expect("client <- transact t1: READ_ONLY_VIOLATED", "a <- abort t1")


def test_failed_call_dooms_the_transaction(s):
    s.working("t1", s.a)
    s.client.call("t1", "b").expect("b <- invoke t1 add")
    s.b.result("t1", failure="APPLICATION_ERROR").expect(
        "client <- call t1: APPLICATION_ERROR", "a <- abort t1", "b <- abort t1"
    )
    s.client.commit("t1").expect("client <- commit t1: APPLICATION_ERROR")


def test_refused_call_dooms_the_transaction(s):
    s.working("t1", s.a)
    s.client.call("t1", "b", "misspelt")
    s.expect("client <- call t1: UNKNOWN_METHOD", "a <- abort t1")
    s.client.commit("t1").expect("client <- commit t1: CALL_REFUSED")


def test_commit_while_a_call_runs_aborts(s):
    s.working("t1")
    s.client.call("t1", "a").expect("a <- invoke t1 add")
    s.client.commit("t1").expect(
        "client <- call t1: ORPHAN_CALL", "client <- commit t1: ORPHAN_CALL", "a <- abort t1"
    )
    s.a.result("t1").expect_nothing()


def test_vote_that_misses_a_call_aborts(s):
    s.working("t1", s.a)
    s.a.join("t1").expect("a <- join t1: joined")
    s.client.commit("t1").expect("a <- prepare t1")
    s.a.vote("t1", calls=1).expect("client <- commit t1: ORPHAN_CALL", "a <- abort t1")


def test_branch_may_abort_by_itself_before_it_votes(s):
    s.working("t1", s.a, s.b)
    s.a.vote_no("t1", "LOCK_TIMEOUT").expect("a <- abort t1", "b <- abort t1")
    s.client.commit("t1").expect("client <- commit t1: LOCK_TIMEOUT")


def test_branch_cannot_take_back_its_vote(s):
    s.deciding("t1", s.a)
    s.a.vote_no("t1").expect("a <- goodbye", "a <- end of stream")
    s.log.land().expect("client <- commit t1: committed")
    s.a.hello(prepared=["t1"]).expect("a <- welcome", "a <- commit t1")


def test_branch_that_voted_is_left_waiting_until_the_decision(s):
    s.preparing("t1", s.a, s.b)
    s.a.vote("t1").expect_nothing()
    s.wait(15).expect_nothing()
    s.a.inquire("t1").expect_nothing()
    s.b.vote("t1").expect("log <- commit t1 at a b")


def test_prepare_that_lands_after_the_abort_is_undone_when_it_asks(s):
    s.preparing("t1", s.a)
    s.wait(19.9).expect_nothing()
    s.wait(0.2).expect("client <- commit t1: PREPARE_TIMEOUT", "a <- abort t1")
    s.a.vote("t1").expect_nothing()
    s.a.inquire("t1").expect("a <- abort t1")
