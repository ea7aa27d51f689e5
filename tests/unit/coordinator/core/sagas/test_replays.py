"""A function says what its saga does next, and other code parks a saga (rule 25)."""

import gc

import pytest

from coordinator.core.sagas import stored

FLOW = {"participant": "a", "method": "flow"}
RAISED = {"message": "no"}


def started(s, **fields):
    s.client.start_saga(function=FLOW, **fields).expect("log <- s1 at step 0")
    s.log.land().expect("client <- start saga: started s1", "a <- replay s1 after 0")


def asks(s, step, x, index):
    s.a.replayed(step)
    s.expect(f"log <- s1 at step {index}", f"b <- invoke {x} add for s1 step {index} + prepare")
    s.log.land()


def commits(s, x, index):
    s.b.vote(x, read_only=True).expect(f"log <- commit {x}; s1 at step {index + 1}")
    s.log.land().expect(f"b <- commit {x}", f"a <- replay s1 after {index + 1}")


def test_a_function_gets_each_outcome_and_may_go_on_after_a_failure(s):
    started(s)
    asks(s, "b.add", "x1", 0)
    commits(s, "x1", 0)
    asks(s, "b.add", "x2", 1)
    s.b.vote_no("x2").expect("b <- abort x2", "log <- s1 at step 2")
    s.log.land().expect("a <- replay s1 after 2")
    first, second = s.a.last["replay"].history
    assert (first.result_json, second.error.reason) == ("1", "APPLICATION_ERROR")
    s.other.get_saga("s1", wait_ms=5000)
    s.a.replayed(result_json="9").expect("log <- s1 completed")
    s.log.land().expect("other <- get s1: completed")
    assert s.other.last.get_saga.saga.result_json == "9"


def test_a_function_that_raises_turns_back_with_the_declared_compensation(s):
    started(s)
    s.a.replayed({"participant": "b", "method": "paired", "as_declared": True})
    s.expect("log <- s1 at step 0", "b <- invoke x1 paired for s1 step 0 + prepare")
    s.log.land()
    commits(s, "x1", 0)
    s.a.replayed(raised=RAISED).expect("log <- s1 undoing step 0")
    s.log.land().expect("b <- invoke x2 undo for s1 step 0 + prepare")


def test_a_function_that_gives_up_where_it_cannot_turn_back_has_its_failed_step_retried(s):
    started(s)
    asks(s, "b.add!", "x1", 0)
    commits(s, "x1", 0)
    asks(s, "b.add", "x2", 1)
    s.b.vote_no("x2").expect("b <- abort x2", "log <- s1 at step 2")
    s.log.land().expect("a <- replay s1 after 2")
    s.a.replayed(raised=RAISED).expect("log <- s1 at step 1")
    s.log.land()
    s.wait(0.15).expect("b <- invoke x3 add for s1 step 1 + prepare")


def test_a_function_that_does_not_answer_is_asked_again_and_a_late_answer_is_ignored(s):
    started(s)
    s.wait(10.01).expect("log <- s1 at step 0")
    s.a.replayed(result_json="1").expect_nothing()
    s.log.land()
    s.wait(0.15).expect("a <- replay s1 after 0")


def test_a_cancel_does_not_wait_for_the_function(s):
    started(s)
    s.client.cancel("s1").expect("log <- s1 compensated")
    s.a.replayed("b.add").expect_nothing()


@pytest.mark.parametrize(
    "answer",
    [
        {"departure": {"step": 0, "message": "It asked for another."}},
        {"result_json": "{"},
        {},
    ],
)
def test_a_function_that_departs_or_talks_nonsense_parks_its_saga(s, answer):
    started(s)
    s.a.replayed(**answer).expect("log <- s1 at step 0, parked")
    s.log.land()
    s.client.get_saga("s1").expect("client <- get s1: stuck")
    report = s.client.last.get_saga.saga
    assert report.parked
    assert "Parked at step 0" in report.next.obstacle


def test_a_function_past_the_limit_of_steps_is_parked(s, monkeypatch):
    monkeypatch.setattr("txcoord.wire.limits.MAX_FUNCTION_STEPS", 1)
    started(s)
    s.a.replayed("b.add", "&b.add").expect("log <- s1 at step 0, parked")


@pytest.mark.parametrize(
    "failure", ["UNKNOWN_METHOD", "INVALID_REQUEST misfit", "INVALID_REQUEST declined"]
)
def test_a_step_that_meets_other_code_parks_its_saga(s, failure):
    s.saga("a.add")
    s.a.vote_no("x1", failure).expect("a <- abort x1", "log <- s1 at step 0, parked")


def test_a_parked_saga_outlasts_its_deadline_and_goes_on_when_the_code_is_back(s):
    s.saga("a.add", "b.add", timeout_ms=50)
    s.b.disconnect()
    s.b.hello(lacking=["add"]).expect("b <- welcome")
    s.a.vote("x1", read_only=True).expect("log <- commit x1; s1 at step 1")
    s.log.land().expect("a <- commit x1", "log <- s1 at step 1, parked")
    s.log.land()
    s.b.disconnect()
    s.wait(0.08).expect_nothing()
    s.b.hello().expect("b <- welcome", "b <- invoke x2 add for s1 step 1 + prepare")
    s.b.vote_no("x2", "DEADLOCK").expect("b <- abort x2", "log <- s1 at step 1")
    s.log.land()
    s.wait(0.04).expect_nothing()
    s.wait(0.03).expect("log <- s1 undoing step 0")


def test_a_parked_saga_that_leaves_while_another_waits_keeps_no_place_at_its_participant(start):
    s = start(max_open_per_participant=2)
    s.saga("a.add")
    s.a.vote_no("x1", "UNKNOWN_METHOD").expect("a <- abort x1", "log <- s1 at step 0, parked")
    s.log.land()
    s.client.start_saga("a.add").expect("log <- s2 at step 0")
    s.log.land().expect(
        "client <- start saga: started s2", "a <- invoke x2 add for s2 step 0 + prepare"
    )
    s.client.start_saga("a.add").expect("log <- s3 at step 0")
    s.log.land().expect("client <- start saga: started s3")
    s.client.cancel("s1").expect("log <- s1 compensated")
    s.log.land().expect("client <- cancel s1: done")
    s.a.vote_no("x2", "DEADLOCK").expect(
        "a <- abort x2", "log <- s2 at step 0", "a <- invoke x3 add for s3 step 0 + prepare"
    )
    s.client.transact("t1", "a.add").expect("a <- invoke t1 add + prepare")


def test_a_long_saga_writes_only_what_changed_and_is_whole_after_a_restart(s, monkeypatch):
    step = {"participant": "b", "method": "add", "compensate": "undo"}
    step["arguments_json"] = f'{{"text": "{"x" * 500}"}}'
    sizes, write = [], s.log.data.write

    def measured(w):
        sizes.append(sum(len(entry.body) for entry in w.entries.values()))
        write(w)

    monkeypatch.setattr(s.log.data, "write", measured)
    started(s)
    for index in range(60):
        asks(s, step, f"x{index + 1}", index)
        commits(s, f"x{index + 1}", index)
    assert max(sizes[20:]) < 1000
    s.client.signal("s1", "go", "5").expect("log <- s1 at step 60")
    s.log.land().expect("client <- signal s1: done")
    before = s.a.last["replay"].history
    s.restart()
    s.a.hello().expect("a <- welcome", "a <- replay s1 after 60")
    assert s.a.last["replay"].history == before
    s.a.replayed({"wait": {"signal": "go"}})
    s.expect("log <- s1 at step 61", "a <- replay s1 after 61")
    s.log.land()
    s.client.get_saga("s1").expect("client <- get s1: running")
    assert s.client.last.get_saga.saga.results_json[-1] == "5"
    s.a.replayed(result_json="1").expect("log <- s1 completed")
    s.log.land()
    pieces = [entry for entry in s.log.data.entries.values() if entry.kind == stored.PIECE]
    assert pieces
    assert all(entry.expires_ms is not None for entry in pieces)
    s.client.get_saga("s1").expect("client <- get s1: completed")
    assert len(s.client.last.get_saga.saga.steps) == 61


def test_a_function_and_an_enqueued_call_leave_no_cycle_for_the_collector(s):
    call = {"participant": "a", "method": "add", "order_key": "k"}
    gc.collect()
    gc.disable()
    try:
        started(s, operation_id="order")
        asks(s, "b.add", "x1", 0)
        commits(s, "x1", 0)
        s.a.replayed(result_json="1").expect("log <- s1 completed")
        s.log.land()
        s.client.transact("t1", follow_ups={"calls": [call]})
        s.expect("log <- commit t1; s2 enqueued")
        s.log.land().expect(
            "client <- transact t1: committed", "a <- invoke x2 add for s2 step 0 + prepare"
        )
        s.a.vote("x2").expect("log <- commit x2 at a; s2 delivered")
        s.log.land().expect("a <- commit x2", "log <- s2 gone")
        assert gc.collect() == 0
    finally:
        gc.enable()
