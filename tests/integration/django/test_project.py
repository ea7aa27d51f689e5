"""Runs `manage.py`. The behaviours inside a transaction are the cases in project/shop/cases."""

import re

import pytest
from django.core.management import call_command

PACKAGE = "participant_sdk.integrations.django"


def count_run(output):
    return int(re.search(r"^Ran (\d+) tests", output, re.MULTILINE)[1])


def test_the_cases_pass_on_psycopg_and_mariadb(manage):
    assert count_run(manage("test", "--noinput", "--pattern", "case_*.py")) > 70


def test_the_cases_pass_on_psycopg2_and_a_kept_database_works_again_in_parallel(
    manage, new_postgres
):
    variables = {"DRIVER": "psycopg2", "BILLING_URL": new_postgres().url}
    assert count_run(manage("test", "--keepdb", "shop.cases.case_engines", **variables)) > 25
    chosen = ("-k", "both_commit", "-k", "error_status", "shop.cases.case_atomic")
    assert count_run(manage("test", "--keepdb", "--parallel=2", *chosen, **variables)) == 2


def test_a_new_project_works_with_the_admin_and_djangos_options(manage, new_postgres, tmp_path):
    call_command("startproject", "new", tmp_path)
    with (tmp_path / "new" / "settings.py").open("a") as settings:
        settings.write("from stock_site.additions import add\nadd(globals())\n")
    output = manage("test", "stock_site.cases", folder=tmp_path, BILLING_URL=new_postgres().url)
    assert count_run(output) == 5


def test_commands_need_no_daemon_and_leave_the_database_alone(manage, postgres):
    migrate = "from django.core.management import call_command; call_command('migrate')"
    manage("shell", "-c", f"{migrate}; Item.objects.create(name='a')")
    assert postgres.query("select name, to_regclass('txcoord_stores') from shop_item") == [
        ("a", None)
    ]


def test_the_check_names_each_mistake(manage):
    change = f"""
DATABASES["twin"] = DATABASES["billing"] | {{"ATOMIC_REQUESTS": True}}
DATABASES["small"] = DATABASES["billing"] | {{"PARTICIPANT": "s", "TRANSACTION_POOL_SIZE": 0}}
DATABASES["number"] = DATABASES["billing"] | {{"PARTICIPANT": 7}}
del DATABASES["default"]["PARTICIPANT"]
DATABASES["stock"]["PARTICIPANT"] = "stock"
TXCOORD = {{"REQUIRE_HEADER": True, "ADRESS": "", "TIMEOUT": "soon"}}
MIDDLEWARE = ["{PACKAGE}.IdempotencyMiddleware"]
"""
    output = manage("check", fails=True, CHANGE=change)
    found = sorted(re.findall(r"txcoord\.(\w\d+)", output))
    assert found == ["E001", "E002", "E003", "E004", "E004", "E005", "E006", "E008", "E009", "W001"]
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("del DATABASES['default']['PARTICIPANT']; MIDDLEWARE = []; TXCOORD = {}", "has no PARTI"),
        ("DATABASES['billing']['PARTICIPANT'] = 'orders'", "are both PARTICIPANT 'orders'"),
        ("import django; django.VERSION = (6, 0, 0, 'final', 0)", "need Django 5.2"),
    ],
)
def test_a_server_with_a_wrong_set_up_does_not_start(manage, change, message):
    load = "from django.core.wsgi import get_wsgi_application as get; get()"
    assert message in manage("shell", "-c", load, fails=True, CHANGE=change).splitlines()[-1]


def test_a_crowd_in_both_directions_drains_through_two_small_pools(manage):
    change = "for a in ('default', 'billing'): DATABASES[a]['TRANSACTION_POOL_SIZE'] = 3"
    assert "Ran 1 test " in manage("test", "--noinput", "shop.cases.crowd", CHANGE=change)
