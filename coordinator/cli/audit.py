"""`txcoord audit`."""

import click

from coordinator.cli.remote import address_option, ask, json_option
from coordinator.cli.text import print_json, print_table
from txcoord.v1 import access_pb2 as wire


@click.command()
@click.option("--limit", default=50, type=click.IntRange(min=1), help="How many records to show.")
@address_option
@json_option
def audit(limit: int, address: str, as_json: bool) -> None:
    """List what operators have changed, newest first."""
    records: list[wire.AuditRecord] = []
    while len(records) < limit:
        request = wire.ListAuditRecordsRequest(
            limit=min(limit - len(records), 1000), before=records[-1].number if records else 0
        )
        if not (page := ask(address, "ListAuditRecords", request).records):
            break
        records += page
    if as_json:
        print_json(wire.ListAuditRecordsResponse(records=records))
    elif not records:
        click.echo("No operator has changed anything yet.")
    else:
        print_table(
            ["TIME", "WHO", "FROM", "ACTION", "SUBJECT", "DETAIL"],
            [(r.time, r.identity or "-", r.origin, r.action, r.subject, r.detail) for r in records],
        )
