"""A saga that turns back undoes what happened, or may have, and nothing else."""

import hashlib
from uuid import UUID

from coordinator.core.sagas.saga import Saga


def at_second_step(s, first="a.add"):
    s.saga(first, "b.add", "a.add")
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 1")
    s.log.land().expect("a <- commit x1", "b <- invoke x2 add for s1 step 1 + prepare")


def test_committed_steps_are_undone_in_reverse_and_the_failed_one_is_not(s):
    at_second_step(s)
    s.b.vote("x2").expect("log <- commit x2 at b; s1 at step 2")
    s.log.land().expect("b <- commit x2", "a <- invoke x3 add for s1 step 2 + prepare")
    s.a.vote_no("x3").expect("a <- abort x3", "log <- s1 undoing step 1")
    s.log.land().expect("b <- invoke x4 undo for s1 step 1 + prepare")
    s.b.vote("x4").expect("log <- commit x4 at b; s1 undoing step 0")
    s.log.land().expect("b <- commit x4", "a <- invoke x5 undo for s1 step 0 + prepare")
    s.a.vote("x5").expect("log <- commit x5 at a; s1 compensated")


def test_nobody_hears_of_a_sagas_end_before_it_is_durable(s):
    s.saga("a.add")
    s.other.get_saga("s1", wait_ms=5000).expect_nothing()
    s.a.vote_no("x1").expect("a <- abort x1", "log <- s1 compensated")
    s.log.land().expect("other <- get s1: compensated")


def test_compensation_is_retried_until_it_commits_and_is_reported_as_stuck(start):
    s = start(confirmation_retry_limit=1)
    at_second_step(s)
    s.b.vote_no("x2").expect("b <- abort x2", "log <- s1 undoing step 0")
    s.log.land().expect("a <- invoke x3 undo for s1 step 0 + prepare")
    s.a.vote_no("x3").expect("a <- abort x3", "log <- s1 undoing step 0, stuck")
    s.log.land()
    s.client.get_saga("s1").expect("client <- get s1: stuck")
    s.wait(0.15).expect("a <- invoke x4 undo for s1 step 0 + prepare")
    s.a.vote("x4").expect("log <- commit x4 at a; s1 compensated")


def test_deadline_turns_back_a_saga_whose_participant_is_away(s):
    s.b.disconnect()
    s.saga("a.add", "b.add", timeout_ms=500)
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 1")
    s.log.land().expect("a <- commit x1")
    s.wait(0.4).expect_nothing()
    s.wait(0.2).expect("log <- s1 undoing step 0")
    s.log.land().expect("a <- invoke x2 undo for s1 step 0 + prepare")


def test_saga_only_goes_forward_past_a_step_that_cannot_be_undone(s):
    at_second_step(s, first="a.add!")
    s.b.vote_no("x2").expect("b <- abort x2", "log <- s1 at step 1")
    s.log.land()
    s.wait(0.15).expect("b <- invoke x3 add for s1 step 1 + prepare")


def test_external_step_with_no_result_by_the_deadline_is_undone_with_its_key(s):
    s.client.start_saga("a.charge", timeout_ms=500).expect("log <- s1 at step 0")
    s.log.land().expect(
        "client <- start saga: started s1", "log <- external x1; s1 at step 0, uncertain"
    )
    s.log.land().expect("a <- invoke x1 charge for s1 step 0")
    key = s.a.last["invoke"].step.idempotency_key
    s.a.disconnect().expect("log <- s1 at step 0, uncertain")
    s.log.land()
    s.wait(0.6).expect("log <- s1 undoing step 0")
    s.log.land()
    s.a.hello().expect("a <- welcome", "a <- invoke x2 undo for s1 step 0 + prepare")
    assert s.a.last["invoke"].step.undoes_key == key


def test_keys_are_those_that_the_first_release_gave():
    saga = Saga("saga-000000000000-00000000000000000000", [])
    for index in range(50):
        digest = hashlib.sha256(f"{saga.id}/{index}/undo".encode()).digest()
        assert saga.key_of(index, True) == str(UUID(bytes=digest[:16], version=4))
