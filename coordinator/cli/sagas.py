"""`txcoord sagas`."""

import click

from coordinator.cli.monitor import NoSingleMatch, search
from coordinator.cli.remote import (
    address_option,
    ask,
    confirm,
    json_option,
    run_group,
    yes_option,
)
from coordinator.cli.text import duration, print_facts, print_json, print_table, safe
from coordinator.core import counted
from txcoord.v1 import saga_pb2 as wire
from txcoord.v1.monitor_pb2 import GetStatusRequest, SearchRequest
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
def sagas(context: click.Context, /, **_: object) -> None:
    """List and steer sagas and enqueued calls. An ID is a saga's own, or its operation id."""
    run_group(context, default=list_)


@sagas.command("list")
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice(list(_STATUSES), case_sensitive=False),
    help="Only these. Repeatable.",
)
@click.option("--all", "everything", is_flag=True, help="Finished sagas too.")
@click.option("--enqueued", is_flag=True, help="Enqueued calls, in place of sagas.")
@click.option("--limit", default=100, type=click.IntRange(1, 1000))
@click.option("--before", default="", metavar="SAGA_ID", help="Go on from an earlier listing.")
@address_option
@json_option
def list_(
    statuses: tuple[str, ...] | None,
    everything: bool,
    enqueued: bool,
    limit: int,
    before: str,
    address: str,
    as_json: bool,
) -> None:
    """List unfinished sagas, newest first."""
    names = statuses or (_STATUSES if everything else ())
    request = wire.ListSagasRequest(
        statuses=[_STATUSES[name] for name in names],
        limit=limit,
        before_id=before.strip(),
        enqueued=enqueued,
    )
    response = ask(address, "ListSagas", request)
    if as_json:
        print_json(response)
    elif not response.sagas:
        what = ("older " if before else "") + ("enqueued call" if enqueued else "saga")
        if statuses:
            click.echo(f"No {what} is {' or '.join(statuses)}.")
        elif enqueued:
            click.echo(f"Every {what} has been delivered.")
        elif everything:
            click.echo(f"No {what} is on record.")
        else:
            click.echo(f"No {what} is unfinished. See also: list --all, list --enqueued")
    else:
        print_table(
            ["ID", "ORDER KEY" if enqueued else "OPERATION", "STATUS", "AGE", "NEXT", "OBSTACLE"],
            [
                (
                    saga.saga_id,
                    safe(saga.order_key if enqueued else saga.operation_id),
                    _status(saga),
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
    try:
        saga, identity = _find(address, name), ""
    except click.ClickException as not_own:
        # An operator may search the operation ids of others.
        try:
            match = search(address, SearchRequest(text=name))
        except click.ClickException as error:
            raise error if isinstance(error, NoSingleMatch) else not_own from None
        if not match.HasField("saga"):
            message = f"That is a transaction. Run: txcoord show {match.transaction.transaction_id}"
            raise click.ClickException(message) from None
        saga, identity = match.saga, match.identity
    if as_json:
        print_json(saga)
    else:
        print_saga(saga, identity)


def print_saga(saga: wire.Saga, identity: str) -> None:
    function = saga.function
    facts: dict[str, object] = {
        "Enqueued call" if saga.enqueued else "Saga": saga.saga_id,
        "Function": saga.HasField("function")
        and safe(f"{function.participant}.{function.method} {function.arguments_json}", 300),
        "Order key": safe(saga.order_key),
        "Operation": safe(saga.operation_id),
        "Begun by": identity,
        "Status": _status(saga),
        "Result": safe(saga.result_json, 200),
        "Age": duration(saga.age_ms),
        "Turned back": saga.HasField("cause") and f"step {saga.cause.step}, {_error(saga.cause)}",
        "Next": saga.HasField("next") and _action(saga.next),
        "Key": saga.next.idempotency_key,
        "Obstacle": safe(saga.next.obstacle),
        "Unused signals": safe(", ".join(saga.unused_signals)),
    }
    print_facts(facts)
    click.echo()
    print_table(
        ["STEP", "METHOD", "UNDO", "ARGUMENTS"],
        [_step(index, step, saga.enqueued) for index, step in enumerate(saga.steps)],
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
    """Let sagas and enqueued calls that a restore paused go on."""
    if everything == (name is not None):
        raise click.UsageError("Name one saga, or pass --all.")
    saga_id = "" if name is None else _find_unfinished(address, name).saga_id
    report = ask(address, "GetStatus", GetStatusRequest()) if everything else None
    count = report.sagas["paused"] + report.enqueued_calls["paused"] if report else None
    what = "The saga" if count is None else counted(count, "saga")
    confirm(f"{what} will go on. Steps that ran after the backup was made will run again.", yes)
    request = wire.ResumeSagasRequest(saga_id=saga_id, all=everything, seen_count=count)
    click.echo(f"Sagas resumed: {ask(address, 'ResumeSagas', request).count:,}.")


@sagas.command()
@click.argument("name", metavar="ID")
@click.argument("signal_name", metavar="SIGNAL")
@click.argument("value", metavar="[JSON]", default="null")
@click.option("--signal-id", default="", help="Makes it safe to repeat the command.")
@address_option
def signal(name: str, signal_name: str, value: str, signal_id: str, address: str) -> None:
    """Send a saga a signal. This takes a token of the identity that started it."""
    request = wire.SignalSagaRequest(
        saga_id=_find(address, name).saga_id,
        name=signal_name,
        value_json=value,
        signal_id=signal_id,
    )
    had_it = ask(address, "SignalSaga", request).replayed
    click.echo(
        f"Saga {request.saga_id} {'had the signal already' if had_it else 'has the signal'}."
    )


@sagas.command()
@click.argument("name", metavar="ID")
@yes_option
@address_option
def discard(name: str, yes: bool, address: str) -> None:
    """Give up an enqueued call, and let the next one with its order key go."""
    call = _find_unfinished(address, name)
    if call.enqueued:
        what = safe(f"{call.next.participant}.{call.next.method}")
        confirm(f"The call to {what} will not be made, though its transaction committed.", yes)
    ask(address, "DiscardCall", wire.DiscardCallRequest(saga_id=call.saga_id))
    click.echo(f"Discarded {call.saga_id}.")


@sagas.command()
@click.argument("name", metavar="ID")
@click.option("--own", is_flag=True, help="As the identity that started it, not as an operator.")
@yes_option
@address_option
def cancel(name: str, own: bool, yes: bool, address: str) -> None:
    """Stop a saga from going forward, and undo its steps."""
    saga = _find_unfinished(address, name)
    confirm(
        f"All that saga {saga.saga_id} has done will be undone. Next: {_action(saga.next)}.", yes
    )
    if own:
        ask(address, "CancelOwnSaga", wire.CancelOwnSagaRequest(saga_id=saga.saga_id))
    else:
        request = wire.CancelSagaRequest(saga_id=saga.saga_id, seen_step=saga.next.step)
        ask(address, "CancelSaga", request)
    click.echo(f"Saga {saga.saga_id} has turned back.")


@sagas.command("mark-done")
@click.argument("name", metavar="ID")
@click.option("--result", default="null", metavar="JSON", help="What later steps see.")
@click.option("--step", type=click.IntRange(0), help="Which step of a parallel group.")
@yes_option
@address_option
def mark_done(name: str, result: str, step: int | None, yes: bool, address: str) -> None:
    """Record that you did by hand what a stuck or paused saga is to do next."""
    saga = _find_unfinished(address, name)
    action = saga.next
    if step is not None and step != action.step:
        if step >= len(saga.steps):
            raise click.ClickException(f"Saga {saga.saga_id} has no step {step}.")
        call = saga.steps[step]
        action = wire.NextAction(step=step, participant=call.participant, method=call.method)
    confirm(f"This will count as done by hand, and will not run: {_action(action)}.", yes)
    request = wire.MarkStepDoneRequest(
        saga_id=saga.saga_id,
        step=action.step,
        compensation=action.compensation,
        function=action.asks_function,
        result_json=result,
    )
    ask(address, "MarkStepDone", request)
    click.echo(f"Marked as done: {_action(action)}.")


def _status(saga: wire.Saga) -> str:
    name = _STATUS_NAMES[saga.status]
    if saga.parked:
        return f"{name} (parked)"
    return f"{name} (waiting)" if saga.next.HasField("wait") else name


def _wait(wait: wire.SagaWait) -> str:
    what = f'wait for "{wait.signal}"' if wait.signal else "sleep"
    return f"{what}, {duration(wait.duration_ms)}" if wait.HasField("duration_ms") else what


def _step(index: int, step: wire.SagaStep, is_enqueued: bool) -> tuple[object, ...]:
    if step.HasField("wait"):
        return index, safe(_wait(step.wait)), "", ""
    undo = {
        "query": "(query)",
        "irreversible": "(cannot be undone)",
        "as_declared": "(as declared)",
    }
    return (
        f"{index} (with {index - 1})" if step.with_previous else index,
        safe(f"{step.participant}.{step.method}"),
        "" if is_enqueued else undo.get(step.WhichOneof("undo") or "", safe(step.compensate)),
        safe(step.arguments_json, 200),
    )


def _action(action: wire.NextAction) -> str:
    what = f"{action.participant}.{action.method}" if action.method else _wait(action.wait)
    if action.asks_function:
        return safe(f"the rest of the function {what}, from step {action.step}")
    if action.method and action.HasField("wait"):
        what += f", in {duration(action.wait.duration_ms)}"
    return safe(f"{'undo step' if action.compensation else 'step'} {action.step} ({what})")


def _event(saga: wire.Saga, event: wire.SagaEvent) -> tuple[object, ...]:
    step = saga.steps[event.step]
    if event.HasField("error"):
        detail = _error(event.error)
    else:
        results = saga.results_json[event.step : event.step + 1]
        result = event.result_json if event.compensation else "".join(results)
        detail = safe(result, 200)
    kind = wire.SagaEventKind.Name(event.kind).removeprefix("SAGA_EVENT_KIND_")
    method = safe(step.compensate if event.compensation else step.method or step.wait.signal)
    outcome = kind.lower().replace("_", " ")
    return duration(event.after_ms), event.step, method, outcome, event.attempts, detail


def _error(error: wire.SagaError) -> str:
    return safe(f"{error.error_type or error.reason}: {error.message}")
