"""Declaring a restore is one act, and no setting."""

import pytest
from click.testing import CliRunner

from coordinator.cli import txcoord
from coordinator.log.postgres import PostgresLog
from coordinator.log.sqlite import SqliteLog
from tests.integration.failover.site import command
from tests.support.contracts.log import FIRST, SECOND, THIRD, OpenLog


@pytest.mark.parametrize("form", ["flag", "variable", "file"])
def test_a_setting_that_could_be_left_on_is_refused_with_the_way_out(tmp_path, form):
    (config := tmp_path / "txcoord.toml").write_text(f"restored = {str(form == 'file').lower()}")
    words = ["serve", "--check", "--config", str(config), *["--restored"] * (form == "flag")]
    variables = {"TXCOORD_RESTORED": "true" if form == "variable" else None}
    result = CliRunner().invoke(txcoord, words, env=variables)
    # The systemd unit does not restart after this status.
    assert (result.exit_code, "txcoord mark-restored" in result.stderr) == (2, True)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
async def test_a_declared_restore_distrusts_the_copy_and_no_later_epoch(request, tmp_path, kind):
    place = str(tmp_path) if kind == "sqlite" else request.getfixturevalue("postgres_schema")
    log = OpenLog(SqliteLog(tmp_path) if kind == "sqlite" else PostgresLog(place))
    # A mistyped place must not pass for a log that was marked.
    assert (await command("mark-restored", place)).exit_code == 1
    await log.open(FIRST)
    await log.log.close()
    assert (await command("mark-restored", place)).exit_code == 0
    await log.open(SECOND)
    epochs = (await log.open(THIRD)).epochs
    await log.log.close()
    assert [epoch.epoch_id for epoch in epochs if not epoch.whole] == [FIRST]
