"""All that txcoord adds. Serve it with: uvicorn examples.fastapi_orders.app:app"""

from contextlib import asynccontextmanager

from fastapi import FastAPI

from examples.fastapi_orders.shop import billing_engine, orders_engine, router
from participant_sdk import Participant
from participant_sdk.integrations.asgi import IdempotencyMiddleware, TransactionMiddleware
from participant_sdk.sql import SQLAlchemy

orders = Participant("orders", SQLAlchemy(orders_engine))
billing = Participant("billing", SQLAlchemy(billing_engine))


@asynccontextmanager
async def lifespan(_):
    async with orders, billing:
        yield


app = FastAPI(lifespan=lifespan)
app.include_router(router)
# This shop has one customer. Yours would return the user who is signed in.
app.add_middleware(IdempotencyMiddleware, client=orders.client, caller=lambda scope: "ida")
app.add_middleware(TransactionMiddleware, participant=orders, atomic_requests=True)
