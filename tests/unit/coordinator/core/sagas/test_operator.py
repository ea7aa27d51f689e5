"""What an operator may do to a saga (rule 24), and what a restore does to it."""

import pytest


def test_restore_pauses_a_saga_until_an_operator_who_saw_it_resumes_it(s):
    s.saga("a.add")
    s.restart(restored=True)
    s.a.hello().expect("a <- welcome")
    s.client.get_saga("s1").expect("client <- get s1: paused")
    s.operator.resume_all(seen_count=2).expect("operator <- resume: refused")
    s.operator.resume_all(seen_count=1).expect("log <- s1 at step 0; audit")
    s.log.land().expect("operator <- resume: done", "a <- invoke x2 add for s1 step 0 + prepare")


def test_cancel_is_refused_if_the_saga_has_moved_on(s):
    s.saga("a.add", "b.add")
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 1")
    s.operator.cancel("s1", seen_step=0).expect("operator <- cancel s1: refused")
    assert "moved on" in s.operator.refusal


def test_cancel_aborts_the_running_step_and_undoes_the_rest(s):
    s.saga("a.add", "b.add")
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 1")
    s.log.land().expect("a <- commit x1", "b <- invoke x2 add for s1 step 1 + prepare")
    s.operator.cancel("s1", seen_step=1).expect("b <- abort x2", "log <- s1 undoing step 0; audit")
    s.log.land().expect(
        "operator <- cancel s1: done", "a <- invoke x3 undo for s1 step 0 + prepare"
    )


def test_only_the_step_that_a_halted_saga_is_at_can_be_marked_done(s):
    s.saga("a.add", "b.add")
    s.operator.mark_done("s1", step=0).expect("operator <- mark done s1: refused")
    s.restart(restored=True)
    s.operator.mark_done("s1", step=1).expect("operator <- mark done s1: refused")
    s.operator.mark_done("s1", step=0).expect("log <- s1 at step 1; audit")
    s.log.land().expect("operator <- mark done s1: done")


def test_any_open_step_of_a_group_can_be_marked_done(s):
    s.client.start_saga("a.add", "&b.add", "a.add").expect("log <- s1 at step 0")
    s.log.land_unheard().restart(restored=True)
    s.a.hello().expect("a <- welcome")
    s.b.hello().expect("b <- welcome")
    s.operator.mark_done("s1", step=1).expect("log <- s1 at step 0; audit")
    s.log.land().expect("operator <- mark done s1: done")
    for step in (1, 2):
        s.operator.mark_done("s1", step=step).expect("operator <- mark done s1: refused")
    s.operator.resume_all().expect("log <- s1 at step 0; audit")
    s.log.land().expect("operator <- resume: done", "a <- invoke x1 add for s1 step 0 + prepare")


def restored_function(s):
    s.client.start_saga(function={"participant": "a", "method": "flow"})
    s.expect("log <- s1 at step 0")
    s.log.land_unheard().restart(restored=True)
    s.a.hello().expect("a <- welcome", "a <- replay s1 after 0")


def test_each_step_that_a_restore_lost_of_a_function_can_be_marked_done_and_is_undone(s):
    restored_function(s)
    s.a.replayed({"participant": "b", "method": "paired", "as_declared": True})
    s.expect("log <- s1 at step 0")
    s.log.land().expect_nothing()
    s.operator.mark_done("s1", step=0).expect("operator <- mark done s1: refused")
    assert "Start it" in s.operator.refusal
    s.b.hello().expect("b <- welcome")
    s.operator.mark_done("s1", step=0).expect("log <- s1 at step 1; audit")
    s.log.land().expect("operator <- mark done s1: done", "a <- replay s1 after 1")
    s.a.replayed("b.add").expect("log <- s1 at step 1")
    s.log.land().expect_nothing()
    s.operator.cancel("s1").expect("log <- s1 undoing step 0; audit")
    s.log.land().expect(
        "operator <- cancel s1: done", "b <- invoke x1 undo for s1 step 0 + prepare"
    )


@pytest.mark.parametrize("ending", [{"result_json": "1"}, {"raised": {"message": "no"}}])
def test_a_function_does_not_end_its_saga_while_that_is_paused(s, ending):
    restored_function(s)
    s.a.replayed(**ending).expect_nothing()
    s.operator.resume_all().expect("log <- s1 at step 0; audit")
    s.log.land().expect("operator <- resume: done", "a <- replay s1 after 0")


def test_a_function_and_the_step_that_it_asks_for_are_not_marked_done_for_each_other(s):
    restored_function(s)
    s.operator.mark_done("s1", step=0).expect("operator <- mark done s1: refused")
    s.a.replayed("b.add").expect("log <- s1 at step 0")
    s.log.land()
    s.operator.mark_done("s1", step=0, function=True).expect("operator <- mark done s1: refused")


def test_cancel_after_a_restore_undoes_an_external_step_as_its_method_declares(s):
    restored_function(s)
    s.b.hello().expect("b <- welcome")
    s.a.replayed({"participant": "b", "method": "charge", "as_declared": True})
    s.expect("log <- s1 at step 0")
    s.log.land()
    s.operator.cancel("s1").expect("log <- s1 undoing step 0; audit")
    s.log.land().expect(
        "operator <- cancel s1: done", "b <- invoke x1 undo for s1 step 0 + prepare"
    )
