import re

from tests.support.paths import ROOT

PAGE = (ROOT / "docs" / "guarantees.md").read_text()


def test_every_test_that_the_guarantees_name_exists():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    defined = set(re.findall(r"^ *(?:async )?def (test_\w+)", source, re.MULTILINE))
    assert set(re.findall(r"`(test_\w+)`", PAGE)) - defined == set()


def test_every_promise_names_a_test():
    promised = PAGE.partition("## Promised")[2].partition("\n## ")[0]
    rows = [
        row for row in re.findall(r"^\| .*", promised, re.MULTILINE) if "| Held by |" not in row
    ]
    assert rows
    assert [row for row in rows if "`test_" not in row] == []
