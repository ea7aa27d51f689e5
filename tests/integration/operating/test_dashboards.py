import json
import re
import subprocess

import aiohttp
import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.paths import ROOT
from tests.support.programs import require_program

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
PANELS = json.loads((ROOT / "deploy/grafana/dashboards/txcoord.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]

# For each alert: series, a minute apart, that must raise it alone, and some that must raise none.
CASES = {
    "TxcoordNotServing": {"txcoord_ready": ("0x40", "1x40")},
    "TxcoordInDoubt": {"txcoord_in_doubt_transactions": ("1x40", "0x40")},
    "TxcoordHeuristicOutcome": {"txcoord_heuristic_transactions": ("1x40", "0x40")},
    "TxcoordStuckCommits": {"txcoord_stuck_transactions": ("3x40", "0x20 3 0x20")},
    "TxcoordLogFailing": {"txcoord_log_failures_total": ("0x15 1x25", "4x40")},
    "TxcoordLogFull": {"txcoord_log_full": ("1x40", "0x40")},
    "TxcoordStalled": {"txcoord_stalled_transactions": ("0x15 90x25", "0x20 90 0x20")},
    "TxcoordLogFilling": {
        "txcoord_log_size_bytes": ("100+10x40", "100+10x5 150x35"),
        "txcoord_log_free_bytes": ("1000-10x40", "90000-10x5 89950x35"),
    },
    "TxcoordBranchesOverdue": {"txcoord_participant_in_doubt_branches": ("2x40", "0x19 2x2 0x20")},
    "TxcoordParticipantQuarantined": {"txcoord_quarantined_participants": ("1x40", "0x40")},
    "TxcoordParticipantDetached": {"txcoord_detached_participants": ("1x40", "0x19 1x2 0x20")},
    "TxcoordCallersInDoubt": {
        'txcoord_client_transactions_total{outcome="in_doubt"}': ("0x15 1x25", "0x40"),
        'txcoord_client_transactions_total{outcome="aborted"}': ("0x40", "0+600x40"),
    },
    "TxcoordManyAborts": {
        'txcoord_aborts_total{reason="deadlock"}': ("0+100x40", "0+10x40"),
        'txcoord_aborts_total{reason="application_error"}': ("0x40", "0+500x40"),
        'txcoord_transactions_total{outcome="committed"}': ("0+1000x40", "0+1000x40"),
    },
    "TxcoordLockTimeouts": {'txcoord_timeouts_total{kind="lock_acquire"}': ("0+5x40", "0x15 1x25")},
    "TxcoordPrepareTimeouts": {'txcoord_timeouts_total{kind="prepare"}': ("0+5x40", "0x15 1x25")},
    "TxcoordSlowLog": {
        'txcoord_log_write_seconds_bucket{le="0.1"}': ("0+50x40", "0+100x40"),
        'txcoord_log_write_seconds_bucket{le="1.0"}': ("0+100x40", "0+100x40"),
        'txcoord_log_write_seconds_bucket{le="+Inf"}': ("0+100x40", "0+100x40"),
    },
    "TxcoordSlowStorage": {
        'txcoord_participant_storage_seconds_bucket{le="0.1"}': ("0+50x40", "0+100x40"),
        'txcoord_participant_storage_seconds_bucket{le="1.0"}': ("0+100x40", "0+100x40"),
        'txcoord_participant_storage_seconds_bucket{le="+Inf"}': ("0+100x40", "0+100x40"),
    },
    "TxcoordOverloaded": {'txcoord_refusals_total{reason="overloaded"}': ("0+5x40", "0x40")},
    "TxcoordSagasWaiting": {
        "txcoord_stuck_sagas": ("0x40", "0x40"),
        "txcoord_paused_sagas": ("2x40", "0x40"),
    },
    "TxcoordCallsWaiting": {'txcoord_pending_calls{status="stuck"}': ("1x40", "0x40")},
    "TxcoordNoStandby": {
        'txcoord_role{role="standby"}': ("0x40", "1x19 0x2 1x20"),
        "txcoord_log_shared": ("1x40", "1x40"),
    },
    "TxcoordFrequentTakeovers": {"txcoord_takeovers_total": ("0+1x40", "0x15 3x25")},
    "TxcoordCallersRefused": {
        'txcoord_refusals_total{reason="unauthenticated"}': ("0+5x40", "0x15 1x25")
    },
    "TxcoordCertificateExpiring": {
        "txcoord_certificate_remaining_seconds": ("900000x40", "50000x40"),
        "txcoord_certificate_lifetime_seconds": ("7776000x40", "86400x40"),
    },
}


def promtool(*words):
    command = [require_program("promtool", "prometheus"), *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
async def families(world):
    """What a daemon and an application export before any transaction has run."""
    await world.start(world.counter("a"))
    async with aiohttp.request("GET", f"http://{world.daemon.http_address}/metrics") as response:
        text = await response.text() + generate_latest().decode()
    found = text_string_to_metric_families(text)
    return [f for f in found if f.name.startswith("txcoord_") and not f.name.endswith("_created")]


def test_each_alert_fires_on_its_own_trouble_alone(tmp_path):
    def case(alert, series, is_firing):
        values = {"txcoord_ready": "1x40"} | {s: pair[not is_firing] for s, pair in series.items()}
        expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] * is_firing
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "name": f"{alert}, {'firing' if is_firing else 'quiet'}",
            "interval": "1m",
            "input_series": [{"series": s, "values": v} for s, v in values.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "21m", "exp_samples": expected}],
        }

    assert CASES.keys() == RULES.keys()
    tests = [case(*item, is_firing) for item in CASES.items() for is_firing in (True, False)]
    (tmp_path / "t.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("test", "rules", tmp_path / "t.yml")


def test_not_serving_watches_each_deployment_by_itself(tmp_path):
    def daemon(job, instance, state, is_shared=False):
        """`state` is from the tenth minute on."""
        ready = {"leads": "1x30", "stands by": "0x30", "is dead": "stale"}[state]
        is_up = state != "is dead"
        values = {
            "txcoord_ready": f"1x9 {ready}",
            "txcoord_log_shared": f"{is_shared:d}x9 {f'{is_shared:d}x30' if is_up else 'stale'}",
            "up": f"1x9 {is_up:d}x30",
        }
        labels = f'{{job="{job}",instance="{instance}"}}'
        return [{"series": name + labels, "values": v} for name, v in values.items()]

    def case(daemons, *firing):
        query = 'count by (job, instance) (ALERTS{alertname="TxcoordNotServing"})'
        expected = [{"labels": labels, "value": 1} for labels in firing]
        return {
            "interval": "1m",
            "input_series": [series for words in daemons for series in daemon(*words)],
            "promql_expr_test": [{"expr": query, "eval_time": "30m", "exp_samples": expected}],
        }

    tests = [
        case([("eu", "a", "leads"), ("us", "b", "leads")]),
        case([("eu", "a", "leads"), ("us", "b", "is dead")], '{job="us"}'),
        case([("all", "a", "leads"), ("all", "b", "is dead")], '{job="all",instance="b"}'),
        case([("eu", "a", "leads", True), ("eu", "b", "is dead", True)]),
        case([("eu", "a", "leads", True), ("eu", "b", "stands by", True)]),
        case([("eu", "a", "stands by", True), ("eu", "b", "is dead", True)], '{job="eu"}'),
        case([], "{}"),
    ]
    (tmp_path / "t.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("test", "rules", tmp_path / "t.yml")


def test_every_query_of_the_dashboard_parses(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in QUERIES]
    rules = [{"record": f"query:n{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "r.yml").write_text(yaml.safe_dump({"groups": [{"name": "g", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "r.yml", ALERTS)


def test_every_series_label_and_value_that_they_use_is_exported(families):
    samples = [sample for family in families for sample in family.samples]
    for query in (*QUERIES, *(rule["expr"] for rule in RULES.values())):
        labels = {"job", "instance"}
        selectors = re.findall(r"(txcoord_\w+)(?:\{(.*?)\})?", query)
        assert selectors
        for name, matchers in selectors:
            exported = [s.labels for s in samples if s.name == name]
            assert exported, name
            labels.update(*exported)
            for label, values in re.findall(r'(\w+)[=!~]+"([^$"]*)"', matchers):
                assert set(values.split("|")) <= {found.get(label) for found in exported}, query
        for grouping in re.findall(r"by \((.*?)\)", query):
            assert set(grouping.split(", ")) <= labels, query


def test_each_alert_links_to_its_section_of_the_runbook():
    sections = re.findall(
        r"^## (\w+)$", (ROOT / "docs/operate/runbook.md").read_text(), re.MULTILINE
    )
    links = [rule["annotations"]["runbook"] for rule in RULES.values()]
    assert links == [f"docs/operate/runbook.md#{section.lower()}" for section in sections]
    assert sections == list(RULES)


def test_the_docs_list_every_metric_and_no_other(families):
    listed = re.findall(
        r"^\| `(txcoord_\w+)", (ROOT / "docs/operate/monitoring.md").read_text(), re.M
    )
    assert set(listed) == {f.name + "_total" * (f.type == "counter") for f in families}
