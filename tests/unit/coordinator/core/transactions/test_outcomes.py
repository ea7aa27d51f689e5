"""What is said of an id that is not open (rules 2, 3, 4, 5 and 19)."""


def test_answering_aborted_bars_the_id(s):
    s.other.outcome("t1").expect("other <- outcome t1: aborted")
    s.client.transact("t1", "a.add").expect("client <- transact t1: INTERRUPTED")


def test_abort_that_overtakes_its_begin_bars_the_id(s):
    s.other.abort("t1").expect("other <- abort t1: aborted")
    s.client.begin("t1").expect("client <- begin t1: INTERRUPTED")


def test_id_with_an_old_stamp_cannot_start(s):
    s.id("t1")
    s.wait(61)
    s.client.transact("t1", "a.add").expect("client <- transact t1: STALE_ID")


def test_id_from_an_earlier_epoch_cannot_start(s):
    s.id("t1")
    s.restart()
    s.client.begin("t1").expect("client <- begin t1: STALE_ID")


def test_id_that_committed_cannot_start_again(s):
    s.committed("t1", s.a)
    s.other.begin("t1").expect("other <- begin t1: OUTCOME_UNKNOWN")


def test_write_that_was_lost_in_a_crash_is_an_abort(s):
    s.deciding("t1", s.a)
    s.restart()
    s.client.outcome("t1").expect("client <- outcome t1: aborted")
    s.a.hello(prepared=["t1"]).expect("a <- welcome", "a <- abort t1")


def test_write_that_landed_unheard_is_a_commit(s):
    s.deciding("t1", s.a)
    s.log.land_unheard()
    s.restart()
    s.client.outcome("t1").expect("client <- outcome t1: committed")
    s.a.hello(prepared=["t1"]).expect("a <- welcome", "a <- commit t1")


def test_missing_history_is_not_an_abort(s):
    backup = s.log.copy()
    s.committed("t1", s.a)
    s.restart(backup, restored=True)
    s.client.outcome("t1").expect("client <- outcome t1: unknown")
    s.client.abort("t1").expect("client <- abort t1: OUTCOME_UNKNOWN")
    s.a.hello(prepared=["t1"]).expect("a <- welcome")
    assert s.operator.participant("a").in_doubt == [s.id("t1")]


def test_id_from_another_log_is_unknown(s):
    s.committed("t1", s.a)
    s.restart(s.log.empty())
    s.client.outcome("t1").expect("client <- outcome t1: unknown")


def test_absent_id_is_unknown_below_the_watermark_and_aborted_above_it(start):
    s = start(retention_s=100)
    s.confirmed("t1", s.a)
    s.id("t2")
    s.wait(99)
    s.log.prune()
    s.client.outcome("t1").expect("client <- outcome t1: committed")
    s.wait(2)
    s.log.prune()
    s.client.outcome("t1").expect("client <- outcome t1: unknown")
    s.client.outcome("t2").expect("client <- outcome t2: aborted")


def test_retention_counts_only_the_time_in_which_a_coordinator_ran(start):
    s = start(retention_s=100)
    s.confirmed("t1", s.a)
    s.wait(61)
    s.restart(clock_s=1e6)
    s.log.prune()
    s.client.outcome("t1").expect("client <- outcome t1: committed")
    s.wait(41)
    s.log.prune()
    s.client.outcome("t1").expect("client <- outcome t1: unknown")
