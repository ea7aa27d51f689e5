"""What a status says of the daemon itself, which its core does not know."""

import time
from importlib import metadata

from coordinator.runtime.engine import Engine
from coordinator.server.certificates import Certificates, spell_time
from txcoord.v1.monitor_pb2 import GetStatusResponse

VERSION = metadata.version("txcoord")


def add_own_status(
    report: GetStatusResponse, engine: Engine, certificates: Certificates | None
) -> None:
    report.MergeFrom(GetStatusResponse(leadership=engine.leadership(), version=VERSION))
    if certificates is None:
        return
    validity = certificates.validity()
    report.certificate_expires = when = spell_time(validity.end_s)
    if validity.ends_soon:
        verb = "expired" if validity.end_s < time.time() else "expires"
        text = f"The daemon's certificate {verb} at {when}. Without a new one, nobody can connect."
        report.concerns.add(kind="certificate", text=text)
        report.concern_count += 1
