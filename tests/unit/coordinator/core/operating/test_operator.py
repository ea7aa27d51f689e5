"""An operator's action is checked in the step that acts, against what was shown (rule 24)."""

import pytest


def refused(s, action, because):
    s.expect(f"operator <- {action}: refused")
    assert because in s.operator.refusal


def lose_the_commit(s):
    """Restores a log from before t1, which committed at `a` and `b`."""
    backup = s.log.copy()
    s.committed("t1", s.a, s.b)
    s.restart(backup, restored=True)
    s.a.hello(prepared=["t1"]).expect("a <- welcome")


def test_operator_aborts_an_undecided_transaction(s):
    s.preparing("t1", s.a)
    s.operator.abort("t1").expect("client <- commit t1: REQUESTED", "a <- abort t1", "log <- audit")
    s.log.land().expect("operator <- abort t1: done")


def test_operator_cannot_abort_once_the_write_has_begun(s):
    s.deciding("t1", s.a)
    s.operator.abort("t1")
    refused(s, "abort t1", because="too late")


def test_resolution_is_durable_before_a_branch_hears_it(s):
    lose_the_commit(s)
    s.operator.resolve("t1", commit=True).expect("log <- commit t1; audit")
    s.log.land().expect("operator <- resolve t1: done", "a <- commit t1")
    s.b.hello(prepared=["t1"]).expect("b <- welcome", "b <- commit t1")


def test_resolution_never_contradicts_the_log(s):
    s.committed("t1", s.a)
    s.operator.resolve("t1", commit=False, force=True)
    refused(s, "resolve t1", because="as committed")


def test_abort_by_hand_waits_until_every_participant_is_heard(s):
    lose_the_commit(s)
    s.operator.resolve("t1", commit=False)
    refused(s, "resolve t1", because='Start or accept "b"')
    s.b.hello(prepared=["t1"]).expect("b <- welcome")
    s.operator.resolve("t1", commit=False).expect("log <- abort t1; audit")
    s.log.land().expect("operator <- resolve t1: done", "a <- abort t1", "b <- abort t1")


def test_abort_by_hand_is_refused_if_a_participant_applied_the_commit(s):
    lose_the_commit(s)
    s.b.hello(applied_count=1).expect("b <- welcome")
    s.b.acknowledge("t1").expect_nothing()
    s.operator.resolve("t1", commit=False)
    refused(s, "resolve t1", because='"b" applied it')


def test_force_does_not_pass_evidence_that_the_operator_has_not_seen(s):
    lose_the_commit(s)
    seen = s.operator.version_of("t1")
    s.b.hello(applied_count=1).expect("b <- welcome")
    s.b.acknowledge("t1").expect_nothing()
    s.operator.resolve("t1", commit=False, force=True, seen=seen)
    refused(s, "resolve t1", because="has changed")
    s.operator.resolve("t1", commit=False, force=True, seen=s.operator.version_of("t1"))
    s.expect("log <- abort t1; audit")


def test_dependent_cannot_be_committed_by_hand_before_its_predecessor(s):
    backup = s.log.copy()
    s.one_shot("t1", s.a)
    s.one_shot("t2", s.a)
    s.restart(backup, restored=True)
    s.a.hello(prepared=["t1", "t2"], uses={"t2": ["t1"]}).expect("a <- welcome")
    s.operator.resolve("t2", commit=True, force=True)
    refused(s, "resolve t2", because="Resolve that one first")


def lose_all_but_the_dependent(s):
    """Restores a log from before t2, which used the writes of t1. Only t2 is still prepared."""
    backup = s.log.copy()
    s.one_shot("t1", s.a)
    s.one_shot("t2", s.a, s.b)
    s.restart(backup, restored=True)
    s.a.hello(prepared=["t2"], uses={"t2": ["t1"]}).expect("a <- welcome")


def test_commit_by_hand_needs_force_if_the_predecessor_may_have_been_undone(s):
    lose_all_but_the_dependent(s)
    assert s.id("t1") in s.operator.show("t2").risk_of_commit
    s.operator.resolve("t2", commit=True)
    refused(s, "resolve t2", because="may have aborted")
    s.operator.resolve("t2", commit=True, force=True).expect("log <- commit t2; audit")


@pytest.mark.parametrize("applied", ["t1", "t2"])
def test_commit_by_hand_needs_no_force_if_the_predecessor_must_have_committed(s, applied):
    lose_all_but_the_dependent(s)
    s.b.hello(applied_count=1).expect("b <- welcome")
    s.b.acknowledge(applied).expect_nothing()
    s.operator.resolve("t2", commit=True).expect("log <- commit t2; audit")


def test_nor_if_the_predecessor_was_committed_by_hand(s):
    lose_all_but_the_dependent(s)
    s.operator.resolve("t1", commit=True).expect("log <- commit t1; audit")
    s.log.land().expect("operator <- resolve t1: done")
    assert not s.operator.show("t2").risk_of_commit
    s.operator.resolve("t2", commit=True).expect("log <- commit t2; audit")


def test_accept_is_refused_while_the_holder_is_attached(s):
    s.process("a", "newcomer", store="another").hello().expect("newcomer <- quarantine")
    s.operator.accept("a")
    refused(s, "accept a", because="is attached")


def test_accept_is_refused_for_a_store_that_the_operator_has_not_seen(s):
    s.a.disconnect()
    first = s.process("a", "first", store="one")
    first.hello().expect("first <- quarantine")
    seen = s.operator.participant("a").version
    first.disconnect()
    s.process("a", "second", store="two").hello().expect("second <- quarantine")
    s.operator.accept("a", seen)
    refused(s, "accept a", because="has changed")


def test_retiring_makes_heuristic_only_the_commits_that_the_operator_saw(s):
    seen = s.operator.participant("a").version
    s.committed("t1", s.a)
    s.operator.retire("a")
    refused(s, "retire a", because="is connected")
    s.a.disconnect()
    s.operator.retire("a", seen)
    refused(s, "retire a", because="has changed")
    s.operator.retire("a", s.operator.participant("a").version)
    s.expect("log <- confirmed t1; a is retired; heuristic t1 at a; audit")
    s.log.land().expect("operator <- retire a: done")
    s.a.hello(prepared=["t1"]).expect("a <- quarantine")


def test_only_heuristic_outcomes_that_the_operator_saw_are_cleared(s):
    s.committed("t1", s.a, s.b)
    s.a.acknowledge("t1", vanished=True).expect("log <- heuristic t1 at a")
    s.log.land()
    seen = s.operator.version_of("t1")
    s.b.acknowledge("t1", vanished=True).expect("log <- confirmed t1; heuristic t1 at b")
    s.log.land().expect("a <- forget t1", "b <- forget t1")
    s.operator.clear("t1", seen)
    refused(s, "clear t1", because="has changed")
    s.operator.clear("t1", s.operator.version_of("t1")).expect("log <- cleared t1; audit")
    s.log.land().expect("operator <- clear t1: done")
    assert not s.operator.participant("a").heuristic
