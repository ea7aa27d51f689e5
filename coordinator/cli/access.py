"""`txcoord token` and `audit`: who may do what, and who has done what."""

from pathlib import Path

import click

from coordinator.cli.remote import address_option, ask, confirm, json_option, yes_option
from coordinator.cli.serve import serve_options
from coordinator.cli.text import print_json, print_table, safe
from coordinator.core import counted, id_in
from coordinator.server import bootstrap as inbox
from txcoord.v1 import access_pb2 as wire
from txcoord.wire.failures import Refused

_ROLES = ("client", "participant", "monitor", "backup", "admin")


@click.group()
def token() -> None:
    """Make, list and revoke tokens."""


@token.command(context_settings={"ignore_unknown_options": True})
@click.option("--name", default="admin", help="The token's identity.")
@click.argument("arguments", metavar="[SERVE_OPTIONS]...", nargs=-1, type=click.UNPROCESSED)
def bootstrap(name: str, arguments: tuple[str, ...]) -> None:
    """Make an admin token without having one: the first, or in place of a lost one.

    Run it on the daemon's machine, as its user or as root. The daemon may be running or not.
    Of several daemons, choose the leader. It finds the data folder as `serve` does, by
    --data-dir or --config. Root needs neither for the systemd unit.
    """
    options = serve_options(list(arguments))
    folder: Path = options["data_dir"]
    is_new = not folder.exists()
    try:
        text = inbox.leave(folder, name.strip())
    except Refused as refusal:
        raise click.UsageError(str(refusal)) from None
    except OSError as error:
        raise click.ClickException(
            f"Cannot write to {folder}: {error.strerror}. Run this as the daemon's user, or root."
        ) from None
    click.echo(text)
    click.echo(
        f"This admin token is for the daemon whose data folder is {folder}"
        f"{', which is new' if is_new else ''}. It is shown only once. "
        "That daemon now needs a token of every caller, unless it has --auth optional.",
        err=True,
    )
    if options["log"]:
        click.echo("If that daemon is a standby, the token works only once it has led.", err=True)


@token.command()
@click.argument("name")
@click.option("--role", required=True, type=click.Choice(_ROLES, case_sensitive=False))
@click.option(
    "--participant",
    "participants",
    multiple=True,
    metavar="NAME",
    help="Let it use only this participant, or its partitions. Repeat for more.",
)
@address_option
@json_option
def create(
    name: str, role: str, participants: tuple[str, ...], address: str, as_json: bool
) -> None:
    """Make a token for the identity NAME, and print it.

    A participant's token needs the participant's name. One for "bank" also serves "bank/3-of-8"
    and its other partitions. To rotate a token, make another with the same name, and then revoke
    the old one.
    """
    request = wire.CreateTokenRequest(
        name=name.strip(),
        role=wire.Role.Value(f"ROLE_{role.upper()}"),
        participants=[participant.strip() for participant in participants],
    )
    response = ask(address, "CreateToken", request)
    if as_json:
        print_json(response)
    else:
        click.echo(response.token)
        click.echo(f"Token {response.info.id} is shown only once.", err=True)


@token.command("list")
@address_option
@json_option
def list_tokens(address: str, as_json: bool) -> None:
    """List the tokens that work, without their secrets."""
    tokens = _tokens(address)
    if as_json:
        print_json(wire.ListTokensResponse(tokens=tokens))
        return
    print_table(
        ["ID", "NAME", "ROLE", "LIMITED TO", "CREATED"],
        [(t.id, t.name, _role(t), ", ".join(t.participants) or "-", t.created) for t in tokens],
    )


def _tokens(address: str) -> list[wire.TokenInfo]:
    pages = [ask(address, "ListTokens", wire.ListTokensRequest())]
    while pages[-1].next_page:
        pages.append(ask(address, "ListTokens", wire.ListTokensRequest(page=pages[-1].next_page)))
    return sorted((t for page in pages for t in page.tokens), key=lambda t: (t.name, t.created))


@token.command()
@click.argument("token_id", metavar="ID")
@address_option
@yes_option
def revoke(token_id: str, address: str, yes: bool) -> None:
    """Withdraw a token, and end its streams. ID is from `token list`, or the whole token."""
    token_id = token_id.strip().lower()
    request = wire.RevokeTokenRequest(id=id_in(token_id) or token_id)
    tokens = _tokens(address)
    # The daemon says what is wrong with any other id.
    for info in (t for t in tokens if t.id == request.id):
        others = sum(t.name == info.name for t in tokens) - 1
        left = counted(others, "other token") if others else "no other token, and will be shut out"
        confirm(
            f'Token {info.id} of {_role(info)} "{info.name}" will stop working for good, and its '
            f'open transactions will abort. "{info.name}" has {left}.',
            yes,
        )
    info = ask(address, "RevokeToken", request).info
    click.echo(f'Token {info.id} of {_role(info)} "{safe(info.name)}" is revoked.')


def _role(info: wire.TokenInfo) -> str:
    return wire.Role.Name(info.role).removeprefix("ROLE_").lower()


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
