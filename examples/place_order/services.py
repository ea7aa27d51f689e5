"""The four services. No method but the two of `payments` has to think about retries."""

from dataclasses import dataclass
from typing import Any

import aiohttp

from examples.place_order.order import fulfil
from examples.place_order.provider import DECLINED_CARD
from participant_sdk import Declined, Participant, StateStore, Step, current_step

NAMES = ("users", "orders", "stock", "payments")
CARDS = {"ida": "4242-4242", "xiao": DECLINED_CARD}
OPENING_STOCK = 1_000


@dataclass
class Order:
    status: str = "none"


@dataclass
class Shelf:
    count: int = OPENING_STOCK


def make_service(name: str, store: StateStore, address: str, provider_url: str) -> Participant:
    service = Participant(name, store, address=address)
    if name == "payments":
        _add_payments(service, provider_url)
    else:
        {"users": _add_users, "orders": _add_orders, "stock": _add_stock}[name](service, store)
    return service


def _add_users(users: Participant, _: StateStore) -> None:
    @users.method(read_only=True)
    async def fetch(user: str) -> dict[str, str]:
        if user not in CARDS:
            raise LookupError(f"there is no user {user}")
        return {"name": user, "card": CARDS[user]}


def _add_orders(orders: Participant, store: StateStore) -> None:
    book = store.state("orders", Order)
    orders.saga(fulfil)

    @orders.method(compensate="cancel")
    async def create(order: str) -> None:
        await book[order].update(lambda state: setattr(state, "status", "placed"))

    @orders.method
    async def cancel(order: str) -> None:
        await book[order].update(lambda state: setattr(state, "status", "cancelled"))

    @orders.method(read_only=True)
    async def status(order: str) -> str:
        return await book[order].read(lambda state: state.status)


def _add_stock(stock: Participant, store: StateStore) -> None:
    shelves = store.state("shelves", Shelf)

    async def change(sku: str, by: int) -> int:
        def apply(shelf: Shelf) -> int:
            if shelf.count + by < 0:
                raise ValueError(f"only {shelf.count} of {sku} are left")
            shelf.count += by
            return shelf.count

        return await shelves[sku].update(apply)

    @stock.method(compensate="release")
    async def reserve(sku: str, count: int) -> int:
        return await change(sku, -count)

    @stock.method
    async def release(sku: str, count: int) -> int:
        return await change(sku, count)

    @stock.method(read_only=True)
    async def left(sku: str) -> int:
        return await shelves[sku].read(lambda shelf: shelf.count)


def _add_payments(payments: Participant, provider_url: str) -> None:
    async def post(path: str, step: Step, body: dict[str, Any]) -> Any:
        headers = {"Idempotency-Key": step.idempotency_key}
        async with aiohttp.request(
            "POST", provider_url + path, json=body, headers=headers
        ) as reply:
            if reply.status == 402:
                # The one answer that proves that no money moved.
                raise Declined((await reply.json())["error"])
            # Any other error leaves the result unknown, so the saga asks again with the same key.
            reply.raise_for_status()
            return await reply.json()

    @payments.method(external=True, compensate="refund")
    async def charge(order: str, card: str, cents: int) -> str:
        answer = await post("/charges", _step(), {"order": order, "card": card, "cents": cents})
        return str(answer["charge"])

    @payments.method(external=True)
    async def refund(order: str, card: str, cents: int) -> None:
        step = _step()
        if step.undoes is None:
            raise Declined("refund only undoes a charge")
        # By key, since the charge's own id is unknown if every reply was lost.
        await post("/refunds", step, {"charge_key": step.undoes.idempotency_key})


def _step() -> Step:
    step = current_step()
    if step is None:
        raise Declined("only a saga moves money")
    return step
