"""On a shared log an answer waits for the fence, unless it says why it need not (rule 3)."""

import pytest


@pytest.fixture
def s(start):
    return start(shared_log=True)


def test_answer_that_names_no_reason_waits_for_the_fence(s):
    s.working("t1", s.a)
    s.log.hold_fences()
    s.client.outcome("t1").expect("log <- fence")
    s.log.land().expect("client <- outcome t1: pending")


def test_answer_does_not_wait_on_a_log_that_is_not_shared(start):
    s = start()
    s.working("t1", s.a)
    s.log.hold_fences()
    s.client.outcome("t1").expect("client <- outcome t1: pending")


def test_work_in_an_open_transaction_passes_no_fence(s):
    s.log.hold_fences()
    s.working("t1", s.a, s.b)


def test_application_error_waits_also_for_a_caller_who_asks_late(s):
    s.one_shot("t1", s.a)
    s.log.hold_fences()
    s.a.vote_no("t1").expect("a <- abort t1", "log <- fence")
    s.other.commit("t1").expect_nothing()
    s.log.land().expect("client <- transact t1: APPLICATION_ERROR", "log <- fence")
    s.log.land().expect("other <- commit t1: APPLICATION_ERROR")


def test_hello_is_judged_only_after_the_fence(s):
    s.a.disconnect()
    s.log.hold_fences()
    s.a.hello().expect("log <- fence")
    s.log.land().expect("a <- welcome")


def test_hello_of_a_stream_that_ends_before_the_fence_is_dropped(s):
    s.a.disconnect()
    s.log.hold_fences()
    s.a.hello().expect("log <- fence")
    s.a.disconnect()
    s.log.land().expect_nothing()
    s.client.transact("t1", "a.add").expect_nothing()


def test_operator_acts_only_after_the_fence(s):
    s.working("t1", s.a)
    s.log.hold_fences()
    s.operator.abort("t1").expect("log <- fence")
    s.log.land().expect("a <- abort t1", "log <- audit")
    s.log.land().expect("operator <- abort t1: done")
