"""`txcoord status` and `list`."""

from collections.abc import Mapping
from typing import Any

import click

from coordinator.cli.remote import NEEDS_ATTENTION, address_option, ask, json_option
from coordinator.cli.text import duration, print_facts, print_json, print_table, safe
from txcoord.v1 import monitor_pb2 as wire
from txcoord.v1.saga_pb2 import SagaStatus

_PAGE = 1_000
_UNDECIDED = ("STARTING", "ACTIVE", "PREPARING", "DECIDING")
_KINDS = {
    "open": (*_UNDECIDED, "CONFIRMING", "STUCK"),
    "undecided": _UNDECIDED,
    "in-doubt": ("IN_DOUBT",),
    "stuck": ("STUCK",),
    "heuristic": ("HEURISTIC",),
}


class NoSingleMatch(click.ClickException):
    """A search found nothing, or several things."""


def state_name(state: wire.TransactionState.ValueType) -> str:
    name = wire.TransactionState.Name(state).removeprefix("TRANSACTION_STATE_")
    return name.lower().replace("_", " ")


def look_up(address: str, transaction_id: str) -> wire.GetTransactionResponse:
    request = wire.GetTransactionRequest(transaction_id=transaction_id.strip().lower() or "''")
    report: wire.GetTransactionResponse = ask(address, "GetTransaction", request)
    return report


def search(address: str, request: wire.SearchRequest) -> wire.Match:
    """The one match. With none or several, the error says what there is to know."""
    response = ask(address, "Search", request)
    remarks = [*(f"Warning: {text}" for text in response.warnings), *response.notes]
    if len(response.matches) == 1:
        for remark in remarks:
            click.echo(safe(remark), err=True)
        match: wire.Match = response.matches[0]
        return match
    name = repr(request.text.strip())
    lines = [f"No commit is on record for {name}."]
    if response.matches:
        lines = [f"Several things go by {name}. Give the id of one:"]
        lines += map(_outline, response.matches)
    raise NoSingleMatch("\n".join(map(safe, lines + remarks)))


def _outline(match: wire.Match) -> str:
    found: Any = match.saga if match.HasField("saga") else match.transaction
    if match.HasField("saga"):
        name, state = found.saga_id, SagaStatus.Name(found.status).rpartition("_")[2].lower()
    else:
        name, state = found.transaction_id, state_name(found.state)
    owner = f' by "{match.identity}"' if match.identity else ""
    return f"  {name}  {state}  {found.operation_id}{owner}"


@click.command()
@address_option
@json_option
def status(address: str, as_json: bool) -> None:
    """Say what needs attention. Exits with 3 if anything does."""
    report = ask(address, "GetStatus", wire.GetStatusRequest())
    if as_json:
        print_json(report)
    else:
        _print_status(address, report)
    if report.concerns:
        raise click.exceptions.Exit(NEEDS_ATTENTION)


def _counts(by_status: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {name}" for name, n in sorted(by_status.items()) if n)


def _print_status(address: str, report: wire.GetStatusResponse) -> None:
    oldest = f" (the oldest {duration(report.oldest_age_s * 1000)})" if report.open else ""
    print_facts(
        {
            "Coordinator": f"{'stopping' if report.stopping else 'serving'} at {address}, "
            f"log {report.log_id}, epoch {report.epoch_id}",
            "Version": report.version,
            "Certificate": report.certificate_expires and f"expires {report.certificate_expires}",
            "Leader": _leader(report.leadership) if report.HasField("leadership") else "",
            "Transactions": f"{report.open:,} open{oldest}, {report.stuck:,} stuck, "
            f"{report.in_doubt:,} in doubt, {report.heuristic:,} heuristic",
            "Participants": f"{report.attached:,} of {report.participants:,} attached",
            "Sagas": _counts(report.sagas)
            + (f" ({report.waiting_sagas:,} waiting)" if report.waiting_sagas else ""),
            "Enqueued calls": _counts(report.enqueued_calls),
            "Contended": ", ".join(
                f"{k.key!r} at {k.participant} ({k.waits:,})" for k in report.contended_keys[:3]
            ),
        }
    )
    click.echo("\nNeeds attention:" if report.concerns else "\nNothing needs attention.")
    for concern in report.concerns:
        click.echo(f"  - {safe(concern.text)}")
        if concern.command:
            click.echo(f"      {safe(concern.command)}")
    if more := report.concern_count - len(report.concerns):
        click.echo(f"  And {more:,} more. See: txcoord participants")


def _leader(view: wire.Leadership) -> str:
    replication = "synchronous" if view.synchronous else "not synchronous"
    return f"{view.leader}, with a lease of {view.lease_s:g} s; replication is {replication}"


class _Kind(click.Choice[str]):
    def normalize_choice(self, choice: object, ctx: click.Context | None) -> str:
        return str(choice).strip().lower().replace("_", "-").replace(" ", "-")


@click.command("list")
@click.argument("kinds", nargs=-1, type=_Kind(list(_KINDS)))
@click.option("--participant", default="", metavar="NAME", help="Only those that involve it.")
@click.option("--limit", default=100, type=click.IntRange(min=0), help="0 lists all.")
@click.option("--ids", "ids_only", is_flag=True, help="Print only the ids.")
@address_option
@json_option
def list_(
    kinds: tuple[str, ...],
    participant: str,
    limit: int,
    ids_only: bool,
    address: str,
    as_json: bool,
) -> None:
    """List transactions that are open, in doubt, stuck or heuristic, oldest first."""
    states = [f"TRANSACTION_STATE_{state}" for kind in kinds for state in _KINDS[kind]]
    request = wire.ListTransactionsRequest(
        states=map(wire.TransactionState.Value, states), participant=participant
    )
    listing = wire.ListTransactionsResponse()
    rows = listing.transactions
    while True:
        request.limit = min(limit - len(rows), _PAGE) if limit else _PAGE
        page = ask(address, "ListTransactions", request)
        rows.extend(page.transactions)
        listing.remaining = page.remaining
        if not page.remaining or len(rows) == limit:
            break
        request.after_id = rows[-1].transaction_id
    if as_json:
        print_json(listing)
        return
    if ids_only:
        for row in rows:
            click.echo(row.transaction_id)
    elif rows:
        print_table(["ID", "STATE", "AGE", "PARTICIPANTS", "WAITING FOR"], map(_cells, rows))
    else:
        wanted = " or ".join(kinds).replace("-", " ") or "open, in doubt, stuck or heuristic"
        where = f' at "{safe(participant)}"' if participant else ""
        click.echo(f"No transaction is {wanted}{where}.")
    if listing.remaining:
        click.echo(f"And {listing.remaining:,} more. --limit 0 lists all.", err=True)


def _cells(row: wire.TransactionSummary) -> tuple[str, ...]:
    age = duration(row.age_s * 1000) if row.HasField("age_s") else "-"
    names = (", ".join(names) or "-" for names in (row.participants, row.waiting_for))
    return row.transaction_id, state_name(row.state), age, *names
