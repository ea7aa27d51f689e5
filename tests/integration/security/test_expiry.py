"""A certificate's dates: which one is served, and how an operator learns of them."""

import ssl
import time
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from structlog.testing import capture_logs

from coordinator.server.certificates import Certificates
from participant_sdk import Tls
from tests.integration.operating.console import cli
from tests.support.secured import Authority, SecuredWorld

DAY_S = 86_400


@pytest.fixture
def issue(tmp_path):
    """Writes the daemon's certificate anew, to last between two days that count from today."""
    ca = Authority(tmp_path)
    cert, key = ca.issue("server")
    model = x509.load_pem_x509_certificate(cert.read_bytes())
    signer = serialization.load_pem_private_key((tmp_path / "ca.key").read_bytes(), None)

    def issue(first_day, last_day):
        start, end = (datetime.now(UTC) + timedelta(days) for days in (first_day, last_day))
        new = x509.CertificateBuilder(
            model.issuer, model.subject, model.public_key(), 1, start, end, list(model.extensions)
        ).sign(signer, hashes.SHA256())
        cert.write_bytes(new.public_bytes(serialization.Encoding.PEM) + ca.cert.read_bytes())
        return cert, key

    return issue


def days_left(certificates):
    return round((certificates.validity().end_s - time.time()) / DAY_S)


@pytest.mark.parametrize(("days", "cause"), [((-9, -1), "expired"), ((1, 9), "not valid until")])
def test_a_certificate_that_is_not_valid_does_not_replace_a_valid_one(issue, days, cause):
    certificates = Certificates(*issue(-1, 30))
    issue(*days)
    with capture_logs() as lines:
        assert [days_left(certificates) for _ in range(2)] == [30, 30]
    [line] = lines
    assert line["event"] == "kept the old certificate" and cause in line["cause"]
    issue(-1, 20_000)
    assert days_left(certificates) == 20_000


def test_one_that_came_early_is_taken_up_when_it_becomes_valid(issue, monkeypatch):
    certificates = Certificates(*issue(-1, 30))
    issue(1, 92)
    assert days_left(certificates) == 30
    later_s = time.time() + 2 * DAY_S
    monkeypatch.setattr(time, "time", lambda: later_s)
    assert days_left(certificates) == 90


def test_a_daemon_with_an_expired_one_says_so_and_takes_up_its_renewal(issue):
    with capture_logs() as lines:
        certificates = Certificates(*issue(-9, -1))
    assert [line["log_level"] for line in lines] == ["error"]
    issue(-1, 30)
    assert days_left(certificates) == 30


async def test_status_and_metrics_show_the_version_and_warn_of_the_expiry(issue, tmp_path):
    ca_file = tmp_path / "ca.crt"
    world = SecuredWorld(tmp_path, Tls(ca_file=ca_file), certificates=Certificates(*issue(-0.1, 1)))
    await world.start_daemon()

    async def status():
        return await cli(world, "status", "--ca-file", ca_file, token=world.admin)

    async def page(path):
        url = f"https://{world.daemon.http_address}/{path}"
        headers = {"Authorization": f"Bearer {world.admin}"}
        context = ssl.create_default_context(cafile=ca_file)
        async with aiohttp.ClientSession() as s, s.get(url, headers=headers, ssl=context) as answer:
            return await answer.text()

    try:
        version = (await cli(world, "--version")).stdout.split()[-1]
        fresh = await status()
        assert fresh.exit_code == 0 and version in fresh.stdout and "expires 20" in fresh.stdout
        issue(-80, 10)
        late = await status()
        assert late.exit_code == 3 and "certificate expires at" in late.stdout
        assert "certificate expires at" in await page("overview.json")
        lines = (await page("metrics")).splitlines()
        metrics = dict(line.rsplit(" ", 1) for line in lines if line.startswith("txcoord_"))
        assert round(float(metrics["txcoord_certificate_remaining_seconds"]) / DAY_S) == 10
        assert f'txcoord_build_info{{version="{version}"}}' in metrics
    finally:
        await world.close()
