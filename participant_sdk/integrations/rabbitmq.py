"""An external method that publishes to RabbitMQ. It needs the `rabbitmq` extra."""

import asyncio
import contextlib
import contextvars
from typing import Annotated, Any

import aio_pika
import msgspec
from aio_pika.abc import AbstractChannel

from participant_sdk._participant.participant import Participant
from participant_sdk.integrations import _sending

__all__ = ["offer_exchange"]


def offer_exchange(participant: Participant, name: str, url: str, exchange: str) -> None:
    """Declares the method `name(routing_key, body)`, which publishes `body` as persistent JSON.

    The message's id is the call's idempotency key. The method never raises Declined, since a broker
    cannot tell whether an earlier attempt arrived.
    """
    channel = _Channel(participant, url)

    @participant.method(name=name, external=True, compensate=None)
    async def publish(routing_key: Annotated[str, msgspec.Meta(max_length=255)], body: Any) -> None:
        message = aio_pika.Message(
            msgspec.json.encode(body),
            content_type="application/json",
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
            message_id=_sending.required_step(name).idempotency_key,
        )
        with _sending.confirmed_by("RabbitMQ"):
            target = await (await channel.opened()).get_exchange(exchange, ensure=False)
            try:
                await target.publish(message, routing_key, mandatory=True)
            except aio_pika.exceptions.PublishError:
                raise _sending.NotConfirmed(
                    f"Exchange {exchange!r} has no queue for this routing key. Bind one to it."
                ) from None


class _Channel:
    """Opens at the first message, and again after a failure. It closes with the participant."""

    def __init__(self, participant: Participant, url: str) -> None:
        self._participant = participant
        self._url = url
        self._keeping: asyncio.Task[None] | None = None
        self._opening: asyncio.Future[AbstractChannel]

    async def opened(self) -> AbstractChannel:
        if self._keeping is None or self._keeping.done():
            self._opening = asyncio.get_running_loop().create_future()
            # It outlives this call, and so must not hold on to its transaction.
            self._keeping = asyncio.create_task(self._keep(), context=contextvars.Context())
        return await asyncio.shield(self._opening)

    async def _keep(self) -> None:
        timeout_s = _sending.BROKER_TIMEOUT_S
        try:
            async with await aio_pika.connect(self._url, timeout=timeout_s) as connection:
                # By default, a message that the broker returns counts as published.
                channel = await connection.channel(publisher_confirms=True, on_return_raises=True)
                self._opening.set_result(channel)
                running = asyncio.create_task(self._participant.wait())
                channel.close_callbacks.add(lambda *_: running.cancel())
                with contextlib.suppress(asyncio.CancelledError):
                    await running
        except Exception as error:
            if not self._opening.done():
                self._opening.set_exception(error)
