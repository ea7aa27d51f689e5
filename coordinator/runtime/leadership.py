"""What an operator is shown of a shared log."""

from coordinator.runtime.engine import Engine
from txcoord.v1.monitor_pb2 import Leadership


def leadership(engine: Engine) -> Leadership | None:
    """None for a log that cannot have standbys."""
    if (standby := engine.standby) is None:
        return None
    lease = standby.lease
    return Leadership(
        role=engine.role.value,
        name=standby.name,
        leader=lease.holder if lease else standby.name,
        lease_s=lease.duration_s if lease else engine.settings.lease_s,
        synchronous=standby.log.is_synchronous,
        takeovers=engine.stats.takeovers,
    )
