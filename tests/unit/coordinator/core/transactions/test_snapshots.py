"""Rule 26. The participants c and d take snapshots, and a and b do not."""

import pytest

from coordinator.core.base.settings import MAX_UNCUT_SNAPSHOTS


def with_databases(s):
    s.c, s.d = (s.attached(name, snapshots=True) for name in "cd")
    return s


@pytest.fixture
def s(start):
    return with_databases(start())


def opening(s, name="r"):
    """Goes on until only the answer of d is missing."""
    s.other.snapshot(name, "d", "c").expect(f"c <- open {name}")
    s.c.opened(name).expect(f"d <- open {name}")


def taking(s, name="r"):
    opening(s, name)
    s.d.opened(name).expect(f"c <- take {name}", f"d <- take {name}")


def taken(s, name="r"):
    taking(s, name)
    s.c.taken(name)
    s.d.taken(name).expect(f"other <- snapshot {name}: taken")


def failed(reason, name="r"):
    return f"other <- snapshot {name}: {reason}", f"c <- abort {name}", f"d <- abort {name}"


def test_snapshot_is_read_and_ended_like_a_read_only_transaction(s):
    taken(s)
    s.other.call("r", "c").expect("c <- invoke r add")
    assert s.c.last["invoke"].context.read_only
    s.c.result("r").expect("other <- call r: 1")
    s.other.commit("r").expect("c <- prepare r", "d <- prepare r")
    s.c.vote("r", read_only=True)
    s.d.vote("r", read_only=True)
    s.expect("other <- commit r: committed", "c <- commit r", "d <- commit r")


def test_nothing_is_held_while_connections_are_got(s):
    opening(s)
    s.deciding("t1", s.c, s.d)


def test_commit_with_one_listed_writer_waits_until_every_snapshot_is_taken(s):
    s.preparing("t1", s.a, s.c)
    taking(s)
    s.a.vote("t1")
    s.c.vote("t1").expect_nothing()
    s.c.taken("r").expect_nothing()
    s.d.taken("r").expect("other <- snapshot r: taken", "log <- commit t1 at a c")


def test_commit_that_only_read_the_listed_participants_is_not_held(s):
    s.preparing("t1", s.a, s.c)
    taking(s)
    s.c.vote("t1", read_only=True)
    s.a.vote("t1").expect("log <- commit t1 at a")


def test_held_commit_can_still_abort(s):
    taking(s)
    s.client.commit_local("t1", s.c, begin={}).expect_nothing()
    s.client.abort("t1")
    s.expect("client <- abort t1: aborted", "client <- commit t1: REQUESTED", "c <- abort t1")
    s.c.taken("r")
    s.d.taken("r").expect("other <- snapshot r: taken")


def test_dependent_of_a_held_commit_is_decided_after_it(s):
    taking(s)
    s.one_shot("t1", s.a, s.c)
    s.one_shot("t2", s.a)
    s.a.vote("t1")
    s.c.vote("t1")
    s.a.vote("t2", uses=["t1"]).expect_nothing()
    s.c.taken("r")
    s.d.taken("r").expect("other <- snapshot r: taken", "log <- commit t1 at a c; commit t2 at a")


def test_step_of_a_saga_is_held_too(s):
    s.saga("c.add")
    taking(s)
    s.c.vote("x1").expect_nothing()
    s.c.taken("r")
    s.d.taken("r").expect("other <- snapshot r: taken", "log <- commit x1 at c; s1 completed")


def test_snapshot_waits_for_the_acknowledgements_of_listed_participants_only(s):
    s.committed("t1", s.a, s.c, s.d)
    s.c.acknowledge("t1")
    opening(s)
    s.d.opened("r").expect("d <- hurry t1")
    s.d.acknowledge("t1").expect("c <- take r", "d <- take r")


def test_snapshot_waits_for_a_commit_whose_record_is_being_written(s):
    s.client.commit_local("t1", s.c, s.d, begin={}).expect("log <- commit t1 at c d")
    opening(s)
    s.d.opened("r").expect("c <- hurry t1", "d <- hurry t1")
    s.log.land().expect("client <- commit t1: committed")
    s.c.acknowledge("t1").expect_nothing()
    s.d.acknowledge("t1").expect("c <- take r", "d <- take r")


def test_snapshot_waits_for_a_commit_of_an_earlier_epoch(s):
    s.committed("t1", s.d)
    s.restart()
    s.c.hello().expect("c <- welcome")
    s.d.hello(prepared=["t1"]).expect("d <- welcome", "d <- commit t1")
    opening(s)
    s.d.opened("r", prepared=["t1"]).expect("d <- hurry t1")
    s.d.acknowledge("t1").expect("c <- take r", "d <- take r")


def test_hold_ends_at_its_deadline_and_a_late_snapshot_is_void(s):
    taking(s)
    s.c.taken("r")
    s.client.commit_local("t1", s.c, s.d, begin={})
    s.wait(0.24).expect_nothing()
    s.wait(0.02).expect(*failed("SNAPSHOT_TIMEOUT"), "log <- commit t1 at c d")
    assert '"d" had yet to take the snapshot' in s.other.last.failure.message
    s.d.taken("r").expect_nothing()


def test_slow_acknowledgement_is_named(s):
    s.committed("t1", s.d)
    opening(s)
    s.d.opened("r").expect("d <- hurry t1")
    s.wait(0.3).expect(*failed("SNAPSHOT_TIMEOUT"))
    assert '"d" had yet to apply commit' in s.other.last.failure.message


def test_nothing_is_held_for_a_participant_that_is_far_behind(s):
    s.committed("t1", s.d)
    s.wait(0.3)
    opening(s)
    s.d.opened("r").expect_nothing()
    s.client.commit_local("t2", s.a, s.c, begin={}).expect("log <- commit t2 at a c")
    s.d.acknowledge("t1").expect("c <- hurry t2")


@pytest.mark.parametrize("ending", ["caller", "stream", "refusal"])
def test_hold_ends_with_its_snapshot(s, ending):
    taking(s)
    s.client.commit_local("t1", s.c, begin={})
    if ending == "caller":
        s.other.disconnect().expect(*failed("")[1:], "log <- commit t1 at c")
    elif ending == "stream":
        s.d.disconnect().expect(*failed("PARTICIPANT_UNAVAILABLE")[:2], "log <- commit t1 at c")
    else:
        s.d.vote_no("r", "RESOURCE_ERROR")
        s.expect(*failed("RESOURCE_ERROR"), "log <- commit t1 at c")


def test_participant_that_stays_away_is_named_and_holds_nothing(s):
    s.d.disconnect()
    s.other.snapshot("r", "c", "d").expect("c <- open r")
    s.c.opened("r").expect_nothing()
    s.wait(10.1).expect(*failed("PARTICIPANT_UNAVAILABLE")[:2])
    assert s.other.last.failure.message == 'Participant "d" is not attached.'


def test_snapshot_is_answered_only_past_the_fence_and_commits_do_not_wait_for_that(start):
    s = with_databases(start(shared_log=True))
    taking(s)
    s.log.hold_fences()
    s.c.taken("r")
    s.d.taken("r").expect("log <- fence")
    s.client.commit_local("t1", s.c, begin={})
    s.log.land().expect("other <- snapshot r: taken", "log <- commit t1 at c")


def test_branch_whose_history_is_missing_fails_the_snapshot_before_any_look_up(s):
    s.preparing("t1", s.d)
    s.restart(restored=True)
    s.c.hello().expect("c <- welcome")
    s.log.hold_lookups()
    s.d.hello(prepared=["t1"]).expect("d <- welcome", "log <- look up t1")
    opening(s)
    s.d.opened("r", prepared=["t1"]).expect(*failed("PARTICIPANT_IN_DOUBT"))
    s.log.answer()
    s.other.snapshot("r2", "c", "d").expect("other <- snapshot r2: PARTICIPANT_IN_DOUBT")
    s.other.snapshot("r3", "c").expect("c <- open r3")


def test_heuristic_outcome_fails_snapshots_until_it_is_cleared(s):
    s.committed("t1", s.c, s.d)
    s.c.acknowledge("t1")
    opening(s)
    s.d.opened("r").expect("d <- hurry t1")
    s.d.acknowledge("t1", vanished=True)
    s.expect(*failed("PARTICIPANT_IN_DOUBT"), "log <- confirmed t1; heuristic t1 at d")
    s.log.land().expect("c <- forget t1", "d <- forget t1")
    s.other.snapshot("r2", "c", "d").expect("other <- snapshot r2: PARTICIPANT_IN_DOUBT")
    s.operator.clear("t1").expect("log <- cleared t1; audit")
    s.log.land().expect("operator <- clear t1: done")
    taken(s, "r3")


def test_snapshots_that_arrive_together_share_one_hold(s):
    opening(s, "r1")
    opening(s, "r2")
    s.d.opened("r1").expect_nothing()
    s.d.opened("r2").expect("c <- take r1", "c <- take r2", "d <- take r1", "d <- take r2")


def test_snapshot_does_not_wait_long_for_company(s):
    opening(s, "r1")
    opening(s, "r2")
    s.d.opened("r1")
    s.wait(0.04).expect("c <- take r1", "d <- take r1")


def test_participants_rest_after_a_hold_that_delayed_a_commit(s):
    taking(s, "r1")
    s.client.commit_local("t1", s.c, begin={})
    opening(s, "r2")
    s.d.opened("r2")
    s.wait(0.1)
    s.c.taken("r1")
    s.d.taken("r1").expect("other <- snapshot r1: taken", "log <- commit t1 at c")
    s.wait(0.39).expect_nothing()
    s.wait(0.03).expect("c <- hurry t1")


def test_hold_that_delayed_nobody_needs_no_rest(s):
    taking(s, "r1")
    s.wait(0.1)
    s.c.taken("r1")
    s.d.taken("r1").expect("other <- snapshot r1: taken")
    taking(s, "r2")


def test_no_commit_waits_for_two_holds_in_a_row(s):
    s.other.snapshot("r1", "c").expect("c <- open r1")
    s.c.opened("r1").expect("c <- take r1")
    s.client.commit_local("t1", s.c, s.d, begin={})
    s.other.snapshot("r2", "d").expect("d <- open r2")
    s.d.opened("r2").expect_nothing()
    s.c.taken("r1")
    s.expect("other <- snapshot r1: taken", "log <- commit t1 at c d", "d <- hurry t1")


def test_holds_at_each_writer_in_turn_cannot_starve_their_commits(s):
    s.other.snapshot("r1", "c", by_caller=True).expect("other <- snapshot r1: taken")
    s.client.commit_local("t1", s.c, s.d, begin={})
    s.wait(0.2)
    s.other.commit("r1").expect("other <- commit r1: committed", "log <- commit t1 at c d")
    s.other.snapshot("r2", "d", by_caller=True).expect_nothing()
    s.wait(0.79).expect_nothing()
    s.wait(0.03).expect("d <- hurry t1")


def test_slow_participant_does_not_delay_a_snapshot_of_others(s):
    s.other.snapshot("r1", "c").expect("c <- open r1")
    s.c.opened("r1").expect("c <- take r1")
    s.other.snapshot("r2", "d").expect("d <- open r2")
    s.d.opened("r2").expect("d <- take r2")
    s.d.taken("r2").expect("other <- snapshot r2: taken")


def test_caller_that_reads_by_itself_needs_no_attachment_and_ends_the_hold_by_commit(s):
    s.b.disconnect()
    s.other.snapshot("r", "a", "b", by_caller=True).expect("other <- snapshot r: taken")
    s.client.commit_local("t1", s.a, begin={}).expect_nothing()
    s.other.commit("r").expect("other <- commit r: committed", "log <- commit t1 at a")


def test_caller_that_freezes_in_the_hold_loses_its_snapshot(s):
    s.other.snapshot("r", "a", by_caller=True).expect("other <- snapshot r: taken")
    s.client.commit_local("t1", s.a, begin={})
    s.wait(0.26).expect("log <- commit t1 at a")
    s.other.commit("r").expect("other <- commit r: SNAPSHOT_TIMEOUT")


def test_work_before_the_answer_is_refused(s):
    taking(s)
    s.client.call("r", "c").expect("client <- call r: ORPHAN_CALL", *failed("ORPHAN_CALL"))


def test_id_of_a_snapshot_cannot_carry_a_one_shot(s):
    taken(s)
    s.other.transact("r", "a.add").expect("other <- transact r: OUTCOME_UNKNOWN")


@pytest.mark.parametrize(
    ("names", "reason"),
    [("", "INVALID_REQUEST"), ("ca", "INVALID_REQUEST"), ("cz", "UNKNOWN_PARTICIPANT")],
)
def test_bad_list_is_refused_before_anything_opens(s, names, reason):
    s.other.snapshot("r", *names).expect(f"other <- snapshot r: {reason}")


def test_answer_that_nobody_asked_for_ends_the_stream(s):
    opening(s)
    s.d.taken("r")
    s.expect(*failed("PARTICIPANT_UNAVAILABLE")[:2], "d <- goodbye", "d <- end of stream")


def test_snapshots_that_wait_are_bounded(s):
    s.d.disconnect()
    for number in range(MAX_UNCUT_SNAPSHOTS):
        s.other.snapshot(f"r{number}", "d")
    s.other.snapshot("r", "d").expect("other <- snapshot r: OVERLOADED")
