"""What to do about a saga or an enqueued call, and the commands for that."""

from coordinator.core.sagas.saga import Saga
from txcoord.v1 import saga_pb2 as wire


def advise(saga: Saga, report: wire.Saga) -> tuple[str, list[str]]:
    """It offers only commands that the saga would accept as it stands."""
    if saga.is_finished:
        return "Nothing is left to do.", []
    if report.status == wire.SAGA_STATUS_PAUSED:
        advice = "It may have gone further before the log was restored. Check what it has done."
        ways = {"resume": "let it go on"}
    elif report.status == wire.SAGA_STATUS_STUCK:
        cause = "Deploy code that fits it" if report.parked else "Remove the obstacle"
        advice = f"{cause}, and it goes on by itself."
        ways = {"retry": "try again now"}
    else:
        advice, ways = "It goes on by itself.", {}
    if ways:
        ways["mark-done"] = "record that you did the next step by hand"
    if saga.is_enqueued:
        ways["discard"] = "give the call up"
    elif saga.can_turn_back:
        ways["cancel"] = "undo the saga"
    advice += "".join(f' Use "{verb}" to {effect}.' for verb, effect in ways.items())
    return advice, [f"txcoord sagas {verb} {saga.id}" for verb in ways]
