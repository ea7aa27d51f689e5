"""Waits hold nothing, and signals are durable and arrive once."""

import weakref

import pytest

from tests.support.insides import Insides

DAY_S = 86_400
GO = {"wait": {"signal": "go"}}


def waiting(s, *steps, **fields):
    s.client.start_saga(*steps, **fields).expect("log <- s1 at step 0")
    s.log.land().expect("client <- start saga: started s1")


def test_a_signal_is_answered_once_it_is_durable_and_is_the_waits_result(s):
    waiting(s, GO, "a.add")
    s.client.signal("s1", "go", "7").expect("log <- s1 at step 1")
    s.log.land().expect("client <- signal s1: done", "a <- invoke x1 add for s1 step 1 + prepare")
    assert s.a.last["invoke"].step.results_json == ["7"]


def test_an_early_signal_is_kept_through_a_restart(s):
    s.saga("a.add", GO)
    s.client.signal("s1", "go").expect("log <- s1 at step 0")
    s.log.land().expect("client <- signal s1: done").restart()
    s.a.hello().expect("a <- welcome", "a <- invoke x2 add for s1 step 0 + prepare")
    s.a.vote("x2").expect("log <- commit x2 at a; s1 completed")


def test_a_signal_that_is_repeated_after_a_lost_reply_is_delivered_once(s):
    waiting(s, GO, GO)
    s.client.signal("s1", "go", signal_id="1").expect("log <- s1 at step 1")
    s.other.signal("s1", "go", signal_id="1").expect_nothing()
    s.log.land_unheard().restart()
    s.client.signal("s1", "go", signal_id="1").expect("client <- signal s1: replayed")
    s.client.signal("s1", "go", "2", signal_id="1")
    s.expect("client <- signal s1: OPERATION_ID_CONFLICT")
    s.client.signal("s1", "go", signal_id="2").expect("log <- s1 completed")
    s.log.land().expect("client <- signal s1: done")
    s.client.signal("s1", "go", signal_id="2").expect("client <- signal s1: replayed")
    s.client.signal("s1", "go", signal_id="3").expect("client <- signal s1: SAGA_FINISHED")


def test_nobody_is_told_that_a_saga_has_finished_before_that_is_durable(s):
    waiting(s, GO)
    s.client.signal("s1", "go").expect("log <- s1 completed")
    s.other.cancel("s1").expect_nothing()
    s.log.land().expect("client <- signal s1: done", "other <- cancel s1: SAGA_FINISHED")


def test_nor_is_a_transaction_that_signals_it(s):
    waiting(s, GO)
    s.working("t1", s.a)
    s.other.cancel("s1").expect("log <- s1 compensated")
    s.client.commit("t1", follow_ups={"signals": [{"saga_id": s.id("s1"), "name": "go"}]})
    s.expect("a <- prepare t1")
    s.a.vote("t1").expect_nothing()
    s.log.land()
    s.expect("other <- cancel s1: done", "client <- commit t1: CALL_REFUSED", "a <- abort t1")


def test_deposed_leader_never_tells_a_transaction_that_its_saga_is_unknown(start):
    s = start(shared_log=True)
    s.log.hold_fences()
    signal = {"saga_id": f"saga-{'0' * 12}-{'0' * 20}", "name": "go"}
    s.client.transact("t1", follow_ups={"signals": [signal]}).expect("log <- fence")
    s.log.land().expect("client <- transact t1: SAGA_FINISHED")


def test_a_signal_that_no_wait_of_a_list_could_take_is_refused(s):
    waiting(s, GO)
    s.client.signal("s1", "og").expect("client <- signal s1: INVALID_REQUEST")
    s.client.signal("s1", "go", "{").expect("client <- signal s1: INVALID_REQUEST")


def test_signals_are_bounded(s, monkeypatch):
    monkeypatch.setattr("txcoord.wire.limits.MAX_SIGNALS", 1)
    s.saga("a.add", GO)
    s.client.signal("s1", "go").expect("log <- s1 at step 0")
    s.log.land().expect("client <- signal s1: done")
    s.client.signal("s1", "go").expect("client <- signal s1: INVALID_REQUEST")


def test_a_two_day_wait_is_healthy_and_does_not_use_up_the_default_timeout(s, monkeypatch):
    monkeypatch.setattr("coordinator.core.core.CLOCK_SAVE_S", DAY_S)
    monkeypatch.setattr("coordinator.core.base.history.GENERATION_S", DAY_S)
    waiting(s, GO, "a.add")
    s.wait(2 * DAY_S)
    s.client.get_saga("s1").expect("client <- get s1: running")
    s.client.signal("s1", "go").expect("log <- s1 at step 1")
    s.log.land().expect("client <- signal s1: done", "a <- invoke x1 add for s1 step 1 + prepare")


def test_a_timeout_that_the_caller_chose_counts_waits(s):
    waiting(s, GO, timeout_ms=5000)
    s.wait(5.1).expect("log <- s1 compensated")


def test_a_wait_that_runs_out_turns_a_list_back_and_a_sleep_does_not(s):
    waiting(s, {"wait": {"duration_ms": 1000}}, {"wait": {"signal": "go", "duration_ms": 1000}})
    s.wait(1.1).expect("log <- s1 at step 1")
    s.log.land().restart()
    s.wait(0.9).expect_nothing()
    s.wait(0.2).expect("log <- s1 compensated")
    s.log.land()
    s.client.get_saga("s1").expect("client <- get s1: compensated")
    assert s.client.last.get_saga.saga.cause.reason == "WAIT_TIMEOUT"


def test_a_list_that_cannot_turn_back_is_stuck_and_waits_on(s):
    s.saga("a.add!", {"wait": {"signal": "go", "duration_ms": 1000}})
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 1")
    s.log.land().expect("a <- commit x1")
    s.client.cancel("s1").expect("client <- cancel s1: INVALID_REQUEST")
    s.wait(1.01).expect("a <- commit x1", "log <- s1 at step 1, stuck")
    s.log.land()
    s.client.signal("s1", "go").expect("log <- s1 completed")


def test_a_cancel_that_races_with_a_commit_undoes_that_step_and_is_safe_to_repeat(s):
    s.saga("a.add", "b.add")
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 1")
    s.client.cancel("s1").expect_nothing()
    s.log.land().expect("a <- commit x1", "log <- s1 undoing step 0")
    s.log.land().expect("client <- cancel s1: done", "a <- invoke x2 undo for s1 step 0 + prepare")
    s.client.cancel("s1").expect("client <- cancel s1: done")
    s.client.signal("s1", "go").expect("client <- signal s1: SAGA_FINISHED")


def test_a_signal_that_ends_a_saga_behind_a_commit_is_durable_before_anyone_hears_of_the_end(s):
    s.saga("a.add", GO)
    s.other.get_saga("s1", wait_ms=5000)
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 1")
    s.client.signal("s1", "go").expect_nothing()
    s.log.land().expect("a <- commit x1", "log <- s1 completed")
    s.log.land().expect("client <- signal s1: done", "other <- get s1: completed")


def test_only_an_operator_can_cancel_a_saga_that_a_restore_has_paused(s):
    waiting(s, GO)
    s.restart(restored=True)
    s.client.cancel("s1").expect("client <- cancel s1: INVALID_REQUEST")
    s.operator.cancel("s1").expect("log <- s1 compensated; audit")


@pytest.mark.parametrize("wait", [GO, {"wait": {"signal": "go", "duration_ms": 5000}}])
def test_a_saga_that_waits_is_kept_encoded_also_after_it_was_looked_at(s, wait):
    def is_unpacked():
        saga = weakref.ref(Insides(s.harness._core).sagas.table.unfinished[s.id("s1")])
        return saga() is not None

    waiting(s, wait, "a.add")
    assert not is_unpacked()
    s.other.get_saga("s1", wait_ms=100)
    s.wait(0.2).expect("other <- get s1: running")
    assert not is_unpacked()
    s.other.get_saga("s1", wait_ms=1000)
    s.client.signal("s1", "go").expect("log <- s1 at step 1")
    s.log.land().expect("client <- signal s1: done", "a <- invoke x1 add for s1 step 1 + prepare")
    s.a.vote("x1").expect("log <- commit x1 at a; s1 completed")
    s.log.land().expect("a <- commit x1", "other <- get s1: completed")


def test_a_step_sees_the_writes_of_a_transaction_that_signalled_while_an_earlier_one_ran(s):
    c = s.attached("c", shared=True)
    s.saga("a.add", GO, "b.add")
    s.one_shot("t1", c)
    c.vote("t1", follow_ups={"signals": [{"saga_id": s.id("s1"), "name": "go"}]})
    s.expect("log <- commit t1 at c; s1 at step 0")
    s.log.land().expect("c <- commit t1")
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 2")
    s.log.land().expect("a <- commit x1")
    c.acknowledge("t1").expect(
        "client <- transact t1: committed [1]", "b <- invoke x2 add for s1 step 2 + prepare"
    )
