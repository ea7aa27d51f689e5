"""A saga that the first release stored goes on from wherever it stood."""

from pathlib import Path

import pytest

from coordinator.core.base.records import Entry
from coordinator.core.sagas import stored
from coordinator.core.sagas.step import Error
from tests.integration import formats

LINES = (Path(formats.__file__).parent / "b0cefd5/sagas.txt").read_text().splitlines()
BODIES = dict(line.split(": ", 1) for line in LINES)


def to_the_end(saga):
    """What it does if nothing fails, and if it is stored anew at each step."""
    done = []
    while not saga.is_finished:
        [step] = saga.due
        unknown = " unknown" * (saga.is_compensating and step.result_json is None)
        done.append(f"{saga.method_of(step)} {step.index}{unknown}")
        saga.advance(step, "1", 0, 1)
        saga.settle(0, is_at_rest=True)
        saga = stored.decode(stored.encode(saga).decode())
    return ", ".join(done)


@pytest.mark.parametrize(
    ("state", "rest", "if_cancelled"),
    [
        ("new", "add 0, add 1", ""),
        ("retrying", "add 1", "undo 0"),
        ("marked done", "add 1", "undo 0"),
        ("sent", "charge 1, add 2", "undo 1 unknown, undo 0"),
        ("unknown", "charge 1", "undo 1 unknown, undo 0"),
        ("unknown for good", "charge 1", None),
        ("bound", "add 2", None),
        ("undoing", "undo 2, undo 0", None),
        ("half undone", "undo 0", None),
        ("undoing unknown", "undo 1 unknown, undo 0", None),
        ("past unknown", "undo 0", None),
    ],
)
def test_it_does_the_rest_and_undoes_what_may_have_happened(state, rest, if_cancelled):
    assert to_the_end(stored.decode(BODIES[state])) == rest
    saga = stored.decode(BODIES[state])
    assert saga.can_turn_back == (if_cancelled is not None)
    if saga.can_turn_back:
        saga.turn_back(Error(saga.index, "CANCELLED", ""))
        assert to_the_end(saga) == if_cancelled


def test_a_large_one_is_whole_once_it_is_stored_in_pieces(s):
    saga_id = stored.decode(BODIES["large"]).id
    s.log.data.entries[saga_id] = Entry(saga_id, stored.UNFINISHED, BODIES["large"])
    s.restart()
    s.a.hello().expect("a <- welcome", "a <- invoke x1 add for s1 step 1 + prepare")
    s.a.vote("x1", read_only=True).expect("log <- commit x1; s1 at step 2")
    s.log.land_unheard().restart()
    assert any(entry.kind == stored.PIECE for entry in s.log.data.entries.values())
    s.a.hello().expect("a <- welcome", "a <- invoke x2 add for s1 step 2 + prepare")
    assert s.a.last["invoke"].step.results_json == ["0", "1"]
