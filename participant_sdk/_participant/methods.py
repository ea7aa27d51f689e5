"""A participant's methods: their arguments and results, checked against the annotations."""

import asyncio
import contextvars
import inspect
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from participant_sdk._base.errors import InvalidRequest
from participant_sdk._base.interfaces import check_parameter, hints_of
from participant_sdk._base.options import TransactionOption
from participant_sdk._base.places import MAX_RANK
from participant_sdk._base.saga_values import DECLARED, Declared
from participant_sdk._base.values import codec
from participant_sdk._base.values.decoder import Decoder, check_fields, check_floats
from participant_sdk._context.scope import ambient_transaction
from txcoord.v1 import participant_pb2 as wire

# For each plain `def` method. They start as they are needed.
_MAX_THREADS = 128


class Misfit(InvalidRequest):
    """The arguments do not fit, so the function was not called."""


@dataclass(eq=False)
class Method:
    name: str
    function: Callable[..., Any]
    option: TransactionOption | None
    read_only: bool
    exclusive: bool
    external: bool
    compensate: str | Declared | None = DECLARED

    def start(self, participant: str) -> None:
        """As the participant starts, by which time postponed annotations can be resolved."""
        option = self.option or TransactionOption.CREATE_OR_JOIN
        self.wire = wire.Method(
            name=self.name,
            option=wire.TransactionOption.ValueType(option.value),
            only_reads_alone=self.option is None,
            read_only=self.read_only,
            exclusive=self.exclusive,
            external=self.external,
            compensate=self.compensate if isinstance(self.compensate, str) else "",
            irreversible=self.compensate is None,
        )
        self._title = f"{participant}.{self.name}"
        function = self.function
        self._is_async = inspect.iscoroutinefunction(function)
        # The loop's few threads could all wait for a lock whose holder needs one for its next call.
        # By rank, or new calls that wait could take every thread from those that they wait for.
        self._threads: defaultdict[int, ThreadPoolExecutor] = defaultdict(
            partial(ThreadPoolExecutor, _MAX_THREADS, f"txcoord-{self.name}")
        )
        try:
            hints = hints_of(function)
            parameters = self.parameters()
            decoders = {name: Decoder(hints[name]) for name in parameters if name in hints}
            for name, decoder in decoders.items():
                # One with a default may be there for direct callers alone.
                if parameters[name].default is inspect.Parameter.empty:
                    decoder.check_is_carried()
            # These are cut out of the arguments as JSON, and read one by one.
            self._validated = {name: d for name, d in decoders.items() if d.uses_pydantic}
            hints |= dict.fromkeys(self._validated, msgspec.Raw)
            fields = [_field(parameter, hints) for parameter in parameters.values()]
            arguments = msgspec.defstruct(
                "Arguments", fields, kw_only=True, forbid_unknown_fields=True
            )
            self._decode = msgspec.json.Decoder(arguments).decode
            returns = hints.get("return", Any)
            result = Decoder(returns)
            result.check_is_carried()
            self._check = None if returns is Any else result.decode_whole
        except (TypeError, NameError) as error:
            raise TypeError(f"{self._title} cannot be a method: {error}") from None
        self._has_floats = any(decoder.has_floats for decoder in decoders.values())
        self._optional = [field[0] for field in fields if len(field) == 3]

    def parameters(self) -> dict[str, inspect.Parameter]:
        """Those that a caller fills."""
        return dict(inspect.signature(self.function).parameters)

    def read_arguments(self, arguments_json: str) -> dict[str, Any]:
        try:
            arguments = self._decode(arguments_json or "{}")
            # The decoder refuses unknown fields only at the top.
            if arguments_json.count("{") > 1:
                check_fields(arguments_json, arguments)
            if self._has_floats:
                check_floats(arguments_json or "{}", arguments)
            by_name = msgspec.structs.asdict(arguments)
        except msgspec.DecodeError as error:
            raise Misfit(f"The arguments do not fit {self._title}: {error}.") from None
        for name, decoder in self._validated.items():
            if by_name[name] is not msgspec.UNSET:
                try:
                    by_name[name] = decoder.decode_whole(bytes(by_name[name]).decode())
                except msgspec.DecodeError as error:
                    raise Misfit(f"`{name}` does not fit {self._title}: {error}.") from None
        for name in self._optional:
            if by_name[name] is msgspec.UNSET:
                del by_name[name]
        return by_name

    async def run(self, arguments_json: str) -> str:
        arguments = self.read_arguments(arguments_json)
        if self._is_async:
            result = await self.function(**arguments)
        else:
            call = partial(contextvars.copy_context().run, _call_plain, self.function, arguments)
            result = await asyncio.get_running_loop().run_in_executor(self._threads[_rank()], call)
            # A plain wrapper around an async function.
            if inspect.isawaitable(result):
                result = await result
        return self.write_result(result)

    def write_result(self, result: object) -> str:
        result_json = codec.encode(result, "The result")
        if self._check is not None:
            try:
                self._check(result_json)
            except msgspec.DecodeError as error:
                raise TypeError(
                    f"The result of {self._title} does not fit its annotation: {error}."
                ) from None
        return result_json


def _rank() -> int:
    transaction = ambient_transaction()
    ranks = [branch.rank for branch in transaction.branches.values()] if transaction else []
    return min(max(ranks, default=0), MAX_RANK)


def _call_plain(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        return function(**arguments)
    except StopIteration as error:
        # A future cannot carry it, and would never be done.
        raise RuntimeError("The method raised StopIteration.") from error


def _field(parameter: inspect.Parameter, hints: dict[str, Any]) -> Any:
    check_parameter(parameter)
    field = (parameter.name, hints.get(parameter.name, Any))
    return field if parameter.default is parameter.empty else (*field, msgspec.UNSET)
