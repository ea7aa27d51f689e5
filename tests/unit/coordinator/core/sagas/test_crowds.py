"""However many sagas change at once, each write of the log stays bounded in bytes (rule 27)."""

import re

import pytest

from coordinator.core import ByteLimits
from coordinator.core.sagas import lanes, stored

CROWD = 30
WRITE_BYTES = 1_000
GO = {"wait": {"signal": "go"}}


class Crowd:
    """Weighs each write, where other scripts read them."""

    def __init__(self, script):
        self.s, self.sizes = script, []
        script.expect_nothing = lambda: script
        self._write, script.log.data.write = script.log.data.write, self._weigh

    def _weigh(self, write):
        self.sizes.append(sum(len(entry.body) for entry in write.entries.values()))
        self._write(write)

    def start(self, *steps, **fields):
        for _ in range(CROWD):
            self.s.client.start_saga(*steps, **fields)
            self.land()

    def land(self):
        """Returns the effects, once the log is at rest."""
        while self.s.harness.is_writing:
            self.s.harness.land_write()
        effects = " ".join(self.s._effects)
        self.s._effects.clear()
        return effects

    def settle(self):
        self.sizes.clear()
        effects = self.land()
        # The last saga of a write may take it past the limit.
        assert sum(self.sizes) > 4 * WRITE_BYTES and max(self.sizes) < 2 * WRITE_BYTES
        return effects


@pytest.fixture
def crowd(start):
    return Crowd(start(bytes=ByteLimits(write=WRITE_BYTES)))


def test_resuming_all_is_answered_after_the_last_of_its_writes(crowd):
    crowd.start(GO)
    crowd.s.restart(restored=True).operator.resume_all()
    crowd.s.harness.land_write()
    assert "resume: done" not in " ".join(crowd.s._effects)
    assert "resume: done" in crowd.settle()
    crowd.s.operator.resume_all(seen_count=0)
    assert "resume: done" in crowd.land()


@pytest.mark.parametrize(
    ("step", "timeout_ms", "ending"),
    [(GO, 1_000, "compensated"), ({"wait": {"duration_ms": 1_000}}, 0, "completed")],
)
def test_deadlines_and_sleeps_that_end_together(crowd, step, timeout_ms, ending):
    crowd.start(step, timeout_ms=timeout_ms)
    crowd.s.harness.pass_time(2)
    assert crowd.settle().count(ending) == CROWD


def test_steps_that_fail_together(crowd):
    crowd.start("a.add")
    crowd.s.a.disconnect()
    crowd.settle()


def test_signals_that_arrive_together_keep_their_order(crowd):
    crowd.start(GO, GO)
    for value in "12":
        for number in range(1, CROWD + 1):
            crowd.s.client.signal(f"s{number}", "go", value)
    crowd.settle()
    entries = crowd.s.log.data.entries.values()
    results = [stored.decode(e.body).results_json() for e in entries if e.kind == "completed saga"]
    assert results == [["1", "2"]] * CROWD


def test_a_signal_that_came_in_time_is_not_overtaken_by_its_timeout(crowd):
    crowd.start({"wait": {"signal": "go", "duration_ms": 1_000}})
    for number in range(1, CROWD + 1):
        crowd.s.client.signal(f"s{number}", "go")
    # The next write is empty, and most signals still wait for their turn.
    crowd.s.harness.land_write()
    crowd.s.harness.pass_time(2)
    assert crowd.land().count("completed") == CROWD
    assert not [e for e in crowd.s.log.data.entries.values() if e.kind == "compensated saga"]


def test_a_stop_waits_for_the_changes_that_await_their_turn(crowd):
    crowd.start(GO)
    crowd.s.restart(restored=True).operator.resume_all().drain()
    assert not crowd.s.harness._core.is_idle
    crowd.settle()
    assert crowd.s.harness._core.is_idle


@pytest.mark.parametrize(("step_s", "most"), [(0.01, 6), (1, 2)])
def test_only_a_participant_that_keeps_up_is_given_more_steps_at_once(
    start, monkeypatch, step_s, most
):
    monkeypatch.setattr(lanes, "MAX_STEPS_PER_PARTICIPANT", 2)
    monkeypatch.setattr(lanes, "MAX_STEPS_PER_FAST_PARTICIPANT", 6)
    crowd = Crowd(s := start())
    s.a.disconnect()
    crowd.start("a.add")
    s.a.hello()
    rounds = []
    while running := re.findall(r"invoke (x\d+)", crowd.land()):
        rounds.append(len(running))
        s.harness.pass_time(step_s)
        for transaction in running:
            s.a.vote(transaction, read_only=True)
    assert (rounds[0], max(rounds), sum(rounds)) == (2, most, CROWD)
