"""Tells each kind of caller how its transaction ended."""

from collections.abc import Sequence

from coordinator.core.base.effects import Caller, Effects, Unfenced
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire.failures import Failure, fail, reasons


def tell_committed(
    effects: Effects,
    caller: Caller,
    transaction_id: str,
    results_json: Sequence[str],
    *,
    replayed: bool = False,
) -> None:
    reply = wire.Reply(number=caller.number)
    match caller.kind:
        case "transact":
            response = reply.transact
            response.transaction_id = transaction_id
            response.results_json.extend(results_json)
            response.replayed = replayed
        case "commit":
            reply.commit.transaction_id = transaction_id
        case "call":
            reply.call.result_json = results_json[0]
        case "begin":
            reply.begin.transaction_id = transaction_id
            reply.begin.results_json.extend(results_json)
            reply.begin.replayed = True
        case _:
            reply.failure.CopyFrom(already_committed(transaction_id))
    effects.reply(caller, reply, Unfenced.LOGGED)


def tell_aborted(effects: Effects, caller: Caller, failure: Failure) -> None:
    if caller.kind == "abort":
        reply = wire.Reply(number=caller.number, abort=wire.AbortResponse())
        effects.reply(caller, reply, Unfenced.NOT_DONE)
    elif failure.reason == reasons.REASON_APPLICATION_ERROR:
        # "Insufficient funds" is as much a reading of the data as a result is.
        effects.fail(caller, failure)
    else:
        effects.fail(caller, failure, Unfenced.NOT_DONE)


def already_committed(transaction_id: str) -> Failure:
    failure = fail(reasons.REASON_ALREADY_COMMITTED, f"Transaction {transaction_id} has committed.")
    failure.transaction_id = transaction_id
    return failure
