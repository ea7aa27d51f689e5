"""A forgotten step or option never starts a new, empty log in place of the daemon's own."""

from click.testing import CliRunner

from coordinator.cli import txcoord
from tests.coordinator.cli.test_serve import refusal, serving


def test_a_log_that_was_not_moved_is_not_left_behind(tmp_path, postgres_schema, postgres):
    # Killed, so that all of it is still in the write-ahead log.
    with serving(tmp_path):
        pass
    assert f"txcoord move-log {tmp_path} URL" in refusal(tmp_path, "--log", postgres_schema)
    assert CliRunner().invoke(txcoord, ["move-log", str(tmp_path), postgres_schema]).exit_code == 0
    assert "does not hold log" in refusal(tmp_path, "--log", postgres.url)
    with serving(tmp_path, "--log", postgres_schema) as (process, _):
        assert process.poll() is None


def test_a_folder_remembers_that_its_log_is_in_postgresql(tmp_path, postgres_schema, postgres):
    with serving(tmp_path, "--log", postgres_schema):
        pass
    [note] = tmp_path.iterdir()
    assert postgres.server.password not in note.read_text()
    assert "Serve from there, with --log" in refusal(tmp_path)
    assert f"delete {note}" in refusal(tmp_path, "--log", postgres.url)
    note.unlink()
    with serving(tmp_path):
        assert (tmp_path / "log.sqlite").exists()
