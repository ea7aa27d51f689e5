"""A saga goes forward one transaction at a time, and each step happens once."""

import weakref

from tests.support.insides import Insides


def test_each_step_advances_the_saga_in_its_own_commit_record(s):
    s.client.start_saga("a.add", "b.add").expect("log <- s1 at step 0")
    s.log.land().expect(
        "client <- start saga: started s1", "a <- invoke x1 add for s1 step 0 + prepare"
    )
    s.other.get_saga("s1", wait_ms=5000).expect_nothing()
    s.a.vote("x1", results=["7"]).expect("log <- commit x1 at a; s1 at step 1")
    s.log.land().expect("a <- commit x1", "b <- invoke x2 add for s1 step 1 + prepare")
    assert s.b.last["invoke"].step.results_json == ["7"]
    s.b.vote("x2").expect("log <- commit x2 at b; s1 completed")
    s.log.land().expect("b <- commit x2", "other <- get s1: completed")


def test_step_whose_record_landed_unheard_is_not_run_again(s):
    s.saga("a.add", "b.add")
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 1")
    s.log.land_unheard()
    s.restart()
    s.a.hello(prepared=["x1"]).expect("a <- welcome", "a <- commit x1")
    s.b.hello().expect("b <- welcome")
    s.a.acknowledge("x1").expect("b <- invoke x2 add for s1 step 1 + prepare")


def test_step_whose_record_was_lost_is_undone_and_run_again(s):
    s.saga("a.add", "b.add")
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 1")
    s.restart()
    s.a.hello(prepared=["x1"]).expect(
        "a <- welcome", "a <- invoke x2 add for s1 step 0 + prepare", "a <- abort x1"
    )


def test_retryable_abort_repeats_the_step_after_a_pause_with_the_same_key(s):
    s.saga("a.add")
    key = s.a.last["invoke"].step.idempotency_key
    s.a.vote_no("x1", "DEADLOCK").expect("a <- abort x1", "log <- s1 at step 0")
    s.log.land().expect_nothing()
    s.wait(0.15).expect("a <- invoke x2 add for s1 step 0 + prepare")
    assert s.a.last["invoke"].step.idempotency_key == key


def test_step_that_makes_a_nested_call_is_rerun_in_two_rounds(s):
    s.saga("a.add")
    s.a.vote_no("x1", "NEEDS_SEPARATE_PREPARE")
    s.expect("a <- abort x1", "a <- invoke x2 add for s1 step 0")
    s.a.result("x2").expect("a <- prepare x2")
    s.a.vote("x2").expect("log <- commit x2 at a; s1 completed")


def test_operation_id_starts_one_saga(s):
    s.client.start_saga("a.add", operation_id="order").expect("log <- s1 at step 0")
    s.other.start_saga("a.add", operation_id="order").expect_nothing()
    s.log.land().expect(
        "client <- start saga: started s1",
        "other <- start saga: replayed s1",
        "a <- invoke x1 add for s1 step 0 + prepare",
    )
    s.other.start_saga("b.add", operation_id="order")
    s.expect("other <- start saga: OPERATION_ID_CONFLICT")


def test_step_that_would_leave_its_transaction_is_refused_at_the_start(s):
    s.client.start_saga("a.add", "b.suppress")
    s.expect("client <- start saga: TRANSACTION_NOT_ALLOWED")


def test_unfinished_sagas_are_bounded(start):
    s = start(max_sagas=1)
    s.saga("a.add")
    s.other.start_saga("b.add").expect("other <- start saga: OVERLOADED")


def test_step_that_makes_a_nested_call_is_rerun_and_the_next_goes_in_two_rounds(s):
    s.saga("a.add", "a.add")
    s.a.vote_no("x1", "NEEDS_SEPARATE_PREPARE").expect(
        "a <- abort x1", "a <- invoke x2 add for s1 step 0"
    )
    s.a.result("x2").expect("a <- prepare x2")
    s.a.vote("x2").expect("log <- commit x2 at a; s1 at step 1")
    s.log.land().expect("a <- commit x2", "a <- invoke x3 add for s1 step 1")


def test_a_saga_behind_a_backlog_is_kept_encoded_and_runs_in_its_turn(start):
    s = start(max_open_per_participant=2)
    s.a.disconnect()
    for name in ("s1", "s2"):
        s.client.start_saga("a.add").expect(f"log <- {name} at step 0")
        s.log.land().expect(f"client <- start saga: started {name}")
    saga = weakref.ref(Insides(s.harness._core).sagas.table.unfinished[s.id("s2")])
    assert saga() is None
    s.a.hello().expect("a <- welcome", "a <- invoke x1 add for s1 step 0 + prepare")
    s.a.vote("x1", read_only=True).expect("log <- commit x1; s1 completed")
    s.log.land().expect("a <- commit x1", "a <- invoke x2 add for s2 step 0 + prepare")
