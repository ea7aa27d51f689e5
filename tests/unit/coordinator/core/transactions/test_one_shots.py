"""How calls, joins and one-shots reach their branches (rules 1, 6, 9 and 23)."""


def test_join_after_abort_is_refused(s):
    s.working("t1")
    s.client.ticket("t1", "k1").expect("client <- ticket t1: issued")
    s.client.abort("t1").expect("client <- abort t1: aborted")
    s.a.join("t1", "k1").expect("a <- join t1: REQUESTED")


def test_join_during_the_vote_is_refused_and_aborts(s):
    s.preparing("t1", s.a)
    s.b.join("t1").expect(
        "b <- join t1: ORPHAN_CALL", "client <- commit t1: ORPHAN_CALL", "a <- abort t1"
    )


def test_join_once_the_write_has_begun_is_refused_without_claiming_an_abort(s):
    s.deciding("t1", s.a)
    s.b.join("t1").expect("b <- join t1: INVALID_REQUEST")
    s.log.land().expect("client <- commit t1: committed", "a <- commit t1")


def test_ticket_makes_its_holder_a_branch(s):
    s.working("t1")
    s.client.ticket("t1", "k1").expect("client <- ticket t1: issued")
    s.a.join("t1", "k1").expect("a <- join t1: joined")
    s.client.commit("t1").expect("a <- prepare t1")
    s.a.vote("t1", calls=1).expect("log <- commit t1 at a")


def test_commit_with_an_unused_ticket_aborts(s):
    s.working("t1", s.a)
    s.client.ticket("t1", "k1").expect("client <- ticket t1: issued")
    s.client.commit("t1").expect("client <- commit t1: ORPHAN_CALL", "a <- abort t1")


def test_ticket_used_twice_aborts(s):
    s.working("t1")
    s.client.ticket("t1", "k1").expect("client <- ticket t1: issued")
    s.a.join("t1", "k1").expect("a <- join t1: joined")
    s.b.join("t1", "k1").expect("b <- join t1: ORPHAN_CALL", "a <- abort t1")


def test_ticket_that_nobody_issued_disturbs_nothing(s):
    s.working("t1", s.a)
    s.b.join("t1", "k1").expect("b <- join t1: UNKNOWN_TICKET")
    s.client.commit("t1").expect("a <- prepare t1")


def test_call_delivered_twice_runs_once_and_aborts(s):
    s.working("t1")
    s.client.call("t1", "a", call_id="c1").expect("a <- invoke t1 add")
    s.a.result("t1").expect("client <- call t1: 1")
    s.client.call("t1", "a", call_id="c1")
    s.expect("client <- call t1: ORPHAN_CALL", "a <- abort t1")


def test_one_shot_takes_one_round_and_keeps_the_order_of_its_results(s):
    s.client.transact("t1", "a.add", "b.add", "a.undo").expect(
        "a <- invoke t1 add undo + prepare", "b <- invoke t1 add + prepare"
    )
    s.b.vote("t1", results=["2"]).expect_nothing()
    s.a.vote("t1", results=["1", "3"]).expect("log <- commit t1 at a b")
    s.log.land().expect(
        "client <- transact t1: committed [1, 2, 3]", "a <- commit t1", "b <- commit t1"
    )


def test_one_shot_is_sent_to_nobody_until_all_are_attached(s):
    s.b.disconnect()
    s.client.transact("t1", "a.add", "b.add").expect_nothing()
    s.b.hello().expect(
        "b <- welcome", "a <- invoke t1 add + prepare", "b <- invoke t1 add + prepare"
    )


def test_listed_call_cannot_leave_its_transaction(s):
    s.client.transact("t1", "a.create").expect("a <- invoke t1 create + prepare")
    s.client.transact("t2", "a.add", "b.suppress")
    s.expect("client <- transact t2: TRANSACTION_NOT_ALLOWED")


def test_nested_call_reruns_a_one_shot_in_two_rounds(s):
    s.client.transact("", "a.add").expect("a <- invoke x1 add + prepare")
    s.a.vote_no("x1", "NEEDS_SEPARATE_PREPARE").expect("a <- abort x1", "a <- invoke x2 add")
    s.other.call("x2", "b").expect("b <- invoke x2 add")
    s.b.result("x2").expect("other <- call x2: 1")
    s.a.result("x2").expect("a <- prepare x2", "b <- prepare x2")
    s.a.vote("x2").expect_nothing()
    s.b.vote("x2").expect("log <- commit x2 at a b")
    s.log.land().expect("client <- transact: committed x2 [1]", "a <- commit x2", "b <- commit x2")


def test_caller_that_made_the_id_does_the_rerun_itself(s):
    s.one_shot("t1", s.a)
    s.other.call("t1", "b").expect(
        "other <- call t1: ORPHAN_CALL",
        "client <- transact t1: NEEDS_SEPARATE_PREPARE",
        "a <- abort t1",
    )
    s.client.transact("t2", "a.add", separate_prepare=True).expect("a <- invoke t2 add")


def test_branch_whose_prepare_frees_locks_waits_for_its_siblings_work(s):
    c = s.attached("c", prepare_frees_locks=True)
    s.client.transact("t1", "a.add", "c.add").expect("a <- invoke t1 add", "c <- invoke t1 add")
    c.result("t1").expect_nothing()
    s.a.result("t1").expect("a <- prepare t1", "c <- prepare t1")
    # Alone, it has no sibling to wait for.
    s.client.transact("t2", "c.add").expect("c <- invoke t2 add + prepare")


def test_external_call_is_logged_before_it_is_sent_and_is_never_forgotten(s):
    s.working("t1")
    s.client.call("t1", "a", "charge").expect("log <- external t1")
    s.log.land().expect("a <- invoke t1 charge")
    s.a.disconnect().expect("client <- call t1: PARTICIPANT_UNAVAILABLE (external)")
    assert not s.client.last.failure.retryable
    s.restart()
    s.client.outcome("t1").expect("client <- outcome t1: aborted (external)")
