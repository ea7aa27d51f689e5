"""Where two mechanisms meet: the fence and pipelined requests, and sagas and reruns."""


def test_stale_begin_is_refused_no_later_than_the_call_behind_it(start):
    # The SDK does not await Begin, and starts afresh only if it hears that refusal first.
    s = start(shared_log=True)
    s.id("t1")
    s.restart()
    s.log.hold_fences()
    s.log.hold_lookups()
    s.client.begin("t1").expect("log <- look up t1")
    s.client.call("t1", "a").expect_nothing()
    s.log.answer().expect("client <- begin t1: STALE_ID", "log <- look up t1")
    s.log.answer().expect("client <- call t1: INTERRUPTED")


def test_outcome_that_the_log_holds_costs_no_write(start):
    s = start(shared_log=True)
    s.committed("t1", s.a)
    s.log.hold_fences()
    s.client.outcome("t1").expect("client <- outcome t1: committed")


def test_rerun_of_a_step_has_a_whole_timeout(s):
    s.saga("a.add", "b.add")
    s.wait(8)
    s.a.vote_no("x1", "NEEDS_SEPARATE_PREPARE").expect(
        "a <- abort x1", "a <- invoke x2 add for s1 step 0"
    )
    s.wait(8).expect_nothing()
    s.a.result("x2").expect("a <- prepare x2")
