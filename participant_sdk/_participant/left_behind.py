"""Reports of work that a resource cannot undo, kept until the coordinator has them in its log."""

from participant_sdk._base.logs import logger
from participant_sdk._participant.branch import Send
from txcoord.v1 import participant_pb2 as wire

_MAX_REPORTS = 1_000
_MAX_MESSAGE_LENGTH = 300


class LeftBehind:
    def __init__(self, name: str) -> None:
        self._name = name
        # By transaction id.
        self.unnoted: dict[str, wire.FromParticipant] = {}

    def report(self, transaction_id: str, message: str, send: Send | None) -> None:
        if transaction_id in self.unnoted:
            return
        text = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
        # All that remains if the process dies now, or if too many reports wait.
        logger.error('"%s" cannot undo all of transaction %s: %r', self._name, transaction_id, text)
        report = wire.FromParticipant(
            left_behind=wire.LeftBehind(transaction_id=transaction_id, message=text)
        )
        if len(self.unnoted) < _MAX_REPORTS:
            self.unnoted[transaction_id] = report
        if send is not None:
            send(report)

    def resend(self, send: Send) -> None:
        for report in self.unnoted.values():
            send(report)
