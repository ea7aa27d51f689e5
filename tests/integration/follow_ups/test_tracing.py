from participant_sdk import Call
from tests.integration.operating.test_tracing import SECRET, spans  # noqa: F401
from tests.support.waiting import until


async def test_what_follows_a_commit_is_in_its_trace(world, desk, client, spans):  # noqa: F811
    flows = world.participant("flows")

    @flows.saga
    async def plan(flow, what: str):
        await flow.step(desk.step(what))

    await world.start(flows)
    async with client.transaction() as tx:
        tx.enqueue(Call("desk", "charge", {"what": SECRET}))
        saga = await client.start_saga(Call("flows", "plan", {"what": SECRET}))
    await saga.result()
    await until(lambda: len(spans()) == 5)
    names = ["desk/charge", "desk/do", "flows/plan", "flows/plan", "txcoord transaction"]
    assert sorted(span.name for span in spans()) == names
    assert len({span.context.trace_id for span in spans()}) == 1
    replays = [span.attributes for span in spans() if span.name == "flows/plan"]
    assert [(a["txcoord.saga.id"], a["txcoord.saga.step"]) for a in replays] == [
        (saga.id, 0),
        (saga.id, 1),
    ]
    assert not any(SECRET in span.to_json() for span in spans())
