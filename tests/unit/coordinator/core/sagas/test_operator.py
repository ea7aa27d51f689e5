"""What an operator may do to a saga (rule 24), and what a restore does to it."""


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
