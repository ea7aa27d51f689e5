"""The first admin token: from a file, or for a data folder that is lost."""

import secrets

from tests.integration.failover.site import command
from tests.unit.coordinator.cli.test_config import check
from tests.unit.coordinator.cli.test_serve import serving


async def test_a_token_from_a_file_works_at_once_and_stays_revoked(tmp_path):
    first = f"txc_{secrets.token_hex(6)}_{secrets.token_hex(32)}"
    (file := tmp_path / "secret").write_text(f"{first}\n")
    with serving(tmp_path / "log", "--admin-token-file", file) as (_, ready):
        at = ["--address", ready["address"]]
        assert "needs a token" in (await command("status", *at)).stderr
        made = await command("token", "create", "admin", "--role", "admin", *at, token=first)
        second = made.stdout.strip()
        assert (await command("token", "revoke", first, "--yes", *at, token=second)).exit_code == 0
    with serving(tmp_path / "log", "--admin-token-file", file) as (_, ready):
        at = ["--address", ready["address"]]
        assert "revoked" in (await command("status", *at, token=first)).stderr
        assert "the admin token file" in (await command("audit", *at, token=second)).stdout


async def test_the_steps_for_a_lost_log_do_not_revive_the_files_token(tmp_path):
    revoked = f"txc_{secrets.token_hex(6)}_{secrets.token_hex(32)}"
    (file := tmp_path / "secret").write_text(revoked)
    new = (await command("token", "bootstrap", "--data-dir", str(tmp_path / "log"))).stdout.strip()
    with serving(tmp_path / "log", "--admin-token-file", file) as (_, ready):
        at = ["--address", ready["address"]]
        assert (await command("token", "list", *at, token=new)).exit_code == 0
        assert "revoked" in (await command("token", "list", *at, token=revoked)).stderr


def test_a_password_is_no_token_and_is_not_shown(tmp_path):
    (file := tmp_path / "secret").write_text("hunter2")
    done = check("--admin-token-file", file)
    assert done.exit_code == 2
    assert "openssl rand" in done.stderr and "hunter2" not in done.output


async def test_bootstrap_follows_a_link_whose_folder_is_lost(tmp_path):
    (tmp_path / "link").symlink_to("lost")
    assert (await command("token", "bootstrap", "--data-dir", str(tmp_path / "link"))).stdout
    assert list((tmp_path / "lost").glob("bootstrap-*"))
