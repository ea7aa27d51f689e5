"""The application as it was."""

import os
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, HTTPException
from pydantic import BaseModel
from sqlalchemy import make_url, select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)
    reference: Mapped[str]
    cents: Mapped[int]


class Order(Base):
    __tablename__ = "orders"


class Invoice(Base):
    __tablename__ = "invoices"


class NewOrder(BaseModel):
    reference: str
    cents: int


orders_engine, billing_engine = (
    create_async_engine(make_url(os.environ[name]).set(drivername="postgresql+asyncpg"))
    for name in ("ORDERS_URL", "BILLING_URL")
)
Session = async_sessionmaker(
    binds={Order: orders_engine, Invoice: billing_engine}, expire_on_commit=False
)


async def get_db():
    async with Session() as session:
        yield session


Db = Annotated[AsyncSession, Depends(get_db)]
router = APIRouter()


@router.post("/orders", status_code=201)
async def place_order(new: NewOrder, db: Db):
    db.add_all([order := Order(**new.model_dump()), Invoice(**new.model_dump())])
    await db.commit()
    if order.cents > 100_000:
        raise HTTPException(402, "over the credit limit")
    return {"id": order.id}


@router.get("/orders/{reference}")
async def show_order(reference: str, db: Db):
    if order := await db.scalar(select(Order).filter_by(reference=reference)):
        return {"id": order.id, "cents": order.cents}
    raise HTTPException(404)


@router.get("/ping")
async def ping():
    return {}


app = FastAPI()
app.include_router(router)
