"""Bounds in bytes: for each participant, for each write, and on disk (rules 20 and 27)."""

import pytest

from coordinator.core import ByteLimits, Space

LARGE = f'"{"x" * 998}"'
MIB = 1 << 20


@pytest.fixture
def s(start):
    script = start(bytes=ByteLimits(small=500, per_participant=2_500, open=4_000, write=1_000))
    script.c = script.attached("c")
    return script


def hold_result(s, t, at, awaiting):
    s.one_shot(t, at, awaiting)
    return at.vote(t, results=[LARGE])


def refused(t, *participants):
    return f"client <- transact {t}: OVERLOADED", *(f"{p} <- abort {t}" for p in participants)


def test_results_are_charged_to_the_participant_that_they_wait_for(s):
    for t in ("t1", "t2"):
        hold_result(s, t, s.a, s.b).expect_nothing()
    hold_result(s, "t3", s.a, s.b).expect(*refused("t3", "a", "b"))
    hold_result(s, "t4", s.a, s.c).expect_nothing()
    s.c.vote("t4").expect("log <- commit t4 at a c")


def test_a_large_request_for_a_full_participant_is_refused_before_it_is_sent(s):
    for t in ("t1", "t2"):
        hold_result(s, t, s.a, s.b).expect_nothing()
    s.client.transact("t3", "a.add", "b.add", arguments=f'{{"x":"{"x" * 300}"}}').expect(
        *refused("t3")
    )


def test_arguments_fill_a_share_and_an_abort_frees_it(s):
    arguments = f'{{"x":{LARGE}}}'
    for t in ("t1", "t2"):
        s.client.transact(t, "b.add", arguments=arguments).expect(f"b <- invoke {t} add + prepare")
    s.client.transact("t3", "b.add", arguments=arguments).expect(*refused("t3"))
    s.client.call("", "b", "suppress", arguments_json=arguments).expect(
        "client <- call: OVERLOADED"
    )
    s.b.vote_no("t1").expect("client <- transact t1: APPLICATION_ERROR", "b <- abort t1")
    s.client.transact("t4", "b.add", arguments=arguments).expect("b <- invoke t4 add + prepare")


def test_small_transactions_commit_while_large_ones_are_at_the_total(s):
    for t, awaiting in (("t1", s.b), ("t2", s.b), ("t3", s.c)):
        hold_result(s, t, s.a, awaiting).expect_nothing()
    hold_result(s, "t4", s.a, s.c).expect(*refused("t4", "a", "c"))
    s.one_shot("t5", s.b)
    s.b.vote("t5").expect("log <- commit t5 at b")


def queue_behind_a_write(s):
    """t0 is being written, t1 fills the next write, and t2 waits for a later one."""
    for t in ("t0", "t1", "t2"):
        s.one_shot(t, s.a)
    s.a.vote("t0").expect("log <- commit t0 at a")
    for t in ("t1", "t2"):
        s.a.vote(t, results=[LARGE]).expect_nothing()


def committed(t, result):
    return f"client <- transact {t}: committed [{result}]", f"a <- commit {t}"


def test_large_commits_take_turns_at_the_log_and_small_ones_pass_them(s):
    queue_behind_a_write(s)
    s.one_shot("t3", s.a)
    s.a.vote("t3").expect_nothing()
    s.log.land().expect(*committed("t0", 1), "log <- commit t1 at a; commit t3 at a")
    s.log.land().expect(*committed("t1", LARGE), *committed("t3", 1), "log <- commit t2 at a")


def test_a_commit_that_awaits_its_turn_can_still_abort(s):
    queue_behind_a_write(s)
    s.other.abort("t2").expect(
        "other <- abort t2: aborted", "client <- transact t2: REQUESTED", "a <- abort t2"
    )
    s.log.land().expect(*committed("t0", 1), "log <- commit t1 at a")
    s.log.land().expect(*committed("t1", LARGE))


def test_a_full_disk_refuses_new_work_but_not_reads_and_lets_open_work_finish(s):
    s.preparing("t1", s.a)
    s.log.measure(Space(MIB, 30 * MIB)).expect_nothing()
    assert [c.kind for c in s.operator.status().concerns] == ["log_full"]
    s.client.begin("t2").expect("client <- begin t2: OVERLOADED")
    s.client.start_saga("a.add").expect("client <- start saga: OVERLOADED")
    s.client.begin("t3", context={"read_only": True}).expect("client <- begin t3: begun")
    s.a.vote("t1").expect("log <- commit t1 at a")
    s.log.measure(Space(MIB, 40 * MIB)).expect_nothing()
    s.client.begin("t4").expect("client <- begin t4: begun")
    assert not s.operator.status().concerns


def test_no_commit_takes_the_room_that_pruning_needs(s):
    s.preparing("t1", s.a)
    s.log.measure(Space(MIB, 10 * MIB))
    s.a.vote("t1").expect("client <- commit t1: CALL_REFUSED", "a <- abort t1")


def test_status_calls_out_work_that_waits_while_little_commits(s):
    for number in range(5):
        s.one_shot(f"t{number}", s.b)
    assert not s.operator.status().concerns
    s.wait(3)
    [concern] = s.operator.status().concerns
    assert (concern.kind, concern.command) == ("stalled", f"txcoord show {s.id('t0')}")
    assert 'and 0 committed in the last 10 s. They are held up at "b" (5).' in concern.text
    for number in range(5):
        s.confirmed(f"u{number}", s.a)
    [concern] = s.operator.status().concerns
    assert 'where they wait in the last 10 s. They are held up at "b"' in concern.text
    s.confirmed("u5", s.b)
    assert not s.operator.status().concerns
