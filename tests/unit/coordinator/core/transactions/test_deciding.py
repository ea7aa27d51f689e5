"""A transaction has one decision, and nobody hears of it early (rules 1, 2 and 3)."""

from txcoord.wire.limits import MAX_VALUE_BYTES


def test_nobody_hears_of_a_commit_before_its_record_is_durable(s):
    s.working("t1", s.a, s.b)
    s.client.commit("t1").expect("a <- prepare t1", "b <- prepare t1")
    s.a.vote("t1").expect_nothing()
    s.b.vote("t1").expect("log <- commit t1 at a b")
    s.other.outcome("t1").expect("other <- outcome t1: pending")
    s.a.inquire("t1").expect_nothing()
    s.log.land().expect("client <- commit t1: committed", "a <- commit t1", "b <- commit t1")


def test_abort_before_the_last_vote_wins_and_is_not_logged(s):
    s.preparing("t1", s.a, s.b)
    s.a.vote("t1").expect_nothing()
    s.other.abort("t1").expect(
        "other <- abort t1: aborted",
        "client <- commit t1: REQUESTED",
        "a <- abort t1",
        "b <- abort t1",
    )
    s.b.vote("t1").expect_nothing()


def test_abort_once_the_write_has_begun_is_too_late(s):
    s.deciding("t1", s.a)
    s.other.abort("t1").expect_nothing()
    s.log.land().expect(
        "client <- commit t1: committed", "other <- abort t1: ALREADY_COMMITTED", "a <- commit t1"
    )


def test_commit_after_the_timeout_is_told_of_the_abort(s):
    s.working("t1", s.a)
    s.wait(9.9).expect_nothing()
    s.wait(0.2).expect("a <- abort t1")
    s.client.commit("t1").expect("client <- commit t1: TRANSACTION_TIMEOUT")


def test_no_timeout_aborts_once_the_write_has_begun(s):
    s.deciding("t1", s.a)
    s.wait(50).expect_nothing()
    s.log.land().expect("client <- commit t1: committed", "a <- commit t1")


def test_repeated_commit_shares_the_one_decision(s):
    s.preparing("t1", s.a)
    s.other.commit("t1").expect_nothing()
    s.a.vote("t1").expect("log <- commit t1 at a")
    s.log.land().expect(
        "client <- commit t1: committed", "other <- commit t1: committed", "a <- commit t1"
    )
    s.client.commit("t1").expect("client <- commit t1: committed")


def test_results_too_large_for_the_reply_abort_before_the_decision(s):
    over_half = f'"{"x" * (MAX_VALUE_BYTES // 2)}"'
    s.one_shot("t1", s.a, s.b)
    s.a.vote("t1", results=[over_half]).expect_nothing()
    s.b.vote("t1", results=[over_half]).expect(
        "client <- transact t1: INVALID_REQUEST", "a <- abort t1", "b <- abort t1"
    )


def test_lost_client_aborts_only_what_it_has_not_asked_to_commit(s):
    s.working("t1", s.a)
    s.preparing("t2", s.b)
    s.client.disconnect().expect("a <- abort t1")
    s.b.vote("t2").expect("log <- commit t2 at b")
    s.log.land().expect("b <- commit t2")


def test_commits_decided_during_a_write_share_the_next(s):
    s.deciding("t1", s.a)
    for t in ("t2", "t3"):
        s.one_shot(t, s.b)
        s.b.vote(t).expect_nothing()
    s.log.land().expect(
        "client <- commit t1: committed", "a <- commit t1", "log <- commit t2 at b; commit t3 at b"
    )
    s.log.land().expect(
        "client <- transact t2: committed [1]",
        "client <- transact t3: committed [1]",
        "b <- commit t2",
        "b <- commit t3",
    )


def test_read_is_answered_only_after_the_fence(start):
    s = start(shared_log=True)
    s.one_shot("t1", s.a)
    s.log.hold_fences()
    s.a.vote("t1", read_only=True).expect("log <- fence")
    s.log.land().expect("client <- transact t1: committed [1]", "a <- commit t1")


def test_application_error_is_answered_only_after_the_fence(start):
    s = start(shared_log=True)
    s.one_shot("t1", s.a)
    s.log.hold_fences()
    s.a.vote_no("t1").expect("a <- abort t1", "log <- fence")
    s.log.land().expect("client <- transact t1: APPLICATION_ERROR")


def test_deposed_leader_never_answers_a_read(start):
    s = start(shared_log=True)
    s.one_shot("t1", s.a)
    s.log.hold_fences()
    s.a.vote("t1", read_only=True).expect("log <- fence")
    # Its fence never passes, however long it waits.
    s.wait(100).expect_nothing()
    s.restart()
    s.client.outcome("t1").expect("client <- outcome t1: aborted")
