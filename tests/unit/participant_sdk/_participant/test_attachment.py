from dataclasses import replace

from participant_sdk import StateStore
from tests.support.waiting import until
from txcoord.wire.grpc_link import GrpcDialer


async def test_a_store_whose_inventory_cannot_be_sent_leaves_no_stream_open(
    world, monkeypatch, caplog
):
    dials, dial = [], GrpcDialer.dial_participant

    class Faulty(StateStore):
        async def scan(self):
            return replace(await super().scan(), store_id=7)

    monkeypatch.setattr(GrpcDialer, "dial_participant", lambda d: dials.append(d) or dial(d))
    await world.start(world.participant("a", Faulty(world.folder / "a")), attached=False)
    await until(lambda: "its store failed" in caplog.text)
    assert not dials
