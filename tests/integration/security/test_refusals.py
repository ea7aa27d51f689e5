"""What an operator learns of the callers that are refused."""

from structlog.testing import capture_logs

from coordinator.server.refusals import RefusalLog
from tests.integration.security.test_http import bearer, get
from txcoord.v1.monitor_pb2 import GetStatusRequest


def warned(lines):
    return [(x["host"], x["token_id"]) for x in lines if x["log_level"] == "warning"]


async def test_a_refused_token_is_logged_once_by_its_id_and_never_by_its_secret(secured):
    revoked, client = await secured.token("old", "monitor"), await secured.token("web")
    await secured.revoke(revoked)
    with capture_logs() as lines:
        for token in (revoked, revoked, "mistyped"):
            await secured.code(token, "Monitor.GetStatus", GetStatusRequest())
        await get(secured, "/metrics", bearer(client))
    ids = (revoked.split("_")[1], "", client.split("_")[1])
    assert warned(lines) == [("127.0.0.1", token_id) for token_id in ids]
    assert not [
        secret for secret in (revoked[-64:], client[-64:], "mistyped") if secret in str(lines)
    ]


def test_many_refused_callers_cannot_flood_the_log():
    now_s = 1.0
    refusals = RefusalLog(lambda: now_s)
    with capture_logs() as lines:
        for number in range(100):
            refusals.note("host", str(number), "GET", "wrong")
        now_s += 60
        refusals.note("host", "0", "GET", "wrong")
    assert len(warned(lines)) == 21
