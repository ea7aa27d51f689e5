"""Which releases of MariaDB and MySQL a participant starts on."""

import pytest

from participant_sdk import ResourceUnusable
from participant_sdk.sql._dialects import mysql


@pytest.mark.parametrize("driver", ["pymysql"])
@pytest.mark.parametrize(
    ("too_old", "oldest"), [("8.0.29-log", "8.0.30-log"), ("10.4.34-MariaDB", "10.5.0-MariaDB")]
)
async def test_a_server_below_the_floor_is_refused(site, monkeypatch, too_old, oldest):
    survey = mysql._SURVEY

    def report(version):
        monkeypatch.setattr(mysql, "_SURVEY", survey.replace("version()", f"'{version}'"))

    report(too_old)
    with pytest.raises(ResourceUnusable, match=r"older than MariaDB 10\.5 or MySQL 8\.0\.30"):
        await site.start()
    report(oldest)
    await site.start()
