"""`txcoord doctor` and `txcoord recover`. They load the SDK and drivers only when they run."""

import asyncio
from functools import partial

import click
import msgspec
from click.core import ParameterSource

from coordinator.cli import unit
from coordinator.cli.databases.findings import Finding
from coordinator.cli.remote import NEEDS_ATTENTION, address_option, ask, json_option
from coordinator.cli.serve import configured_log
from coordinator.cli.text import print_json, safe
from coordinator.cli.values import POSTGRES_URL
from txcoord.storage.database_url import without_password

# The variable keeps a password out of the process list.
_url_argument = partial(click.argument, "url", envvar="DATABASE_URL")


@click.command()
@_url_argument(required=False)
@click.option("--log", "is_log", is_flag=True, help="URL is that of `serve --log`, and optional.")
@json_option
@click.pass_context
def doctor(context: click.Context, /, url: str | None, is_log: bool, as_json: bool) -> None:
    """Check a participant's database or Redis, or the log's database, and print each fix.

    It starts a participant and runs trial branches, which touch none of your tables.
    URL is the application's own, and defaults to $DATABASE_URL. Exits with 1 if a check fails.
    """
    from coordinator.cli.databases.checkup import examine, show
    from coordinator.cli.databases.connection import Database

    if is_log:
        # DATABASE_URL names the application's database, which must not pass for the log's.
        if context.get_parameter_source("url") is not ParameterSource.COMMANDLINE:
            url = configured_log(must_be_url=True)
        elif unit.is_meant():
            unit.rerun()
        url = POSTGRES_URL(url)
        from coordinator.cli.databases.log_checks import examine_log

        findings = asyncio.run(examine_log(url))
    elif url is None:
        raise click.UsageError("Give the database's URL, or set DATABASE_URL.")
    elif url.strip().lower().startswith(("redis:", "rediss:")):
        findings = _examine_redis(url)
    else:
        with Database(url) as database:
            findings = examine(database)
    passed = all(finding.level != "fail" for finding in findings)
    if as_json:
        print_json({"database": without_password(url), "passed": passed, "findings": findings})
    else:
        _print(show(findings))
    if not passed:
        raise SystemExit(1)


@click.command()
@_url_argument()
@click.option("--dry-run", is_flag=True, help="Show what would be done, and change nothing.")
@address_option
@json_option
def recover(url: str, dry_run: bool, address: str, as_json: bool) -> None:
    """Finish a database's prepared branches as the log decided, without its application.

    URL is the application's own, and defaults to $DATABASE_URL. The coordinator must be running.
    Exits with 3 if something is left for you to do.
    """
    from coordinator.cli.databases.connection import Database, DatabaseFailed
    from coordinator.cli.databases.recovery import Recovery, show

    with Database(url) as database:
        try:
            report = Recovery(database, partial(ask, address, "Reconcile"), dry_run).run()
        except DatabaseFailed as error:
            raise click.ClickException(f"Cannot use {database.title}: {error}") from None
    if as_json:
        fields = msgspec.structs.asdict(report)
        print_json({"database": database.title, "needs_attention": report.needs_attention} | fields)
    else:
        _print(show(report))
    if report.needs_attention:
        raise SystemExit(NEEDS_ATTENTION)


def _examine_redis(url: str) -> list[Finding]:
    from participant_sdk.state._locations import locate

    try:
        locate(url)
    except (ValueError, ModuleNotFoundError) as error:
        raise click.UsageError(str(error)) from None
    from coordinator.cli.databases.redis_checks import examine_redis

    return asyncio.run(examine_redis(url))


def _print(lines: list[str]) -> None:
    # Names come from the database, where anyone may have put control characters into them.
    for line in lines:
        click.echo(safe(line, width=len(line)))
