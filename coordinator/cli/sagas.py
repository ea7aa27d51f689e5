"""`txcoord sagas`."""

import click

from coordinator.cli.monitor import get_status
from coordinator.cli.remote import (
    address_option,
    ask,
    confirm,
    hand_down_options,
    json_option,
    yes_option,
)
from coordinator.cli.text import duration, print_facts, print_json, print_table, safe
from coordinator.core import counted
from txcoord.v1 import saga_pb2 as wire
from txcoord.wire import ids

_STATUSES = {
    name.removeprefix("SAGA_STATUS_").lower(): value
    for name, value in wire.SagaStatus.items()
    if value
}
_STATUS_NAMES = {value: name for name, value in _STATUSES.items()}


def _find(address: str, name: str) -> wire.Saga:
    """By saga id or operation id."""
    if ids.is_saga_id(name.strip().lower()):
        request = wire.GetSagaRequest(saga_id=name.strip().lower())
    else:
        request = wire.GetSagaRequest(operation_id=name)
    saga: wire.Saga = ask(address, "GetSaga", request).saga
    return saga


def _find_unfinished(address: str, name: str) -> wire.Saga:
    saga = _find(address, name)
    if not saga.HasField("next"):
        raise click.ClickException(f"Saga {saga.saga_id} is {_STATUS_NAMES[saga.status]} already.")
    return saga


@click.group(invoke_without_command=True)
@address_option
@json_option
@click.pass_context
def sagas(context: click.Context, /, address: str, as_json: bool) -> None:
    """List and steer sagas. An ID is a saga's own, or its operation id."""
    if context.invoked_subcommand is None:
        context.invoke(list_, address=address, as_json=as_json)
    else:
        hand_down_options(context)


@sagas.command("list")
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice(list(_STATUSES), case_sensitive=False),
    help="Only these. Repeatable.",
)
@click.option("--all", "everything", is_flag=True, help="Finished sagas too.")
@click.option("--limit", default=100, type=click.IntRange(1, 1000))
@click.option("--before", default="", metavar="SAGA_ID", help="Go on from an earlier listing.")
@address_option
@json_option
def list_(
    statuses: tuple[str, ...] | None,
    everything: bool,
    limit: int,
    before: str,
    address: str,
    as_json: bool,
) -> None:
    """List unfinished sagas, newest first."""
    names = statuses or (_STATUSES if everything else ())
    request = wire.ListSagasRequest(
        statuses=[_STATUSES[name] for name in names], limit=limit, before_id=before.strip()
    )
    response = ask(address, "ListSagas", request)
    if as_json:
        print_json(response)
    elif not response.sagas:
        click.echo("No such saga." if names else "No saga is unfinished. See also: list --all")
    else:
        print_table(
            ["ID", "OPERATION", "STATUS", "AGE", "NEXT", "OBSTACLE"],
            [
                (
                    saga.saga_id,
                    safe(saga.operation_id),
                    _STATUS_NAMES[saga.status],
                    duration(saga.age_ms),
                    _action(saga.next) if saga.HasField("next") else "",
                    safe(saga.next.obstacle, 80),
                )
                for saga in response.sagas
            ],
        )
        if response.more:
            click.echo(f"There are more. Go on with: list --before {response.sagas[-1].saga_id}")


@sagas.command()
@click.argument("name", metavar="ID")
@address_option
@json_option
def show(name: str, address: str, as_json: bool) -> None:
    """Show a saga's steps, and each attempt, result and error."""
    saga = _find(address, name)
    if as_json:
        print_json(saga)
        return
    facts: dict[str, object] = {
        "Saga": saga.saga_id,
        "Operation": safe(saga.operation_id),
        "Status": _STATUS_NAMES[saga.status],
        "Age": duration(saga.age_ms),
        "Turned back": saga.HasField("cause") and f"step {saga.cause.step}, {_error(saga.cause)}",
        "Next": saga.HasField("next") and _action(saga.next),
        "Key": saga.next.idempotency_key,
        "Obstacle": safe(saga.next.obstacle),
    }
    print_facts(facts)
    click.echo()
    print_table(
        ["STEP", "METHOD", "UNDO", "ARGUMENTS"],
        [
            (
                index,
                safe(f"{step.participant}.{step.method}"),
                safe(step.compensate) or ("(query)" if step.query else "(cannot be undone)"),
                safe(step.arguments_json, 200),
            )
            for index, step in enumerate(saga.steps)
        ],
    )
    if saga.history:
        click.echo()
        print_table(
            ["AFTER", "STEP", "METHOD", "OUTCOME", "ATTEMPTS", "RESULT OR ERROR"],
            [_event(saga, event) for event in saga.history],
        )


@sagas.command()
@click.argument("name", metavar="ID")
@address_option
def retry(name: str, address: str) -> None:
    """Make the next attempt now."""
    saga = _find_unfinished(address, name)
    ask(address, "RetrySaga", wire.RetrySagaRequest(saga_id=saga.saga_id))
    click.echo(f"Trying again: {_action(saga.next)}.")


@sagas.command()
@click.argument("name", metavar="[ID]", required=False)
@click.option("--all", "everything", is_flag=True, help="Every paused saga.")
@yes_option
@address_option
def resume(name: str | None, everything: bool, yes: bool, address: str) -> None:
    """Let sagas that a restore paused go on."""
    if everything == (name is not None):
        raise click.UsageError("Name one saga, or pass --all.")
    saga_id = "" if name is None else _find_unfinished(address, name).saga_id
    count = get_status(address).sagas["paused"] if everything else None
    what = "The saga" if count is None else counted(count, "saga")
    confirm(f"{what} will go on. Steps that ran after the backup was made will run again.", yes)
    request = wire.ResumeSagasRequest(saga_id=saga_id, all=everything, seen_count=count)
    click.echo(f"Sagas resumed: {ask(address, 'ResumeSagas', request).count:,}.")


@sagas.command()
@click.argument("name", metavar="ID")
@yes_option
@address_option
def cancel(name: str, yes: bool, address: str) -> None:
    """Stop a saga from going forward, and undo its steps."""
    saga = _find_unfinished(address, name)
    confirm(
        f"All that saga {saga.saga_id} has done will be undone. Next: {_action(saga.next)}.", yes
    )
    request = wire.CancelSagaRequest(saga_id=saga.saga_id, seen_step=saga.next.step)
    ask(address, "CancelSaga", request)
    click.echo(f"Saga {saga.saga_id} has turned back.")


@sagas.command("mark-done")
@click.argument("name", metavar="ID")
@click.option("--result", default="null", metavar="JSON", help="What later steps see.")
@yes_option
@address_option
def mark_done(name: str, result: str, yes: bool, address: str) -> None:
    """Record that you did by hand what a stuck or paused saga is to do next."""
    saga = _find_unfinished(address, name)
    confirm(f"This will count as done by hand, and will not run: {_action(saga.next)}.", yes)
    request = wire.MarkStepDoneRequest(
        saga_id=saga.saga_id,
        step=saga.next.step,
        compensation=saga.next.compensation,
        result_json=result,
    )
    ask(address, "MarkStepDone", request)
    click.echo(f"Marked as done: {_action(saga.next)}.")


def _action(action: wire.NextAction) -> str:
    verb = "undo step" if action.compensation else "step"
    return safe(f"{verb} {action.step} ({action.participant}.{action.method})")


def _event(saga: wire.Saga, event: wire.SagaEvent) -> tuple[object, ...]:
    step = saga.steps[event.step]
    if event.HasField("error"):
        detail = _error(event.error)
    else:
        result = event.result_json if event.compensation else saga.results_json[event.step]
        detail = safe(result, 200)
    kind = wire.SagaEventKind.Name(event.kind).removeprefix("SAGA_EVENT_KIND_")
    method = safe(step.compensate if event.compensation else step.method)
    outcome = kind.lower().replace("_", " ")
    return duration(event.after_ms), event.step, method, outcome, event.attempts, detail


def _error(error: wire.SagaError) -> str:
    return safe(f"{error.error_type or error.reason}: {error.message}")
