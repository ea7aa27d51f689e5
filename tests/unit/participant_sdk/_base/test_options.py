"""The six options, on methods and on blocks, inside and outside a transaction."""

import pytest

from participant_sdk import (
    Call,
    InvalidRequest,
    TransactionNotAllowed,
    TransactionOption,
    TransactionRequired,
    current_transaction,
)

# What the code runs in: outside a transaction, and inside one.
EXPECTED = {
    TransactionOption.CREATE: ("new", "new"),
    TransactionOption.CREATE_OR_JOIN: ("new", "ambient"),
    TransactionOption.JOIN: (TransactionRequired, "ambient"),
    TransactionOption.SUPPORTED: ("none", "ambient"),
    TransactionOption.SUPPRESS: ("none", "none"),
    TransactionOption.NOT_ALLOWED: ("none", TransactionNotAllowed),
}


async def own_id() -> str | None:
    transaction = current_transaction()
    return transaction and transaction.id


@pytest.fixture
async def probe(world):
    probe = world.counter("probe")
    for option in TransactionOption:
        probe.method(option, name=option.name)(own_id)

    @probe.method(TransactionOption.SUPPORTED)
    async def pass_on(depth: int) -> str | None:
        if depth == 1:
            return await own_id()
        return await probe.client.call("probe", "pass_on", depth=depth - 1)

    return await world.start(probe)


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
@pytest.mark.parametrize("form", ["method", "block", "run"])
@pytest.mark.parametrize("option", TransactionOption, ids=lambda option: option.name)
async def test_each_option_gives_the_right_transaction(client, probe, option, form, inside):
    async def classify(ambient):
        if form == "method":
            seen = await client.call("probe", option.name)
        elif form == "run":
            seen = await client.run(own_id, option=option)
        else:
            async with client.transaction(option):
                seen = await client.call("probe", "SUPPORTED")
        return {None: "none"}.get(seen) or ("ambient" if seen == ambient else "new")

    try:
        if inside:
            async with client.transaction() as transaction:
                found = await classify(transaction.id)
        else:
            found = await classify(None)
    except (TransactionRequired, TransactionNotAllowed) as error:
        found = type(error)
    assert found == EXPECTED[option][inside]


async def test_supported_passes_the_transaction_on_to_the_stated_depth(client, probe):
    assert await client.call("probe", "pass_on", depth=16) is None
    async with client.transaction() as transaction:
        assert await client.call("probe", "pass_on", depth=16) == transaction.id
    with pytest.raises(InvalidRequest, match="limit of 16"):
        async with client.transaction():
            await client.call("probe", "pass_on", depth=17)
    with pytest.raises(InvalidRequest, match="limit of 16"):
        await client.call("probe", "pass_on", depth=17)


async def test_a_listed_create_is_the_listed_transaction_and_suppress_is_refused(client, probe):
    created, joined = await client.transact([Call("probe", "CREATE"), Call("probe", "JOIN")])
    assert created == joined is not None
    with pytest.raises(TransactionNotAllowed, match="SUPPRESS"):
        await client.transact([Call("probe", "SUPPRESS")])


async def test_transact_inside_a_transaction_is_refused(client, probe):
    with pytest.raises(TransactionNotAllowed):
        async with client.transaction():
            await client.transact([Call("probe", "JOIN")])


async def test_an_inner_create_commits_although_the_outer_aborts(client, probe):
    async with client.transaction() as outer:
        await client.call("probe", "set", key="outer", value=1)
        async with client.transaction(TransactionOption.CREATE):
            await client.call("probe", "set", key="inner", value=1)
        outer.abort()
    assert [await client.call("probe", "get", key=key) for key in ("outer", "inner")] == [0, 1]
