"""For type checkers, and never run. Each must object to the lines marked "wrong", and no other."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Protocol, assert_type

from participant_sdk import (
    Call,
    Client,
    Flow,
    Participant,
    Partitions,
    TransactionOption,
    method,
    run_all,
    sync,
)


@dataclass
class Hold:
    count: int


class Stock(Protocol):
    @method(TransactionOption.JOIN, compensate="release")
    async def reserve(self, sku: str, count: int) -> Hold: ...

    async def left(self, sku: str) -> int: ...

    @method(readonly=True)  # wrong
    async def skus(self) -> list[str]: ...


class Prices(Protocol):
    def of(self, sku: str) -> Decimal: ...


def serve(participant: Participant, service: Stock) -> None:
    participant.implement(Stock, service)


async def through_a_proxy(client: Client) -> None:
    stock = client.proxy(Stock, "stock")
    hold = assert_type(await stock.reserve("lamp", count=2), Hold)
    await stock.reserv("lamp", 2)  # wrong
    await stock.reserve("lamp", "2")  # wrong
    await stock.reserve("lamp")  # wrong
    print(hold.cost)  # wrong
    stock.left("lamp")  # wrong


async def by_key(client: Client, blocking: sync.Client, participant: Participant) -> None:
    stocks = client.proxy(Stock, Partitions("stock", 8))
    assert_type(await stocks.of("lamp").reserve("lamp", 2), Hold)
    assert_type(await client.transact([Call.of(s.left, "lamp") for s in stocks.all]), list[int])
    assert_type(blocking.proxy(Prices, Partitions("prices", 8)).of("lamp").of("lamp"), Decimal)
    await stocks.reserve("lamp", 2)  # wrong
    stocks.of(17)  # wrong
    run_all([participant])


async def as_calls(client: Client, stock: Stock, skus: list[str]) -> None:
    reserve, left = Call.of(stock.reserve, "lamp", 2), Call.of(stock.left, sku="lamp")
    assert_type(await client.send(reserve), Hold)
    hold, count = await client.transact((reserve, left), operation_id="order-1")
    assert_type(hold, Hold)
    assert_type(count, int)
    assert_type(await client.transact([Call.of(stock.left, sku) for sku in skus]), list[int])
    hold, count = await client.transact([reserve, left])
    Call.of(stock.reserv, "lamp", 2)  # wrong
    Call.of(stock.reserve, "lamp", "2")  # wrong
    print((await client.send(reserve)).cost)  # wrong


async def later(client: Client, flow: Flow, blocking_flow: sync.Flow, stock: Stock) -> None:
    reserve = Call.of(stock.reserve, "lamp", 2)
    assert_type(await flow.step(reserve), Hold)
    assert_type(blocking_flow.step(reserve), Hold)
    assert_type(await (await client.start_saga(reserve)).result(), Hold)
    await client.start_saga([reserve, Call.of(stock.left, "lamp")])
    async with client.transaction() as transaction:
        transaction.enqueue(Call.of(stock.reserve, "lamp", 2), delay=1)
        transaction.enqueue(Call.of(stock.reserve, 2, "lamp"))  # wrong
    print((await flow.step(reserve)).cost)  # wrong


async def by_name(client: Client, bare: Call) -> None:
    assert_type(await client.send(Call("a", "b", returns=Decimal)), Decimal)
    assert_type(await client.send(Call("a", "b", returns=list[int])), list[int])
    assert_type(await client.send(bare), Any)
    print((await client.send(Call("a", "b"))).anything)
    print((await client.send(Call("a", "b", returns=Decimal | None))) is None)


def blocking(stock: Stock) -> None:
    client = sync.Client(namespace="shop")
    prices = client.proxy(Prices, "prices")
    assert_type(prices.of("lamp"), Decimal)
    assert_type(client.send(Call.of(stock.reserve, "lamp", 2)), Hold)
    assert_type(client.send(Call("a", "b", returns=Decimal)), Decimal)
    price, count = client.transact((Call.of(prices.of, "lamp"), Call.of(stock.left, "lamp")))
    assert_type(price, Decimal)
    assert_type(client.run(lambda: count, operation_id="x", request=None), int)
    prices.off("lamp")  # wrong
    prices.of(1)  # wrong
    prices.of("lamp").upper()  # wrong
    sync.Client(name_space="shop")  # wrong
    client.run(print, operation="x")  # wrong
    client.transact([], timeout="1")  # wrong
    client.start_saga([], operation="x")  # wrong
    client.transaction(readonly=True)  # wrong
