"""Branches that a caller opens in its own process, and whose votes come with its commit."""

from types import SimpleNamespace

from tests.unit.coordinator.core.script import Script


def test_one_request_begins_votes_and_commits(s):
    s.client.commit_local("t1", s.a, s.b, begin={}).expect("log <- commit t1 at a b")
    s.log.land().expect("client <- commit t1: committed")
    s.a.acknowledge("t1")
    s.b.acknowledge("t1")
    s.wait(0.1).expect("log <- confirmed t1")
    s.log.land().expect("a <- forget t1", "b <- forget t1")


def test_commit_that_its_caller_never_applies_is_repeated_to_the_branches(s):
    s.client.commit_local("t1", s.a, s.b, begin={}).expect("log <- commit t1 at a b")
    s.log.land().expect("client <- commit t1: committed")
    s.a.acknowledge("t1")
    s.wait(1.1).expect("b <- commit t1")


def test_transaction_that_only_reads_waits_for_no_write(s):
    s.client.commit_local("t1", s.a, readers=[s.a], begin={})
    s.expect("client <- commit t1: committed")


def test_repeat_of_the_request_gets_the_same_answer(s):
    s.client.commit_local("t1", s.a, begin={}).expect("log <- commit t1 at a")
    s.other.commit_local("t1", s.a, begin={}).expect_nothing()
    s.log.land().expect("client <- commit t1: committed", "other <- commit t1: committed")
    s.other.commit_local("t1", s.a, begin={}).expect("other <- commit t1: committed")


def test_id_that_was_answered_aborted_cannot_commit_its_local_votes(s):
    s.other.outcome("t1").expect("other <- outcome t1: aborted")
    s.client.commit_local("t1", s.a, begin={}).expect("client <- commit t1: INTERRUPTED")


def test_id_that_a_participant_was_told_to_abort_cannot_commit(s):
    s.a.inquire("t1").expect("a <- abort t1")
    s.client.commit_local("t1", s.a, begin={}).expect("client <- commit t1: INTERRUPTED")


def test_refused_commit_stays_refused_when_there_is_room_again():
    s = Script(max_open=1)
    s.working("t1")
    s.client.commit_local("t2", s.a, begin={}).expect("client <- commit t2: OVERLOADED")
    s.client.abort("t1").expect("client <- abort t1: aborted")
    s.other.commit_local("t2", s.a, begin={}).expect("other <- commit t2: CALL_REFUSED")


def test_local_branch_counts_against_its_participants_share():
    s = Script(max_open_per_participant=1)
    s.working("t1", s.a)
    s.client.commit_local("t2", s.a, begin={}).expect("client <- commit t2: OVERLOADED")


def test_vote_without_the_attachments_key_counts_for_nobody(s):
    for t, key in (("t1", ""), ("t2", "a"), ("t3", "0" * 32)):
        s.client.commit_local(t, SimpleNamespace(key=key, position=0), begin={})
        s.expect(f"client <- commit {t}: PARTICIPANT_UNAVAILABLE")


def test_vote_from_an_attachment_that_was_replaced_does_not_count(s):
    before = SimpleNamespace(key=s.a.key, position=0)
    s.a.disconnect()
    s.a.hello().expect("a <- welcome")
    s.client.commit_local("t1", s.b, before, begin={})
    s.expect("client <- commit t1: PARTICIPANT_UNAVAILABLE", "b <- abort t1")


def test_position_that_comes_with_a_vote_gives_an_older_copy_away(s):
    s.a.position = 5
    s.client.commit_local("t1", s.a, begin={}).expect(
        "log <- commit t1 at a; a is store-a at position 5"
    )
    s.log.land().expect("client <- commit t1: committed")
    s.a.disconnect()
    s.a.position = 4
    s.a.hello().expect("a <- quarantine")


def test_lost_stream_aborts_a_transaction_that_has_enlisted_a_branch_on_it(s):
    s.client.begin_local("t1").expect("client <- begin t1: begun")
    s.client.enlist("t1", s.a, s.b).expect("client <- enlist t1: enlisted")
    s.a.disconnect().expect("b <- abort t1")


def test_new_replica_leaves_a_siblings_unheard_of_branch_alone():
    s = Script()
    first = s.attached("db", shared=True)
    second = s.process("db", label="second", shared=True)
    second.mark = first.mark
    second.hello(prepared=["t1"]).expect("second <- welcome")
    s.client.commit_local("t1", first, begin={}).expect("log <- commit t1 at db")


def test_restarted_participant_undoes_what_its_caller_never_named(s):
    s.a.disconnect()
    s.a.hello(prepared=["t1"]).expect("a <- welcome", "a <- abort t1")


def test_call_goes_to_the_replica_with_the_local_branch_and_all_are_asked_for_votes():
    s = Script()
    first = s.attached("db", shared=True)
    second = s.process("db", label="second", shared=True)
    second.mark = first.mark
    second.hello().expect("second <- welcome")
    s.client.begin_local("t1").expect("client <- begin t1: begun")
    s.client.enlist("t1", second).expect("client <- enlist t1: enlisted")
    s.client.call("t1", "db").expect("second <- invoke t1 add")
    second.result("t1").expect("client <- call t1: 1")
    s.client.commit_local("t1", second, s.a, voted=False)
    s.expect("second <- prepare t1", "a <- prepare t1")


def test_local_branch_beside_another_replicas_aborts():
    s = Script()
    first = s.attached("db", shared=True)
    s.client.begin_local("t1").expect("client <- begin t1: begun")
    s.client.call("t1", "db").expect("db <- invoke t1 add")
    first.result("t1").expect("client <- call t1: 1")
    second = s.process("db", label="second", shared=True)
    second.mark = first.mark
    second.hello().expect("second <- welcome")
    s.client.enlist("t1", second).expect("client <- enlist t1: INVALID_REQUEST", "db <- abort t1")


def test_votes_cannot_come_with_a_commit_after_work_has_gone_elsewhere(s):
    s.client.begin_local("t1").expect("client <- begin t1: begun")
    s.client.ticket("t1", "one").expect("client <- ticket t1: issued")
    s.client.commit_local("t1", s.a)
    s.expect("client <- commit t1: INVALID_REQUEST", "a <- abort t1")


def test_votes_must_cover_every_branch(s):
    s.client.begin_local("t1").expect("client <- begin t1: begun")
    s.client.enlist("t1", s.b).expect("client <- enlist t1: enlisted")
    s.client.commit_local("t1", s.a)
    s.expect("client <- commit t1: INVALID_REQUEST", "a <- abort t1", "b <- abort t1")


def test_commit_that_does_not_know_the_local_branches_aborts(s):
    s.client.begin_local("t1").expect("client <- begin t1: begun")
    s.other.commit("t1").expect("other <- commit t1: ORPHAN_CALL")


def test_local_write_in_a_read_only_transaction_aborts(s):
    s.client.commit_local("t1", s.a, begin={"context": {"read_only": True}})
    s.expect("client <- commit t1: READ_ONLY_VIOLATED", "a <- abort t1")


def test_deadlock_is_found_when_its_waits_came_before_its_branches(s):
    s.a.waits("t1", behind="t2")
    s.b.waits("t2", behind="t1")
    for t, age in (("t2", 2), ("t1", 1)):
        s.client.begin_local(t, age=age).expect(f"client <- begin {t}: begun")
        s.client.enlist(t, s.a, s.b).expect(f"client <- enlist {t}: enlisted")
    s.wait(0.05).expect("a <- abort t2", "b <- abort t2")


def test_no_that_overtakes_the_caller_does_not_cost_the_stream(s):
    s.client.begin_local("t1").expect("client <- begin t1: begun")
    s.a.vote_no("t1").expect_nothing()


def test_slow_local_prepare_has_the_prepare_timeout():
    s = Script(transaction_timeout_s=1, prepare_timeout_s=3)
    s.client.begin_local("t1").expect("client <- begin t1: begun")
    s.client.enlist("t1", s.a, preparing=True).expect("client <- enlist t1: enlisted")
    s.wait(2.9).expect_nothing()
    s.wait(0.2).expect("a <- abort t1")
    s.client.commit_local("t1", s.a).expect("client <- commit t1: PREPARE_TIMEOUT")


def test_stopping_coordinator_lets_a_block_that_is_under_way_commit(s):
    s.drain()
    s.client.commit_local("t1", s.a, begin={}).expect("log <- commit t1 at a")


def test_calls_carry_no_context_that_their_block_did_not_give(s):
    s.client.begin_local("t1", age=1).expect("client <- begin t1: begun")
    s.client.call("t1", "a").expect("a <- invoke t1 add")
    [invoke] = s.a._invoked[s.id("t1")]
    assert not invoke.HasField("context")
