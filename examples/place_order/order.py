"""The saga itself, which the `orders` service runs, and how a caller starts it."""

from participant_sdk import Call, Client, Flow, Saga

PRICE_CENTS = 450
APPROVAL_ABOVE_CENTS = 10_000
TWO_DAYS_S = 2 * 86_400


async def fulfil(flow: Flow, order: str, user: str, count: int) -> str:
    """Each method declares its own compensation, so an error here undoes all that was done."""
    cents = count * PRICE_CENTS
    account = await flow.step(Call("users", "fetch", {"user": user}, dict[str, str]))
    await flow.parallel(
        Call("orders", "create", {"order": order}),
        Call("stock", "reserve", {"sku": "tea", "count": count}),
    )
    if cents > APPROVAL_ABOVE_CENTS and not await flow.wait("approval", timeout=TWO_DAYS_S):
        raise ValueError("the order was not approved")
    payment = {"order": order, "card": account["card"], "cents": cents}
    return await flow.step(Call("payments", "charge", payment, str))


async def place_order(
    client: Client, order: str, user: str, count: int, timeout_s: float | None = None
) -> Saga[str]:
    """Safe to call again for the same order: the operation id gives one saga."""
    call = Call("orders", "fulfil", {"order": order, "user": user, "count": count}, str)
    return await client.start_saga(call, operation_id=order, timeout=timeout_s)
