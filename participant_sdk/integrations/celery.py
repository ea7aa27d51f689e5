"""An external method that sends a Celery task."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from participant_sdk._participant.participant import Participant
from participant_sdk.integrations import _sending

if TYPE_CHECKING:
    from celery import Task

__all__ = ["offer_task"]

_CONNECTIONS = 10
_NO_ROUTE = 312


def offer_task(participant: Participant, name: str, task: "Task[..., Any]") -> None:
    """Declares the method `name`, which takes the task's arguments and returns the task's id.

    The id is the call's idempotency key. The method never raises Declined, since a broker cannot
    tell whether an earlier attempt arrived.
    """
    timeout_s = _sending.BROKER_TIMEOUT_S

    @functools.cache
    def pool() -> Any:
        # The application's own connections wait for no confirmation, unless it is set up so.
        options = {"confirm_publish": True, "read_timeout": timeout_s, "write_timeout": timeout_s}
        return task.app.connection_for_write(transport_options=options).Pool(_CONNECTIONS)

    def send(**arguments: Any) -> str:
        key = _sending.required_step(name).idempotency_key
        # A task with pydantic=True is annotated with models, but is sent their fields.
        plain = {each: _dump(value) for each, value in arguments.items()}
        # RabbitMQ also confirms a message that no queue took, unless it is mandatory.
        options: dict[str, Any] = {"mandatory": True, "retry": False, "timeout": timeout_s}
        with (
            _sending.confirmed_by("Celery's broker"),
            pool().acquire(block=True, timeout=timeout_s) as connection,
        ):
            try:
                options["connection"] = connection
                task.apply_async(kwargs=plain, task_id=key, **options)
            except Exception as error:
                # A late confirmation would be taken for that of the connection's next message.
                connection.collect()
                if getattr(error.__cause__ or error, "reply_code", None) == _NO_ROUTE:
                    raise _sending.NotConfirmed(
                        f"The broker has no queue for {task.name!r}. Check Celery's routes."
                    ) from None
                raise
        return key

    parameters = inspect.signature(task.run, eval_str=True).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    _sending.set_parameters(send, named)
    participant.method(name=name, external=True, compensate=None)(send)


def _dump(value: Any) -> Any:
    if not hasattr(value, "__pydantic_fields_set__"):
        return value
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
