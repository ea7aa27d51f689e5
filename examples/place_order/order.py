"""The saga itself."""

from participant_sdk import Client, Command, Query, Saga

PRICE_CENTS = 450


async def place_order(
    client: Client, order: str, user: str, count: int, timeout_s: float | None = None
) -> Saga:
    """Safe to call again for the same order: the operation id gives one saga."""
    payment = {"order": order, "cents": count * PRICE_CENTS}
    return await client.start_saga(
        [
            Query("users", "fetch", {"user": user}),
            Command("orders", "create", {"order": order}, compensate="cancel"),
            Command("stock", "reserve", {"sku": "tea", "count": count}, compensate="release"),
            Command("payments", "charge", payment, compensate="refund"),
        ],
        operation_id=order,
        timeout=timeout_s,
    )
