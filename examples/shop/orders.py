"""The orders service: FastAPI and asyncpg on PostgreSQL. Each order is one transaction."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Annotated

import httpx
from fastapi import FastAPI, HTTPException, Path
from pydantic import BaseModel, Field

from participant_sdk import OperationIdConflict, Participant, TransactionError
from participant_sdk.integrations.httpx import AsyncTransactionTransport
from participant_sdk.sql import Postgres

STOCK_URL = os.environ["STOCK_URL"]


class Order(BaseModel):
    sku: str = Field(pattern=r"^[a-z0-9-]{1,40}$")
    count: int = Field(gt=0, le=1_000_000)


db = Postgres(os.environ["ORDERS_DATABASE_URL"])
orders = Participant("orders", db)
# Requests to this host carry the ambient transaction.
stock = httpx.AsyncClient(base_url=STOCK_URL, transport=AsyncTransactionTransport(STOCK_URL))


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with orders, stock:
        yield


app = FastAPI(lifespan=lifespan)


@app.put("/orders/{order_id}")
async def put_order(
    order_id: Annotated[str, Path(pattern=r"^[\w-]{1,64}$")], order: Order
) -> Order:
    """Records the order and takes its stock, or does neither. Safe to repeat."""

    async def place() -> None:
        async with db.connection() as connection:
            statement = "insert into orders (id, sku, count) values ($1, $2, $3)"
            await connection.execute(statement, order_id, order.sku, order.count)
        response = await stock.post("/reservations", json=order.model_dump())
        if response.is_client_error and "json" in response.headers["content-type"]:
            raise HTTPException(response.status_code, response.json()["detail"])
        # Any other error status has doomed the transaction, and `run` retries if that may help.

    try:
        await orders.client.run(place, operation_id=f"order-{order_id}", request=order.model_dump())
    except OperationIdConflict:
        raise HTTPException(422, f"Order {order_id} was placed with other contents.") from None
    except (TransactionError, httpx.TransportError) as error:
        raise HTTPException(503, f"Send the same request again. {error!s}") from None
    return order


@app.get("/orders")
async def newest_orders() -> dict[str, Order]:
    async with orders.client.transaction(read_only=True), db.connection() as connection:
        rows = await connection.fetch("select * from orders order by placed desc limit 20")
    return {row["id"]: Order(sku=row["sku"], count=row["count"]) for row in rows}
