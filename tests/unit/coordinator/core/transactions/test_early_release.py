"""A one-shot that passed another's locks is decided after it (rule 18)."""

import pytest


@pytest.fixture(autouse=True)
def t1_holds_a_and_waits_for_b(s):
    s.one_shot("t1", s.a, s.b)
    s.a.vote("t1").expect_nothing()
    s.one_shot("t2", s.a)


T1_COMMITS = ("client <- transact t1: committed [1, 1]", "a <- commit t1", "b <- commit t1")
T1_ABORTS = ("client <- transact t1: APPLICATION_ERROR", "a <- abort t1", "b <- abort t1")


def test_dependent_is_logged_after_its_predecessor(s):
    s.a.vote("t2", uses=["t1"]).expect_nothing()
    s.b.vote("t1").expect("log <- commit t1 at a b; commit t2 at a")
    s.log.land().expect(*T1_COMMITS, "client <- transact t2: committed [1]", "a <- commit t2")


def test_abort_cascades_to_all_who_used_its_writes(s):
    s.a.vote("t2", uses=["t1"]).expect_nothing()
    s.one_shot("t3", s.a)
    s.a.vote("t3", uses=["t2"]).expect_nothing()
    s.b.vote_no("t1").expect(
        *T1_ABORTS,
        "client <- transact t2: CASCADE",
        "a <- abort t2",
        "client <- transact t3: CASCADE",
        "a <- abort t3",
    )


def test_dependent_that_passed_only_read_locks_outlives_an_abort(s):
    s.a.vote("t2", follows=["t1"]).expect_nothing()
    s.b.vote_no("t1").expect(*T1_ABORTS, "log <- commit t2 at a")


def test_vote_that_used_the_writes_of_an_aborted_transaction_aborts(s):
    s.b.vote_no("t1").expect(*T1_ABORTS)
    s.a.vote("t2", uses=["t1"]).expect("client <- transact t2: CASCADE", "a <- abort t2")


def test_reader_is_answered_once_what_it_read_is_durable(s):
    s.a.vote("t2", read_only=True, uses=["t1"]).expect_nothing()
    s.b.vote("t1").expect("log <- commit t1 at a b")
    s.log.land().expect(*T1_COMMITS, "client <- transact t2: committed [1]", "a <- commit t2")


def test_reader_that_votes_during_its_predecessors_write_still_waits(s):
    s.b.vote("t1").expect("log <- commit t1 at a b")
    s.a.vote("t2", read_only=True, uses=["t1"]).expect_nothing()
    s.log.land().expect(*T1_COMMITS, "client <- transact t2: committed [1]", "a <- commit t2")


def test_error_is_held_until_the_data_behind_it_is_durable(s):
    s.a.vote_no("t2", uses=["t1"]).expect("a <- abort t2")
    s.b.vote("t1").expect("log <- commit t1 at a b")
    s.log.land().expect("a <- abort t2", *T1_COMMITS, "client <- transact t2: APPLICATION_ERROR")


def test_error_that_rests_on_aborted_data_is_never_told(s):
    s.a.vote_no("t2", uses=["t1"]).expect("a <- abort t2")
    s.b.vote_no("t1").expect(*T1_ABORTS, "client <- transact t2: CASCADE", "a <- abort t2")


def test_only_a_younger_one_shot_may_pass(s):
    s.one_shot("t3", s.a)
    s.a.vote("t2", uses=["t3"]).expect(
        *(f"client <- transact {t}: PARTICIPANT_UNAVAILABLE" for t in ("t1", "t2", "t3")),
        "b <- abort t1",
        "a <- goodbye",
        "a <- end of stream",
    )


def test_child_may_not_pass_locks(s):
    assert s.a.last["invoke"].may_follow
    s.client.transact("t3", "a.add", context={"parent_id": s.id("t1")})
    s.expect("a <- invoke t3 add + prepare")
    assert not s.a.last["invoke"].may_follow


TO_C = {"calls": [{"participant": "c", "method": "add"}]}


def test_abort_cascades_to_a_dependent_whose_check_ends_in_the_same_batch(start):
    s = start()
    c = s.attached("c", checks=True)
    s.one_shot("t1", s.a, c)
    s.a.vote("t1").expect_nothing()
    s.one_shot("t2", s.a)
    s.a.vote("t2", uses=["t1"], follow_ups=TO_C).expect("c <- check")
    with c.in_one_batch():
        c.vote_no("t1")
        c.checked()
    s.expect(
        "client <- transact t1: APPLICATION_ERROR",
        "a <- abort t1",
        "c <- abort t1",
        "client <- transact t2: CASCADE",
        "a <- abort t2",
    )


@pytest.mark.parametrize(
    ("call", "reason"),
    [({"method": "nope"}, "UNKNOWN_METHOD"), ({"order_key": "\n"}, "INVALID_REQUEST")],
)
def test_bad_follow_up_of_a_dependent_is_reported_once_what_it_used_is_durable(s, call, reason):
    follow_ups = {"calls": [{"participant": "b", "method": "add"} | call]}
    s.a.vote("t2", uses=["t1"], follow_ups=follow_ups).expect("a <- abort t2")
    s.b.vote("t1").expect("log <- commit t1 at a b")
    s.log.land().expect(f"client <- transact t2: {reason}", "a <- abort t2", *T1_COMMITS)


def test_so_is_a_refusal_of_its_commit(s):
    signal = {"saga_id": f"saga-{'0' * 12}-{'0' * 20}", "name": "go", "signal_id": "1"}
    s.a.vote("t2", uses=["t1"], follow_ups={"signals": [signal]}).expect_nothing()
    s.b.vote("t1").expect("log <- commit t1 at a b", "a <- abort t2")
    s.log.land().expect("client <- transact t2: SAGA_FINISHED", "a <- abort t2", *T1_COMMITS)
