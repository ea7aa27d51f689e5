"""Every rule of `txcoord conform` on every participant. `make soak ARGS=languages` runs this."""

import pytest

from tests.integration.languages.copies import (
    ALLOWED,
    BROKEN,
    BROKEN_ON_SQL,
    PYTHON_BANK,
    conform,
    explain,
    node_bank,
    not_passed,
)


async def test_node_passes(node_example):
    verdicts = await conform(node_bank(node_example))
    assert not_passed(verdicts) == {}, explain(verdicts)


async def test_node_on_postgres_passes_and_leaves_nothing_prepared(node_example, postgres):
    verdicts = await conform(node_bank(node_example, url=postgres.url))
    assert not_passed(verdicts) == {"read-locks": "skipped", "waits": "skipped"}, explain(verdicts)
    assert postgres.prepared() == []


async def test_python_on_state_passes():
    verdicts = await conform(PYTHON_BANK)
    assert not_passed(verdicts) == {}, explain(verdicts)


@pytest.mark.parametrize(("server", "driver"), [("postgres", "asyncpg"), ("mariadb", "asyncmy")])
async def test_python_on_sql_passes(server, driver, request):
    database = request.getfixturevalue(server)
    database.query("create table accounts (name varchar(64) primary key, balance bigint)")
    verdicts = await conform([*PYTHON_BANK, database.driver_url(driver)])
    assert set(not_passed(verdicts).values()) == {"skipped"}, explain(verdicts)
    assert database.prepared() == []


@pytest.mark.parametrize("name", ALLOWED)
async def test_what_the_protocol_allows_passes(name, node_example):
    verdicts = await conform(node_bank(node_example, ALLOWED[name]))
    optional = {"side-by-side" if name == "has_one_lock" else "waits": "skipped"}
    assert not_passed(verdicts) in ({}, optional), explain(verdicts)


@pytest.mark.parametrize("name", BROKEN)
async def test_a_broken_copy_fails_its_rule(name, node_example):
    rule, replacements = BROKEN[name]
    verdicts = await conform(node_bank(node_example, replacements), rule, answer_s=3)
    assert verdicts[rule].result == "failed"
    assert verdicts[rule].exchange and "did not attach" not in verdicts[rule].cause


@pytest.mark.parametrize("name", BROKEN_ON_SQL)
async def test_a_broken_copy_on_postgres_fails_its_rule(name, node_example, postgres):
    rule, replacements = BROKEN_ON_SQL[name]
    verdicts = await conform(node_bank(node_example, replacements, postgres.url), rule)
    assert verdicts[rule].result == "failed"


async def test_one_that_does_not_come_back_fails_the_rule_and_ends_the_check(node_example):
    command = node_bank(node_example, {"setTimeout(attach, ": "setTimeout(() => {}, 1e6 + "})
    verdicts = await conform(command, "keep-prepared", "not-found", attach_s=10)
    assert not_passed(verdicts) == {"keep-prepared": "failed", "not-found": "not tried"}
    assert "No Hello came" in verdicts["keep-prepared"].cause


async def test_waits_that_come_late_are_still_checked(node_example):
    late = "setTimeout(() => send({ waits: { waits } }), waits.length && invoked > 5 ? 1500 : 0);"
    replacements = {
        "let outbox = [];": "let outbox = [], invoked = 0;",
        "  invoke(invoke) {": "invoke(invoke) { invoked++;",
        "outbox.push({ waits: { waits } });": late,
    }
    command = node_bank(node_example, replacements)
    verdicts = await conform(command, "no-blocking", "commit", "waits")
    assert not_passed(verdicts) == {}, explain(verdicts)
