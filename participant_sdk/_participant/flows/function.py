"""A saga's function, as one of a participant's methods."""

import asyncio
import inspect
from typing import Any

from participant_sdk._base.errors import InvalidRequest, TransactionNotAllowed, text_of
from participant_sdk._participant.flows import confinement
from participant_sdk._participant.flows.flow import BlockingFlow, Flow
from participant_sdk._participant.flows.history import History
from participant_sdk._participant.methods import Method, Misfit


class SagaFunction(Method):
    def start(self, participant: str) -> None:
        super().start(participant)
        self.wire.saga = True
        # A decorator may have hidden that it is async.
        self._is_async |= inspect.iscoroutinefunction(inspect.unwrap(self.function))

    def parameters(self) -> dict[str, inspect.Parameter]:
        parameters = list(super().parameters().items())
        if not parameters:
            raise TypeError("a saga's function takes its flow first")
        return dict(parameters[1:])

    async def run(self, arguments_json: str) -> str:
        raise TransactionNotAllowed(f"{self._title} is a saga. Give its Call to start_saga().")

    async def replay(self, history: History, arguments_json: str) -> None:
        """Gives `history` its answer."""
        try:
            arguments = self.read_arguments(arguments_json)
        except Misfit as error:
            history.depart(str(error))
            return
        loop, context = asyncio.get_running_loop(), confinement.context_for(history)
        if self._is_async:
            loop.call_soon(self._play, history, arguments, context=context)
            await asyncio.sleep(0)
        else:
            await loop.run_in_executor(
                self._threads[0], context.run, self._play, history, arguments
            )

    def _play(self, history: History, arguments: dict[str, Any]) -> None:
        async def play_async() -> Any:
            return await self.function(Flow(history), **arguments)

        try:
            if self._is_async:
                result = confinement.run(play_async(), history)
            else:
                result = self.function(BlockingFlow(history), **arguments)
        except BaseException as error:
            history.end_by(error)
            return
        try:
            history.end(self.write_result(result))
        except (InvalidRequest, TypeError) as error:
            history.depart(text_of(error))
