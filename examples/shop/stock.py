"""The stock service: FastAPI and SQLAlchemy's ORM on MariaDB. It joins callers' transactions."""

import contextlib
import os
from collections.abc import AsyncIterator

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, PositiveInt
from sqlalchemy import String, select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from participant_sdk import Participant
from participant_sdk.integrations.asgi import TransactionMiddleware
from participant_sdk.sql import SQLAlchemy


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    sku: Mapped[str] = mapped_column(String(40), primary_key=True)
    on_hand: Mapped[int]


class Reservation(BaseModel):
    sku: str
    count: PositiveInt


engine = create_async_engine(os.environ["STOCK_DATABASE_URL"])
Session = async_sessionmaker(engine)
# From here on, the engine's sessions are part of the transaction that they are used in.
stock = Participant("stock", SQLAlchemy(engine))


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with stock:
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)
app.add_middleware(TransactionMiddleware, participant=stock)


@app.post("/reservations", status_code=204)
async def reserve(reservation: Reservation) -> None:
    # In the caller's transaction, or in one of its own if the request brought none.
    async with stock.client.transaction(), Session.begin() as session:
        item = await session.get(Item, reservation.sku, with_for_update=True)
        if item is None:
            raise HTTPException(404, f"We do not sell {reservation.sku}.")
        if item.on_hand < reservation.count:
            raise HTTPException(409, f"Only {item.on_hand} of {item.sku} left.")
        item.on_hand -= reservation.count


@app.get("/items")
async def items() -> dict[str, int]:
    async with engine.connect() as connection:
        return dict((await connection.execute(select(Item.sku, Item.on_hand))).all())
