"""A forgotten step or option never starts a new, empty log in place of the daemon's own."""

import pytest
from click.testing import CliRunner

from coordinator.cli import txcoord
from coordinator.cli.serve import _postgres_log
from coordinator.log.postgres import PostgresLog
from coordinator.log.shared import Deposed
from tests.support.contracts.log import FIRST, LOG_ID, SECOND
from tests.unit.coordinator.cli.test_serve import refusal, serving


def test_a_log_that_was_not_moved_is_not_left_behind(tmp_path, postgres_schema, postgres):
    # Killed, so that all of it is still in the write-ahead log.
    with serving(tmp_path):
        pass
    assert f"txcoord move-log {tmp_path} URL" in refusal(tmp_path, "--log", postgres_schema)
    assert CliRunner().invoke(txcoord, ["move-log", str(tmp_path), postgres_schema]).exit_code == 0
    assert "does not hold log" in refusal(tmp_path, "--log", postgres.url)
    with serving(tmp_path, "--dev", "--log", postgres_schema) as (process, _):
        assert process.poll() is None


def test_a_folder_remembers_that_its_log_is_in_postgresql(tmp_path, postgres_schema, postgres):
    with serving(tmp_path, "--dev", "--log", postgres_schema):
        pass
    [note] = tmp_path.iterdir()
    assert postgres.server.password not in note.read_text()
    assert "Serve from there, with --log" in refusal(tmp_path)
    assert f"delete {note}" in refusal(tmp_path, "--log", postgres.url)
    note.unlink()
    with serving(tmp_path):
        assert (tmp_path / "log.sqlite").exists()


async def test_the_loser_of_two_first_starts_can_start_again(tmp_path, postgres_schema):
    winner = PostgresLog(postgres_schema)
    loser, _, on_open = _postgres_log(postgres_schema, tmp_path, dev=True)
    empty = await loser.watch("")
    await winner.open(FIRST, LOG_ID)
    with pytest.raises(Deposed):
        await loser.take_over(empty, SECOND, "2" * 16, holder="", duration_s=1)
    on_open()
    await loser.close()
    await winner.close()
    restarted = _postgres_log(postgres_schema, tmp_path, dev=True).log
    assert (await restarted.rehearse()).epoch_id == FIRST
