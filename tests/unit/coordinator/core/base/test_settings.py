"""Past a limit new work is refused at once, and admitted work finishes (rule 20)."""


def test_open_transactions_are_bounded(start):
    s = start(max_open=1)
    s.working("t1", s.a)
    s.other.begin("t2").expect("other <- begin t2: OVERLOADED")
    s.client.commit("t1").expect("a <- prepare t1")
    s.a.vote("t1", read_only=True).expect("client <- commit t1: committed", "a <- commit t1")
    s.other.begin("t3").expect("other <- begin t3: begun")


def test_unconfirmed_commits_count_against_the_limit(start):
    s = start(max_open=1)
    s.committed("t1", s.a)
    s.other.begin("t2").expect("other <- begin t2: OVERLOADED")


def test_slow_participant_fills_only_its_own_share(start):
    s = start(max_open_per_participant=1)
    s.one_shot("t1", s.a)
    s.client.transact("t2", "a.add").expect("client <- transact t2: OVERLOADED")
    s.client.transact("t3", "b.add").expect("b <- invoke t3 add + prepare")


def test_work_for_an_absent_participant_is_bounded_in_number_and_time(start):
    s = start(max_open_per_participant=1)
    s.a.disconnect()
    s.client.transact("t1", "a.add").expect_nothing()
    s.client.transact("t2", "a.add").expect("client <- transact t2: OVERLOADED")
    s.wait(10.1).expect("client <- transact t1: PARTICIPANT_UNAVAILABLE")
    s.a.hello().expect("a <- welcome")


def test_stopping_coordinator_finishes_open_work_and_takes_no_more(s):
    s.working("t1", s.a)
    s.drain()
    s.other.begin("t2").expect("other <- begin t2: NOT_SERVING")
    s.client.commit("t1").expect("a <- prepare t1")
    s.a.vote("t1").expect("log <- commit t1 at a")
