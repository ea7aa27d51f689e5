import re

from tests.support.paths import ROOT

INTERNALS = ROOT / "docs/internals"
SECTIONS = re.findall(
    r"^### (\d+)\. (.*?)(?=^##|\Z)", (INTERNALS / "rules.md").read_text(), re.MULTILINE | re.DOTALL
)
RULES = {int(number): text for number, text in SECTIONS}
FOLDERS = {"Coordinator": "coordinator", "SDK": "participant_sdk"}


def named(rule, label):
    item = re.search(rf"^- \*\*{label}:\*\*.*(\n  .*)*", RULES[rule], re.MULTILINE)
    return re.findall(r"`(.+?)`", item[0]) if item else []


def sources(*folders):
    return [path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py")]


def test_the_rules_are_numbered_without_a_gap_or_a_repeat():
    assert [int(number) for number, _ in SECTIONS] == list(range(1, 28))


def test_every_rule_names_files_that_exist():
    for rule in RULES:
        files = [ROOT / FOLDERS[side] / name for side in FOLDERS for name in named(rule, side)]
        assert files, rule
        assert [file for file in files if not file.is_file()] == []


def test_every_rule_names_tests_that_exist():
    defined = set(re.findall(r"def (test_\w+)", "".join(sources("tests"))))
    for rule in RULES:
        assert named(rule, "Tests"), rule
        assert set(named(rule, "Tests")) - defined == set()


def test_the_hardest_rules_take_at_most_five_files_on_each_side():
    for rule in (2, 6, 11, 15, 18):
        for side in FOLDERS:
            assert 1 <= len(named(rule, side)) <= 5, (rule, side)


def test_every_rule_that_a_comment_cites_is_on_the_page():
    text = "".join(sources("coordinator", "participant_sdk", "txcoord", "tests"))
    citations = re.findall(r"\b[Rr]ules? (\d+(?:(?:, |,? and |-)\d+)*)", text)
    cited = {int(number) for citation in citations for number in re.findall(r"\d+", citation)}
    assert cited
    assert cited - RULES.keys() == set()


def test_every_path_that_the_other_internal_pages_name_exists():
    text = "".join(page.read_text() for page in INTERNALS.glob("*.md"))
    paths = re.findall(r"`((?:coordinator|participant_sdk|txcoord|proto|tests)/[\w/.]*)`", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
