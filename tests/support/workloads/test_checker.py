"""The checker on hand-made histories, each with one known anomaly."""

import ast
from pathlib import Path

from tests.support.workloads import checker, dependencies, history
from tests.support.workloads.history import Answer, History, Plan, Row, Sighting, Told


class Story:
    """Transaction 1 is labelled T1, and its appends are the steps 11, 12 and so on."""

    def __init__(self):
        self.history = History()

    def add(self, number, appends="", reads=None, told=Told.COMMITTED, span=(1, 9), **fields):
        amounts = fields.pop("amounts", [0] * len(appends))
        steps = dict(enumerate(zip(appends, amounts, strict=True), number * 10 + 1))
        self.history.plans[number] = Plan(number, fields.pop("root", number), steps, **fields)
        self.history.began[number] = span[0]
        if told is not None:
            sightings = [
                Sighting(number, f"T{number}", 0, key, _elements(steps))
                for key, steps in (reads or {}).items()
            ]
            self.history.answers.append(Answer(number, told, *span, f"T{number}", sightings))
        return self

    def anomalies(self, balances=None, serializable=True, **lists):
        rows = {key: Row(_elements(steps)) for key, steps in lists.items()}
        for key, balance in (balances or {}).items():
            rows[key].balance = balance
        violations = checker.check(self.history, rows, serializable=serializable)
        return {violation.kind for violation in violations}


def _elements(steps):
    return [step if isinstance(step, str) else f"{step}@T{step // 10}" for step in steps]


def test_a_serial_history_passes():
    story = Story().add(1, "xy", {"x": [11]}, span=(1, 2), must_see={0: [11]})
    story.add(2, "x", {"x": [11], "y": [12]}, span=(3, 4))
    story.add(3, "y", {"y": [12, 31]}, Told.ABORTED, span=(5, 6))
    assert story.anomalies(x=[11, 21], y=[12]) == set()


def test_overlapping_transactions_may_take_either_order():
    story = Story().add(1, "x", span=(1, 4)).add(2, "x", span=(2, 3))
    assert story.anomalies(x=[11, 21]) == story.anomalies(x=[21, 11]) == set()


def test_an_unknown_outcome_may_go_either_way_and_take_effect_late():
    story = Story().add(1, "xy", told=Told.UNKNOWN, span=(1, 2)).add(2, "", {"x": []}, span=(3, 4))
    assert story.anomalies(x=[11], y=[12]) == story.anomalies(x=[], y=[]) == set()


def test_g0_write_cycle():
    assert Story().add(1, "xy").add(2, "xy").anomalies(x=[11, 21], y=[22, 12]) == {"G0"}


def test_g1a_aborted_read():
    story = Story().add(1, "x", told=Told.ABORTED).add(2, "", {"x": [11]})
    assert story.anomalies(x=[]) == {"G1a"}


def test_g1a_also_when_the_reader_aborted():
    story = Story().add(1, "x", told=Told.UNKNOWN).add(2, "", {"x": [11]}, Told.ABORTED)
    assert story.anomalies(x=[]) == {"G1a"}


def test_g1b_intermediate_read():
    assert "G1b" in Story().add(1, "xx").add(2, "", {"x": [11]}).anomalies(x=[11, 12])


def test_g1c_circular_information_flow():
    story = Story().add(1, "x", {"y": [21]}).add(2, "y", {"x": [11]})
    assert story.anomalies(x=[11], y=[21]) == {"G1c"}


def test_g_single_read_skew():
    story = Story().add(1, "xy").add(2, "", {"x": [], "y": [12]})
    assert story.anomalies(x=[11], y=[12]) == {"G-single"}


def test_g2_write_skew():
    story = Story().add(1, "x", {"y": []}).add(2, "y", {"x": []})
    assert story.anomalies(x=[11], y=[21]) == {"G2"}
    assert story.anomalies(x=[11], y=[21], serializable=False) == set()


def test_lost_update():
    story = Story().add(1, "x", {"x": []}).add(2, "x", {"x": []})
    assert story.anomalies(x=[11, 21]) == {"G-single"}
    assert story.anomalies(x=[21]) == {"lost commit"}


def test_stale_read():
    story = Story().add(1, "x", span=(1, 2)).add(3, "y", span=(3, 4))
    assert story.add(2, "", {"x": []}, span=(5, 6)).anomalies(x=[11], y=[31]) == {"real time"}


def test_a_write_that_goes_before_an_earlier_one():
    story = Story().add(1, "x", span=(1, 2)).add(2, "x", span=(3, 4))
    assert story.anomalies(x=[21, 11]) == {"real time"}


def test_a_read_in_another_order_than_the_final_one():
    story = Story().add(1, "x").add(2, "x").add(3, "", {"x": [21, 11]}, Told.ABORTED)
    assert story.anomalies(x=[11, 21]) == {"diverged read"}


def test_a_read_that_misses_its_own_write():
    story = Story().add(1, "x", {"x": []}, must_see={0: [11]})
    assert story.anomalies(x=[11]) == {"own write unseen"}


def test_half_commit():
    for told in (Told.COMMITTED, Told.UNKNOWN, None):
        assert Story().add(1, "xy", told=told).anomalies(x=[11], y=[]) == {"half commit"}


def test_a_commit_that_the_caller_heard_as_an_abort():
    story = Story().add(1, "x", told=Told.ABORTED)
    assert story.anomalies(x=[11]) == story.anomalies(x=["11@other"]) == {"aborted but committed"}


def test_a_commit_of_work_that_raised():
    assert Story().add(1, "x", doomed=True).anomalies(x=[11]) == {"doomed but committed"}


def test_an_operation_id_that_commits_twice():
    story = Story().add(1, "x", operation_id="order-1")
    assert story.anomalies(x=[11, "11@again"]) == {"committed twice"}


def test_a_call_that_applies_twice():
    assert Story().add(1, "x").anomalies(x=[11, 11]) == {"applied twice"}


def test_a_nested_transaction_commits_by_itself_for_each_attempt_of_its_root():
    story = Story().add(1, "x", told=Told.ABORTED).add(2, "y", told=None, root=1)
    assert story.anomalies(x=[], y=[21, "21@again"]) == set()


def test_the_answer_about_a_nested_transaction_is_checked_too():
    story = Story().add(1).add(2, "y", told=None, root=1)
    sighting = Sighting(2, "T2")
    story.history.answers[0].sightings.append(sighting)
    assert story.anomalies(y=[]) == {"lost commit"}
    sighting.aborted = True
    assert story.anomalies(y=[21]) == {"aborted but committed"}


def test_code_that_ran_in_the_wrong_transaction():
    for sighting in (Sighting(2, "T1"), Sighting(0, "T1"), Sighting(1, "T7"), Sighting(2, "")):
        story = Story().add(1).add(2, told=None, root=1)
        story.history.answers[0].sightings.append(sighting)
        assert story.anomalies() == {"wrong transaction"}


def test_money_that_is_made_or_overdrawn():
    story = Story().add(1, "xy", amounts=[-30, 30])
    assert story.anomalies({"x": 70, "y": 130}, x=[11], y=[12]) == set()
    assert story.anomalies({"x": 100, "y": 130}, x=[11], y=[12]) == {"wrong balance"}
    story = Story().add(1, "xy", amounts=[-130, 130])
    assert story.anomalies({"x": -30, "y": 230}, x=[11], y=[12]) == {"wrong balance"}


def test_an_element_that_nobody_appended():
    assert Story().add(1, "x").anomalies(x=[11], y=[11, 77]) == {"foreign element"}


def test_the_checker_imports_nothing_of_the_product():
    for module in (checker, dependencies, history):
        for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or alias.name for alias in node.names]
                packages = {name.partition(".")[0] for name in names}
                assert not packages & {"coordinator", "participant_sdk", "txcoord"}
