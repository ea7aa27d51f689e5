"""State stores behind the KeyValueBridge, where a fault can fall between any two keys."""

from functools import partial
from unittest import mock

from tests.simulation.bridge import BridgedStorage
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from tests.simulation.takeovers import Takeover

_ROWS = "participant_sdk.state.bridge:_StampedRows"
_NEEDS = ("BridgedStores",)


class BridgedStores(Feature):
    share = 0.06
    counters = ("path: the bridge staged a journal",)
    mutants = (
        Mutant(
            "leave the position stamps out of bridged rows",
            f"{_ROWS}._replace",
            "(position, value)",
            "(0, value)",
            needs=_NEEDS,
        ),
        Mutant(
            "write bridged rows without passing the fence",
            f"{_ROWS}.write",
            "await fence()",
            "pass",
            needs=_NEEDS,
        ),
        Mutant(
            "create a bridged row with its value",
            f"{_ROWS}._version",
            "secrets.token_hex(8).encode()",
            'b"0:" + value',
            needs=_NEEDS,
        ),
    )

    def configure(self):
        size_bytes = self.world.random.choice((600, 2000, 8000))
        bridged = partial(BridgedStorage, max_journal_bytes=size_bytes)
        self.world.patches.enter_context(
            mock.patch("tests.simulation.cluster.SimulatedStorage", bridged)
        )

    async def audit(self):
        """The workloads seldom bring an old value back while its writer is frozen. This does."""
        try:
            await Takeover("frozen", self.world.random.randint(1, 120)).run()
        except AssertionError as error:
            self.world.fail("the bridge is atomic", str(error))
