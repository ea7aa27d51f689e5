"""An operation id commits at most once, and is bound to its request (rule 6)."""


def running(s, t):
    s.client.transact(t, "a.add", operation_id="pay").expect(f"a <- invoke {t} add + prepare")


def committed(s, t):
    running(s, t)
    s.a.vote(t, results=["7"]).expect(f"log <- commit {t} at a as pay")
    s.log.land().expect(f"client <- transact {t}: committed [7]", f"a <- commit {t}")


def test_nothing_runs_until_the_log_shows_no_commit(s):
    s.log.hold_lookups()
    s.client.transact("t1", "a.add", operation_id="pay").expect("log <- look up pay")
    s.log.answer().expect("a <- invoke t1 add + prepare")


def test_repeat_gets_the_stored_result_even_after_a_restart(s):
    committed(s, "t1")
    s.other.transact("t2", "a.add", operation_id="pay")
    s.expect("other <- transact t2: replayed t1 [7]")
    s.restart()
    s.other.transact("t3", "a.add", operation_id="pay")
    s.expect("other <- transact t3: replayed t1 [7]")


def test_duplicate_waits_for_the_first_and_shares_its_commit(s):
    running(s, "t1")
    s.other.transact("t2", "a.add", operation_id="pay").expect_nothing()
    s.a.vote("t1").expect("log <- commit t1 at a as pay")
    s.log.land().expect(
        "client <- transact t1: committed [1]",
        "other <- transact t2: replayed t1 [1]",
        "a <- commit t1",
    )


def test_duplicate_runs_once_the_first_has_aborted(s):
    running(s, "t1")
    s.other.transact("t2", "a.add", operation_id="pay").expect_nothing()
    s.a.vote_no("t1").expect(
        "client <- transact t1: APPLICATION_ERROR", "a <- abort t1", "a <- invoke t2 add + prepare"
    )


def test_duplicate_that_will_not_wait_is_told_in_progress(s):
    running(s, "t1")
    s.other.transact("t2", "a.add", operation_id="pay", no_wait=True)
    s.expect("other <- transact t2: OPERATION_IN_PROGRESS")


def test_another_request_under_the_id_is_a_conflict(s):
    committed(s, "t1")
    s.other.transact("t2", "a.add", operation_id="pay", arguments='{"amount": 2}')
    s.expect("other <- transact t2: OPERATION_ID_CONFLICT")


def test_operation_that_wrote_nothing_is_still_recorded(s):
    s.client.begin("t1", operation_id="pay").expect("client <- begin t1: begun")
    s.client.commit("t1", result_json="7").expect("log <- commit t1 as pay")
    s.log.land().expect("client <- commit t1: committed")
    s.other.begin("t2", operation_id="pay").expect("other <- begin t2: replayed t1 [7]")


def test_operation_is_never_reported_as_aborted(s):
    running(s, "t1")
    s.other.outcome(operation_id="pay").expect("other <- outcome pay: pending")
    s.a.vote_no("t1").expect("client <- transact t1: APPLICATION_ERROR", "a <- abort t1")
    s.other.outcome(operation_id="pay").expect("other <- outcome pay: unknown")
    committed(s, "t2")
    s.other.outcome(operation_id="pay").expect("other <- outcome pay: committed [7]")


def test_rerun_in_two_rounds_keeps_the_operation_id(s):
    s.client.transact("", "a.add", operation_id="pay").expect("a <- invoke x1 add + prepare")
    s.a.vote_no("x1", "NEEDS_SEPARATE_PREPARE").expect("a <- abort x1", "a <- invoke x2 add")
    s.other.transact("t1", "a.add", operation_id="pay").expect_nothing()
    s.a.result("x2").expect("a <- prepare x2")
    s.a.vote("x2").expect("log <- commit x2 at a as pay")
