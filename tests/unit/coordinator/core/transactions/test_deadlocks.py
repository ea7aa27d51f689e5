"""A waiter is aborted only by a real cycle or a timeout (rule 17)."""


def test_youngest_member_of_a_cycle_is_aborted_and_told_the_keys(s):
    s.working("old", s.a)
    s.working("young", s.b)
    s.client.call("young", "a").expect("a <- invoke young add")
    s.client.call("old", "b").expect("b <- invoke old add")
    s.a.waits("young", behind="old", key="alice").expect_nothing()
    s.b.waits("old", behind="young", key="bob").expect(
        "client <- call young: DEADLOCK", "a <- abort young", "b <- abort young"
    )
    failure = s.client.last.failure
    assert "'alice' at a" in failure.message and "'bob' at b" in failure.message
    assert failure.retryable


def test_chain_of_waits_aborts_nobody(s):
    for t in ("t1", "t2", "t3"):
        s.working(t, s.a, s.b)
    s.a.waits("t3", behind="t2").expect_nothing()
    s.b.waits("t2", behind="t1").expect_nothing()
    s.wait(5).expect_nothing()


def test_wait_that_has_ended_closes_no_cycle(s):
    s.working("t1", s.a, s.b)
    s.working("t2", s.a, s.b)
    s.a.waits("t1", behind="t2").expect_nothing()
    s.a.waits_no_more().expect_nothing()
    s.b.waits("t2", behind="t1").expect_nothing()


def test_retry_keeps_its_age_and_wins(s):
    s.one_shot("first", s.a)
    s.a.vote_no("first", "DEADLOCK").expect(
        "client <- transact first: DEADLOCK", "a <- abort first"
    )
    age = s.client.last.failure.age
    s.working("t1", s.a, s.b)
    s.client.transact("retry", "a.add", "b.add", age=age, in_order=True)
    s.expect("a <- invoke retry add")
    s.a.result("retry").expect("b <- invoke retry add")
    s.a.waits("t1", behind="retry").expect_nothing()
    s.b.waits("retry", behind="t1").expect("a <- abort t1", "b <- abort t1")


def test_cycle_of_upgrades_has_a_reason_of_its_own(s):
    s.working("t1", s.a, s.b)
    s.working("t2", s.a, s.b)
    s.a.waits("t1", behind="t2", upgrade=True).expect_nothing()
    s.b.waits("t2", behind="t1", upgrade=True).expect("a <- abort t2", "b <- abort t2")
    s.client.commit("t2").expect("client <- commit t2: LOCK_UPGRADE")


def test_child_that_waits_for_its_parents_lock_is_aborted_for_good(s):
    s.working("t1", s.a)
    s.client.call("t1", "a", "create").expect("a <- invoke x1 create")
    s.a.waits("x1", behind="t1").expect("client <- call t1: DEADLOCK", "a <- abort x1")
    assert not s.client.last.failure.retryable
    s.client.commit("t1").expect("a <- prepare t1")


def test_child_ranks_above_its_parents_last_branch(s):
    s.working("t1", s.a, s.b)
    parents_rank = s.b.last["invoke"].rank
    s.client.call("t1", "b", "create").expect("b <- invoke x1 create")
    assert (parents_rank, s.b.last["invoke"].rank) == (1, 2)


def test_cycle_that_an_early_release_closes_is_broken(s):
    s.one_shot("t1", s.a, s.b)
    s.one_shot("t2", s.a, s.b)
    s.b.waits("t1", behind="t2").expect_nothing()
    s.a.vote("t2", uses=["t1"]).expect_nothing()
    s.wait(0.1).expect("client <- transact t2: DEADLOCK", "a <- abort t2", "b <- abort t2")


def test_one_shot_yields_to_a_younger_block_and_is_rerun_in_the_listed_order(s):
    s.client.transact("", "a.add", "b.add", "a.add")
    s.expect("a <- invoke x1 add add + prepare", "b <- invoke x1 add + prepare")
    s.working("block", s.a, s.b)
    s.a.waits("x1", behind="block").expect_nothing()
    s.b.waits("block", behind="x1").expect("a <- abort x1", "b <- abort x1", "a <- invoke x2 add")
    s.a.result("x2").expect("b <- invoke x2 add")
    s.b.result("x2").expect("a <- invoke x2 add")
    s.a.result("x2").expect("a <- prepare x2", "b <- prepare x2")


def test_victim_can_wait_for_its_winner_and_for_whoever_beats_that(s):
    for t in ("t1", "t2", "t3"):
        s.working(t, s.a, s.b)
    s.a.waits("t3", behind="t2").expect_nothing()
    s.b.waits("t2", behind="t3").expect("a <- abort t3", "b <- abort t3")
    s.client.outcome("t3", after_winner=True).expect_nothing()
    s.a.waits("t2", behind="t1").expect_nothing()
    s.b.waits("t1", behind="t2").expect("a <- abort t2", "b <- abort t2")
    s.client.abort("t1").expect(
        "client <- abort t1: aborted",
        "client <- outcome t3: aborted",
        "a <- abort t1",
        "b <- abort t1",
    )


def test_full_pool_is_in_no_deadlock_while_one_of_its_holders_can_finish(s):
    for t in ("t1", "t2", "t3"):
        s.working(t, s.a, s.b)
    s.a.waits("t1", behind="t2 t3", any_one=True).expect_nothing()
    s.b.waits("t2", behind="t1").expect_nothing()
    s.a.waits("t1", behind="t2", any_one=True).expect("a <- abort t2", "b <- abort t2")
