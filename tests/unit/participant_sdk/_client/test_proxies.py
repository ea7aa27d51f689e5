import asyncio
import socket
import threading
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Generic, Protocol, TypeVar

import pytest
from pydantic import BaseModel, Field

from participant_sdk import (
    Call,
    Flow,
    InvalidRequest,
    SagaCompensated,
    TransactionAborted,
    TransactionOption,
    TransactionRequired,
    UnknownMethod,
    method,
    sync,
)
from tests.support.waiting import until


@dataclass
class Hold:
    sku: str
    price: Decimal


class Counting(Protocol):
    @method(name="count", read_only=True)
    async def held(self, sku: str = ...) -> int: ...


class Stock(Counting, Protocol):
    @method(TransactionOption.JOIN)
    async def reserve(self, sku: str, count: Annotated[int, Field(gt=0)] = 1) -> Hold: ...

    def thread(self) -> int: ...


class Service:
    def __init__(self, numbers=None):
        self.numbers = numbers

    async def reserve(self, sku: str, count: Annotated[int, Field(gt=0)] = 1) -> Hold:
        await self.numbers[sku].update(lambda n: setattr(n, "value", n.value + count))
        return Hold(sku, Decimal("1.10"))

    async def held(self, sku="lamp"):
        return (await self.numbers[sku].read()).value

    def thread(self) -> int:
        return threading.get_ident()

    def undeclared(self) -> None: ...


LAMP = Hold("lamp", Decimal("1.10"))


@pytest.fixture
async def stock(world, client):
    participant = world.counter("stock")
    participant.implement(Stock, Service(participant.numbers))
    await world.start(participant)
    return client.proxy(Stock, "stock")


async def test_a_proxy_joins_the_transaction_and_gives_typed_results(client, stock):
    async with client.transaction():
        assert await stock.reserve("lamp", 2) == LAMP
    with pytest.raises(KeyError):
        async with client.transaction():
            await stock.reserve(sku="lamp")
            assert await stock.held() == 3
            raise KeyError
    assert await stock.held() == await client.call("stock", "count", sku="lamp") == 2


async def test_the_interfaces_options_and_constraints_hold(client, stock):
    with pytest.raises(TransactionRequired):
        await stock.reserve("lamp")
    with pytest.raises(InvalidRequest, match="greater than 0"):
        await client.run(lambda: stock.reserve("lamp", -1))
    # The implementation has no annotation there.
    with pytest.raises(InvalidRequest, match="Expected `str`"):
        await stock.held(5)
    with pytest.raises(UnknownMethod, match="undeclared"):
        await client.call("stock", "undeclared")


async def test_a_call_that_is_never_awaited_stops_the_commit(client, stock):
    with pytest.raises(TransactionAborted):
        async with client.transaction():
            forgotten = stock.reserve("lamp")
    forgotten.close()


async def test_typed_calls_make_one_transaction(client, stock):
    calls = (Call.of(stock.reserve, "lamp", 2), Call.of(stock.held, "lamp"))
    assert await client.transact(calls, operation_id="one") == [LAMP, 2]
    calls = [Call.of(stock.reserve, count=2, sku="lamp"), Call.of(stock.held, "lamp")]
    assert await client.transact(calls, operation_id="one") == [LAMP, 2]


class Undoable(Protocol):
    @method(TransactionOption.JOIN, compensate="release")
    async def reserve(self, sku: str) -> Hold: ...

    @method(TransactionOption.JOIN)
    async def release(self, sku: str) -> None: ...


async def test_typed_calls_are_enqueued_and_are_steps_of_sagas(world, client, stock):
    shop, released = world.participant("shop"), []
    other = client.proxy(Undoable, "shop")

    class Shop:
        async def reserve(self, sku):
            return LAMP

        async def release(self, sku):
            released.append(sku)

    @shop.saga
    async def order(flow: Flow) -> None:
        hold = await flow.step(Call.of(other.reserve, "lamp"))
        raise ValueError(hold.price * 2)

    shop.implement(Undoable, Shop())
    await world.start(shop)
    async with client.transaction() as transaction:
        transaction.enqueue(Call.of(other.release, "desk"))
    await until(lambda: released == ["desk"])
    with pytest.raises(SagaCompensated, match=r"2\.20"):
        await (await client.start_saga(Call("shop", "order"))).result()
    assert released == ["desk", "lamp"]


async def test_a_blocking_clients_proxy_blocks(world, stock):
    def work():
        with sync.Client(world.address) as client:
            own = client.proxy(Stock, "stock")
            with client.transaction():
                assert own.reserve("lamp") == LAMP
            assert client.transact([Call.of(own.held)]) == [1]
            return own.thread()

    assert await asyncio.to_thread(work) != threading.get_ident()


async def test_a_misused_proxy_says_how_to_use_it(stock):
    with pytest.raises(TypeError, match=r"Stock\.reserve: missing a required argument: 'sku'"):
        stock.reserve()
    with pytest.raises(TypeError, match=r"Stock\.thread is a plain `def`"):
        stock.thread()
    with pytest.raises(TypeError, match="takes a proxy's method"):
        Call.of(Service().reserve, "lamp")
    with pytest.raises(TypeError, match="no option `readonly`"):
        method(readonly=True)


class Inheriting(Stock):
    async def reserve(self, item: str, count: int = 1): ...

    @method(exclusive=True)
    async def held(self, sku: bytes = b""): ...


class Differing(Service):
    async def reserve(self, sku, count=2) -> int: ...

    async def held(self, sku): ...


@pytest.mark.parametrize(
    ("implementation", "faults"),
    [
        (Service, ["an instance of Service"]),
        (Inheriting(), ["no method `thread`", "'item'", "options of its own", "bytes for `sku`"]),
        (Differing(), ["default 2 for `count`", "int for `return`", "`held` cannot take"]),
    ],
)
async def test_one_message_lists_how_an_implementation_differs(world, implementation, faults):
    with pytest.raises(TypeError) as error:
        world.participant("a").implement(Stock, implementation)
    assert [fault for fault in faults if fault not in str(error.value)] == []


@dataclass
class Line:
    sockets: dict[str, socket.socket | None]
    next: "Line | None"


async def foreign_argument(self, line: Line) -> None: ...
async def foreign_result(self) -> list[socket.socket]: ...
async def ambiguous(self, amount: Decimal | str) -> None: ...
async def nameless(self, *amounts: int) -> None: ...


@pytest.mark.parametrize(
    ("member", "cause"),
    [
        (foreign_argument, "JSON cannot carry a socket"),
        (foreign_result, "JSON cannot carry a socket"),
        (ambiguous, "union"),
        (nameless, "passed by name"),
        (property(nameless), "`def`s"),
    ],
)
async def test_an_interface_that_cannot_be_carried_fails_at_both_ends(world, client, member, cause):
    interface = type("Odd", (), {"it": member})
    with pytest.raises(TypeError, match=rf"Odd\.it cannot be a method: .*{cause}"):
        client.proxy(interface, "a")
    with pytest.raises(TypeError, match=rf"Odd\.it cannot be a method: .*{cause}"):
        world.participant("a").implement(interface, Service())


@pytest.mark.parametrize("function", [foreign_argument, foreign_result])
async def test_a_method_that_cannot_be_carried_fails_at_start(world, function):
    participant = world.participant("a")
    participant.method(function)
    with pytest.raises(TypeError, match="JSON cannot carry a socket"):
        await world.start(participant)


async def test_annotations_that_need_no_carrying_are_accepted(world, client):
    participant = world.participant("a")

    @participant.method
    async def refuse(why: object, line: socket.socket | None = None) -> None:
        raise ValueError(why)

    await world.start(participant)
    with pytest.raises(TransactionAborted, match="closed"):
        await client.call("a", "refuse", why="closed")


T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    rows: list[T]


class Shelf(Protocol[T]):
    async def put(self, thing: T, *, more: list[T] | None = None) -> list[T]: ...

    async def page(self, thing: T) -> Page[T]: ...


class Holds(Shelf[Hold], Protocol):
    pass


class AnyShelf(Generic[T]):
    async def put(self, thing: T, *, more: list[T] | None = None) -> list[T]:
        assert [thing, *more] == [LAMP, LAMP]
        return [thing]

    async def page(self, thing: Hold) -> Page[Hold]:
        return Page[Hold](rows=[thing])


@pytest.mark.parametrize("interface", [Holds, Shelf[Hold]], ids=["subclass", "alias"])
async def test_a_generic_interface_carries_the_types_that_it_was_given(world, client, interface):
    participant = world.participant("a")
    participant.implement(interface, AnyShelf())
    await world.start(participant)
    shelf = client.proxy(interface, "a")
    assert await shelf.put(LAMP, more=[LAMP]) == [LAMP]
    assert (await shelf.page(LAMP)).rows == [LAMP]


async def test_an_empty_body_from_the_interfaces_base_is_no_implementation(world):
    class Stricter(Undoable, Protocol):
        @method(exclusive=True)
        async def release(self, sku: str) -> None: ...

    class Forgetful(Undoable):
        async def reserve(self, sku):
            return LAMP

    with pytest.raises(TypeError, match="no method `release`"):
        world.participant("a").implement(Stricter, Forgetful())
