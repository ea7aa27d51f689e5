"""The steps of a group run side by side, and the saga moves only when all are at rest."""

from participant_sdk._context.steps import current_step, step_variable


def running(s, *steps):
    s.client.start_saga(*steps).expect("log <- s1 at step 0")
    s.log.land().expect(
        "client <- start saga: started s1",
        "a <- invoke x1 add for s1 step 0 + prepare",
        "b <- invoke x2 add for s1 step 1 + prepare",
    )


def test_the_next_step_waits_until_every_commit_of_the_group_is_durable(s):
    running(s, "a.add", "&b.add", "a.add")
    s.b.vote("x2", results=["2"]).expect("log <- commit x2 at b; s1 at step 0")
    s.a.vote("x1").expect_nothing()
    s.log.land().expect("b <- commit x2", "log <- commit x1 at a; s1 at step 2")
    s.log.land().expect("a <- commit x1", "a <- invoke x3 add for s1 step 2 + prepare")
    assert s.a.last["invoke"].step.results_json == ["1", "2"]


def test_a_step_that_commits_after_its_sibling_has_failed_is_undone(s):
    running(s, "a.add", "&b.add")
    s.a.vote_no("x1").expect("a <- abort x1", "log <- s1 at step 0")
    s.log.land().expect_nothing()
    s.b.vote("x2").expect("log <- commit x2 at b; s1 at step 0")
    s.log.land().expect("b <- commit x2", "log <- s1 undoing step 1")
    s.log.land().expect("b <- invoke x3 undo for s1 step 1 + prepare")
    s.b.vote("x3").expect("log <- commit x3 at b; s1 compensated")


def test_a_failed_step_is_tried_again_if_its_sibling_cannot_be_undone(s):
    running(s, "a.add", "&b.add!")
    s.a.vote_no("x1").expect("a <- abort x1", "log <- s1 at step 0")
    s.log.land()
    s.b.vote("x2").expect("log <- commit x2 at b; s1 at step 0")
    s.log.land().expect("b <- commit x2", "log <- s1 at step 0")
    s.log.land().expect("a <- invoke x3 add for s1 step 0 + prepare")


def test_after_a_restart_only_the_rest_of_a_group_runs(s):
    running(s, "a.add", "&b.add")
    s.b.vote("x2", read_only=True).expect("log <- commit x2; s1 at step 0")
    s.log.land_unheard().restart()
    s.b.hello().expect("b <- welcome")
    s.a.hello().expect("a <- welcome", "a <- invoke x3 add for s1 step 0 + prepare")


def test_a_cancel_waits_for_the_step_that_is_decided_and_aborts_the_other(s):
    running(s, "a.add", "&b.add")
    s.a.vote("x1").expect("log <- commit x1 at a; s1 at step 0")
    s.client.cancel("s1").expect("b <- abort x2")
    s.log.land().expect("a <- commit x1", "log <- s1 undoing step 0")
    s.log.land().expect("client <- cancel s1: done", "a <- invoke x3 undo for s1 step 0 + prepare")


def test_an_unknown_step_is_undone_as_unknown_though_a_later_one_of_its_group_committed(s):
    s.client.start_saga("a.charge", "&b.add").expect("log <- s1 at step 0")
    s.log.land().expect(
        "client <- start saga: started s1",
        "b <- invoke x1 add for s1 step 1 + prepare",
        "log <- external x2; s1 at step 0, uncertain",
    )
    s.log.land().expect("a <- invoke x2 charge for s1 step 0")
    s.b.vote("x1", read_only=True).expect("log <- commit x1; s1 at step 0, uncertain")
    s.log.land().expect("b <- commit x1")
    s.client.cancel("s1").expect("a <- abort x2", "log <- s1 undoing step 1")
    s.log.land().expect("client <- cancel s1: done", "b <- invoke x3 undo for s1 step 1 + prepare")
    s.b.vote("x3", read_only=True).expect("log <- commit x3; s1 undoing step 0")
    s.log.land().expect("b <- commit x3", "a <- invoke x4 undo for s1 step 0 + prepare")
    for participant, committed in ((s.b, True), (s.a, False)):
        token = step_variable.set(participant.last["invoke"].step)
        undoes = current_step().undoes
        step_variable.reset(token)
        assert undoes.committed is committed


def test_a_wait_cannot_be_in_a_group(s):
    s.client.start_saga({"wait": {"signal": "go"}}, "&a.add")
    s.expect("client <- start saga: INVALID_REQUEST")
