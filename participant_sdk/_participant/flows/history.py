"""One run of a saga's function against the steps that it has asked for before (rule 25)."""

import dis
import json
import sys
import traceback
from types import FrameType
from typing import Any, NoReturn

from participant_sdk._base import calls
from participant_sdk._base.errors import (
    AbortReason,
    InvalidRequest,
    TransactionAborted,
    UnreadableResult,
    text_of,
)
from participant_sdk._base.values import codec
from txcoord.v1.participant_pb2 import Replay, Replayed
from txcoord.v1.saga_pb2 import SagaError, SagaStep

_MAX_MESSAGE_LENGTH = 1_000
# These say that the code is broken, whoever raises them.
_BUGS = (NameError, AttributeError, ImportError, TypeError, AssertionError, NotImplementedError)
# What these raise, such as the KeyError of os.environ, is no decision of the application's.
_LIBRARIES = sys.stdlib_module_names | {"participant_sdk", "txcoord"}


class Stopped(BaseException):
    """Unwinds the function once this run has its answer. It passes `except Exception`."""


class History:
    def __init__(self, replay: Replay) -> None:
        self.saga_id = replay.saga_id
        self.operation_id = replay.operation_id or None
        self._past = replay.history
        self._position = 0
        # The exceptions that the function was given, each with the step's own error.
        self._errors: list[tuple[Exception, SagaError]] = []
        # Set once. What the function does after that, as in a `finally`, counts for nothing.
        self.answer: Replayed | None = None
        self.unawaited = 0

    def ask(self, step: object) -> list[Any]:
        """The result or exception of each of its calls or waits, if they have ended."""
        if self.answer is not None:
            raise Stopped
        try:
            written = calls.write_step(step)
            if self._position == len(self._past):
                calls.check_total(steps := [message for message, _ in written])
                self.answer = Replayed(steps=steps)
                raise Stopped
        except InvalidRequest as error:
            self.refuse(f"It is not valid. {error}")
        size, past = 1, self._past
        while self._position + size < len(past) and past[self._position + size].step.with_previous:
            size += 1
        if size != len(written):
            was = _title(self._past[self._position].step) if size == 1 else f"a group of {size}"
            now = _title(written[0][0]) if len(written) == 1 else f"a group of {len(written)}"
            self.refuse(f"It was {was}, and the function now asks for {now}.")
        return [self._take(message, returns) for message, returns in written]

    def _take(self, asked: SagaStep, returns: Any) -> Any:
        past = self._past[self._position]
        if difference := _difference(past.step, asked):
            self.refuse(difference)
        if past.HasField("error"):
            outcome = _to_exception(past.step, past.error)
            self._errors.append((outcome, past.error))
        else:
            try:
                outcome = codec.decode_result(past.result_json or "null", returns)
            except UnreadableResult as error:
                self.refuse(f"It was {_title(asked)}. {error}")
        self._position += 1
        return outcome

    def refuse(self, why: str) -> NoReturn:
        self.depart(why)
        raise Stopped

    def depart(self, why: str) -> None:
        """Parks the saga."""
        if self.answer is None:
            message = _fit(f"The function does not fit step {self._position}. {why}")
            self.answer = Replayed(departure=SagaError(step=self._position, message=message))

    def end(self, result_json: str) -> None:
        self._check_used_up("returns")
        if self.unawaited:
            self.depart("It returns with a step that it has not awaited.")
        if self.answer is None:
            self.answer = Replayed(result_json=result_json)

    def end_by(self, error: BaseException) -> None:
        name = type(error).__name__
        given = next((own for each, own in self._errors if each is error), None)
        if given is None and not _is_deliberate(error):
            self.depart(f"It raises {name}{_place_of(error)}: {text_of(error)}")
        self._check_used_up(f"raises {name}")
        if self.answer is None:
            own = SagaError(
                step=self._position,
                reason=AbortReason.APPLICATION_ERROR.name,
                error_type=name,
                message=_fit(text_of(error)),
            )
            self.answer = Replayed(raised=given or own)

    def _check_used_up(self, ending: str) -> None:
        if self._position < len(self._past):
            was = _title(self._past[self._position].step)
            self.depart(f"It was {was}, and the function now {ending} before it.")


def _is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` statement of the application's chose it. Only that may undo a saga."""
    last = error.__traceback__
    if last is None or isinstance(error, _BUGS) or not isinstance(error, Exception):
        return False
    while last.tb_next is not None:
        last = last.tb_next
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return instruction == "RAISE_VARARGS" and _is_applications(last.tb_frame)


def _is_applications(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def _place_of(error: BaseException) -> str:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if _is_applications(frame):
            return f" in {frame.f_code.co_name}(), at line {line}"
    return ""


def _fit(text: str) -> str:
    return text[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()


def _title(step: SagaStep) -> str:
    if not step.HasField("wait"):
        return f"{step.participant}.{step.method}"
    return f'a wait for "{step.wait.signal}"' if step.wait.signal else "a sleep"


def _difference(was: SagaStep, now: SagaStep) -> str | None:
    """Times and compensations may change: a step keeps those that it was given."""
    if (was.participant, was.method, was.wait.signal) != (
        now.participant,
        now.method,
        now.wait.signal,
    ):
        return f"It was {_title(was)}, and the function now asks for {_title(now)}."
    if was.arguments_json == now.arguments_json:
        return None
    before, after = _arguments(was), _arguments(now)
    # Only the names, as the values may be secret.
    names = [name for name in before | after if before.get(name) != after.get(name)]
    if not names:
        return None
    return (
        f"It was {_title(was)}, and the function now gives it another `{names[0]}`. "
        "Read the clock, or anything else that may change, in a step. Sort a set to loop over it."
    )


def _arguments(step: SagaStep) -> dict[str, str]:
    by_name = json.loads(step.arguments_json or "{}")
    return {name: json.dumps(value, sort_keys=True) for name, value in by_name.items()}


def _to_exception(step: SagaStep, error: SagaError) -> Exception:
    if step.HasField("wait"):
        return TimeoutError(error.message)
    reason = AbortReason.__members__.get(error.reason, AbortReason.CALL_REFUSED)
    return TransactionAborted(reason, error.message, False, None, error.error_type or None)
