"""Enqueued calls and sagas exist exactly if their transaction commits (rule 25)."""

import pytest

from txcoord.wire import ids


def calls(*names, **fields):
    pairs = (name.split(".") for name in names)
    return {"calls": [{"participant": p, "method": m, **fields} for p, m in pairs]}


def sagas(method="add", operation_id="order"):
    step = {"participant": "b", "method": method, "compensate": "undo"}
    return {"sagas": [{"steps": [step], "operation_id": operation_id}]}


def enqueue(s, t, name, follow_ups, *effects):
    s.client.transact(t, follow_ups=follow_ups).expect(f"log <- commit {t}; {name} enqueued")
    s.log.land().expect(f"client <- transact {t}: committed", *effects)


def test_a_call_is_in_the_commit_record_and_is_made_once_that_is_durable(s):
    s.working("t1", s.a)
    s.client.commit("t1", follow_ups=calls("b.add")).expect("a <- prepare t1")
    s.a.vote("t1").expect("log <- commit t1 at a; s1 enqueued")
    s.log.land().expect(
        "client <- commit t1: committed",
        "a <- commit t1",
        "b <- invoke x1 add for s1 step 0 + prepare",
    )
    s.b.vote("x1").expect("log <- commit x1 at b; s1 gone")
    s.log.land().expect("b <- commit x1")
    s.client.get_saga("s1").expect("client <- get s1: UNKNOWN_SAGA")


def test_an_abort_takes_the_calls_of_earlier_votes_with_it(s):
    s.one_shot("t1", s.a, s.b)
    s.a.vote("t1", read_only=True, follow_ups=calls("b.add")).expect_nothing()
    s.b.vote_no("t1").expect(
        "client <- transact t1: APPLICATION_ERROR", "a <- abort t1", "b <- abort t1"
    )
    s.wait(1).expect_nothing()


@pytest.mark.parametrize(
    ("follow_ups", "options", "reason"),
    [
        (calls("b.nope"), {}, "UNKNOWN_METHOD"),
        (calls("nobody.add"), {}, "UNKNOWN_PARTICIPANT"),
        (calls("b.suppress"), {}, "TRANSACTION_NOT_ALLOWED"),
        (calls("b.flow"), {}, "INVALID_REQUEST"),
        (calls("b.add", arguments_json="[1]"), {}, "INVALID_REQUEST"),
        (calls("b.add", delay_ms=1 << 63), {}, "INVALID_REQUEST"),
        (calls("b.add", order_key="\n"), {}, "INVALID_REQUEST"),
        (calls(*["b.add"] * 1001), {}, "INVALID_REQUEST"),
        (sagas(operation_id=""), {}, "INVALID_REQUEST"),
        (calls("b.add"), {"context": {"read_only": True}}, "READ_ONLY_VIOLATED"),
    ],
)
def test_a_bad_follow_up_aborts_its_transaction(s, follow_ups, options, reason):
    s.client.transact("t1", "a.add", **options).expect("a <- invoke t1 add + prepare")
    s.a.vote("t1", read_only=True, follow_ups=follow_ups)
    s.expect(f"client <- transact t1: {reason}", "a <- abort t1")


def test_the_decision_waits_until_the_arguments_are_checked(s):
    c = s.attached("c", checks=True)
    s.one_shot("t1", s.a)
    s.a.vote("t1", follow_ups=calls("c.add")).expect("c <- check")
    c.checked("INVALID_REQUEST").expect("client <- transact t1: INVALID_REQUEST", "a <- abort t1")


def test_an_abort_during_the_check_leaves_nothing_to_commit(s):
    c = s.attached("c", checks=True)
    s.client.transact("t1", follow_ups=calls("c.add")).expect("c <- check")
    s.other.abort("t1").expect("client <- transact t1: REQUESTED", "other <- abort t1: aborted")
    c.checked().expect_nothing()


def test_a_frozen_participant_delays_only_the_first_commit_that_enqueues_for_it(s):
    s.attached("c", checks=True)
    later = calls("c.add", delay_ms=60_000)
    s.client.transact("t1", follow_ups=later).expect("c <- check")
    s.wait(2.1).expect("log <- commit t1; s1 enqueued")
    s.log.land().expect("client <- transact t1: committed")
    enqueue(s, "t2", "s2", later)


def test_one_participant_fills_only_half_the_queue_and_that_aborts_before_the_decision(start):
    s = start(max_sagas=2)
    enqueue(s, "t1", "s1", calls("b.add", delay_ms=60_000))
    s.one_shot("t2", s.a)
    s.a.vote("t2", follow_ups=calls("b.add"))
    s.expect("client <- transact t2: OVERLOADED", "a <- abort t2")
    enqueue(s, "t3", "s2", calls("a.add", delay_ms=60_000))


def test_a_call_can_enqueue_its_successor_when_the_queue_is_full(start):
    s = start(max_sagas=2)
    enqueue(s, "t1", "s1", calls("b.add"), "b <- invoke x1 add for s1 step 0 + prepare")
    s.wait(0.01)
    s.b.vote("x1", follow_ups=calls("b.add", delay_ms=500))
    s.expect("log <- commit x1 at b; s1 gone; s2 enqueued")
    s.log.land().expect("b <- commit x1")
    s.wait(0.6).expect("b <- invoke x2 add for s2 step 0 + prepare")


def test_a_delay_goes_on_after_a_restart(s):
    enqueue(s, "t1", "s1", calls("b.add", delay_ms=100_000))
    s.wait(61).restart()
    s.b.hello().expect("b <- welcome")
    s.wait(39).expect_nothing()
    s.wait(2).expect("b <- invoke x1 add for s1 step 0 + prepare")


def test_calls_of_one_key_keep_their_order_through_a_restart(s):
    s.a.disconnect()
    for number in range(1, 6):
        enqueue(s, f"t{number}", f"s{number}", calls("a.add", order_key="k"))
    s.restart()
    s.a.hello().expect("a <- welcome", "a <- invoke x1 add for s1 step 0 + prepare")
    for number in range(1, 5):
        s.a.vote(f"x{number}").expect(f"log <- commit x{number} at a; s{number} delivered")
        s.log.land().expect(
            f"a <- commit x{number}",
            f"a <- invoke x{number + 1} add for s{number + 1} step 0 + prepare",
            f"log <- s{number} gone",
        )
        s.log.land().expect_nothing()


def test_the_next_call_of_a_key_waits_for_the_last_ones_writes_also_after_a_restart(s):
    c = s.attached("c", shared=True)
    first = "c <- invoke x1 add for s1 step 0 + prepare"
    enqueue(s, "t1", "s1", calls("c.add", order_key="k"), first)
    enqueue(s, "t2", "s2", calls("b.add", order_key="k"))
    c.vote("x1").expect("log <- commit x1 at c; s1 delivered")
    s.log.land_unheard().restart()
    s.b.hello().expect("b <- welcome")
    c.hello(prepared=["x1"]).expect("c <- welcome", "c <- commit x1")
    c.acknowledge("x1").expect(
        "b <- invoke x2 add for s2 step 0 + prepare", "log <- confirmed x1; s1 gone"
    )


def test_a_failing_call_is_stuck_and_holds_up_only_its_key_until_it_is_discarded(start):
    s = start(confirmation_retry_limit=1)
    first = "b <- invoke x1 add for s1 step 0 + prepare"
    enqueue(s, "t1", "s1", calls("b.add", order_key="k"), first)
    s.b.vote_no("x1").expect("b <- abort x1", "log <- s1 enqueued, stuck")
    s.log.land()
    enqueue(s, "t2", "s2", calls("b.add", order_key="k"))
    other = "b <- invoke x2 add for s3 step 0 + prepare"
    enqueue(s, "t3", "s3", calls("b.add", order_key="other"), other)
    s.operator.cancel("s1").expect("operator <- cancel s1: refused")
    s.operator.retry("s1").expect("b <- invoke x3 add for s1 step 0 + prepare", "log <- audit")
    s.log.land().expect("operator <- retry s1: done")
    s.operator.discard("s1").expect("b <- abort x3", "log <- s1 gone; audit")
    s.log.land().expect(
        "operator <- discard s1: done", "b <- invoke x4 add for s2 step 0 + prepare"
    )


def test_a_call_that_is_being_committed_cannot_be_discarded(s):
    enqueue(s, "t1", "s1", calls("b.add"), "b <- invoke x1 add for s1 step 0 + prepare")
    s.b.vote("x1").expect("log <- commit x1 at b; s1 gone")
    s.operator.discard("s1").expect("operator <- discard s1: refused")


def test_a_restore_pauses_enqueued_calls(s):
    enqueue(s, "t1", "s1", calls("b.add"), "b <- invoke x1 add for s1 step 0 + prepare")
    s.restart(restored=True)
    s.b.hello().expect("b <- welcome")
    s.operator.resume_all(seen_count=1).expect("log <- s1 enqueued; audit")
    s.log.land().expect("operator <- resume: done", "b <- invoke x2 add for s1 step 0 + prepare")


def test_transactions_that_race_with_one_operation_id_start_one_saga(s):
    c = s.attached("c", checks=True)
    both = sagas() | calls("c.add", delay_ms=60_000)
    s.client.transact("t1", follow_ups=both).expect("c <- check")
    s.other.transact("t2", follow_ups=sagas()).expect("log <- commit t2; s1 at step 0")
    assert s.id("s1") == ids.saga_id_in(s.id("t2"), "order")
    c.checked().expect_nothing()
    s.log.land().expect(
        "other <- transact t2: committed",
        "b <- invoke x1 add for s1 step 0 + prepare",
        "log <- commit t1; s2 enqueued",
    )
    s.log.land().expect("client <- transact t1: committed")
    s.client.transact("t3", follow_ups=sagas("create"))
    s.expect("client <- transact t3: OPERATION_ID_CONFLICT")


def test_a_conflict_with_a_saga_is_reported_once_its_start_is_durable(s):
    c = s.attached("c", checks=True)
    s.client.transact("t1", follow_ups=sagas("create") | calls("c.add")).expect("c <- check")
    s.other.transact("t2", follow_ups=sagas()).expect("log <- commit t2; s1 at step 0")
    c.checked().expect_nothing()
    s.log.land().expect(
        "other <- transact t2: committed",
        "b <- invoke x1 add for s1 step 0 + prepare",
        "client <- transact t1: OPERATION_ID_CONFLICT",
    )


def test_a_repeated_operation_enqueues_nothing_and_is_bound_to_its_calls(s):
    later = calls("b.add", delay_ms=60_000)
    s.client.transact("t1", operation_id="o", follow_ups=later)
    s.expect("log <- commit t1 as o; s1 enqueued")
    s.log.land().expect("client <- transact t1: committed")
    s.client.transact("t2", operation_id="o", follow_ups=later)
    s.expect("client <- transact t2: replayed t1")
    s.client.transact("t3", operation_id="o", follow_ups=calls("a.add"))
    s.expect("client <- transact t3: OPERATION_ID_CONFLICT")


def test_a_rerun_in_two_rounds_keeps_the_requests_calls_and_drops_those_of_votes(s):
    s.client.transact("", "a.add", "b.add", follow_ups=calls("b.add", delay_ms=60_000))
    s.expect("a <- invoke x1 add + prepare", "b <- invoke x1 add + prepare")
    s.a.vote("x1", follow_ups=calls("a.add"))
    s.b.vote_no("x1", "NEEDS_SEPARATE_PREPARE")
    s.expect("a <- abort x1", "a <- invoke x2 add", "b <- abort x1", "b <- invoke x2 add")
    s.a.result("x2")
    s.b.result("x2").expect("a <- prepare x2", "b <- prepare x2")
    s.a.vote("x2")
    s.b.vote("x2").expect("log <- commit x2 at a b; s1 enqueued")


def test_a_call_whose_turn_comes_while_its_commit_is_being_written_waits_for_those_writes(s):
    c = s.attached("c", shared=True)
    first = "b <- invoke x1 add for s1 step 0 + prepare"
    enqueue(s, "t1", "s1", calls("b.add", order_key="k"), first)
    s.wait(0.01)
    s.one_shot("t2", c)
    s.b.vote("x1").expect("log <- commit x1 at b; s1 delivered")
    c.vote("t2", follow_ups=calls("b.add", order_key="k")).expect_nothing()
    s.log.land().expect("b <- commit x1", "log <- commit t2 at c; s1 gone; s2 enqueued")
    s.log.land().expect("c <- commit t2")
    c.acknowledge("t2").expect(
        "client <- transact t2: committed [1]", "b <- invoke x2 add for s2 step 0 + prepare"
    )
