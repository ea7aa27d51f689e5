"""`txcoord participants methods`."""

from participant_sdk import TransactionOption
from tests.integration.operating.console import cli, report
from tests.support.waiting import until


async def test_methods_are_listed_with_what_they_declare_while_attached(world):
    counter = world.counter("a")

    @counter.method(TransactionOption.JOIN, read_only=True)
    async def audit() -> None: ...

    await world.start(counter)
    rows = (await cli(world, "participants", "methods", "a")).stdout.splitlines()
    assert ["audit", "JOIN", "read_only"] in [row.split() for row in rows]
    names = [m["name"] for m in (await report(world, "participants", "methods", "a"))["methods"]]
    assert names == sorted(names) == [row.split()[0] for row in rows[1:]]
    await world.stop(counter)
    await until(lambda: not world.core.participants.attachments)
    for name, cause in (("a", "is detached"), ("b", "no participant")):
        refusal = await cli(world, "participants", "methods", name)
        assert (refusal.exit_code, cause in refusal.stderr) == (1, True)
