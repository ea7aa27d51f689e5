"""What was said to the participant and by it, and the rules that any message can break."""

import re
import secrets
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from google.protobuf import text_format

from coordinator.cli.conform.streams import Stream
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.failure_pb2 import Failure
from txcoord.wire import ids

# The same in every run, so that a store can be checked again and a real one is told apart.
LOG = wire.LogMark(log_id="c0f0c0f0c0f0c0f0", epoch_id="c0f0c0f0c0f0c0f0", position=1)

_ID = re.compile(rf'"({LOG.epoch_id}-[0-9a-f-]{{33}})"')
_YES = (wire.BALLOT_PREPARED, wire.BALLOT_READ_ONLY)
_KEPT_LINES = 40
_LINE_CHARACTERS = 400


def is_ours(transaction_id: str) -> bool:
    return ids.epoch_of(transaction_id) == LOG.epoch_id


@dataclass(eq=False)
class Branch:
    id: str
    label: str
    stream: Stream
    # How many calls it was sent, in all and by unanswered invocation.
    calls: int = 0
    running: dict[int, int] = field(default_factory=dict)
    # Of its latest invocation.
    results_json: Sequence[str] = ()
    failure: Failure | None = None
    asked_to_vote: bool = False
    ballot: wire.Ballot.ValueType = wire.BALLOT_UNSPECIFIED
    commits: bool | None = None
    # The values of `vanished` that have come since this was cleared, the first one first.
    acknowledgements: list[bool] = field(default_factory=list)

    def __str__(self) -> str:
        return self.label

    @property
    def voted_yes(self) -> bool:
        return self.ballot in _YES

    @property
    def has_answered(self) -> bool:
        if self.asked_to_vote:
            return bool(self.ballot)
        return self.failure is not None or not self.running


@dataclass(frozen=True)
class Violation:
    cause: str
    exchange: list[str]


class Record:
    def __init__(self) -> None:
        self.branches: dict[str, Branch] = {}
        # The first of each rule.
        self.violations: dict[str, Violation] = {}
        self.lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self.first_hello: wire.Hello | None = None
        # The highest that the store has reported.
        self.position = 0
        self.has_sent_waits = False
        self._has_prepared = False

    def new_branch(self, stream: Stream) -> Branch:
        prefix = ids.id_prefix(LOG.epoch_id, time.time_ns() // 10**6)
        branch = Branch(prefix + secrets.token_hex(10), f"T{len(self.branches) + 1}", stream)
        self.branches[branch.id] = branch
        return branch

    def note(self, event: str) -> None:
        self.lines.append(f"-- {event}")

    def note_message(self, message: wire.ToParticipant | wire.FromParticipant) -> None:
        kind = message.WhichOneof("kind")
        text = "(a kind that is unknown here)"
        if kind is not None:
            body = type(inner := getattr(message, kind))()
            body.CopyFrom(inner)
            if kind == "hello":
                body.ClearField("methods")
            fields = text_format.MessageToString(body, as_one_line=True).replace('\\"', "'")
            text = f"{body.DESCRIPTOR.name} {_ID.sub(self._label, fields)}".strip()
        arrow = "->" if isinstance(message, wire.ToParticipant) else "<-"
        line = f"{arrow} {text[:_LINE_CHARACTERS]}"
        if not self.lines or self.lines[-1] != line:
            self.lines.append(line)

    def _label(self, match: re.Match[str]) -> str:
        return str(self.branches.get(match[1], match[0]))

    def violate(self, rule: str, cause: str) -> None:
        self.violations.setdefault(rule, Violation(cause, list(self.lines)))

    def on_message(self, stream: Stream, message: wire.FromParticipant, position: int) -> None:
        self.note_message(message)
        kind = message.WhichOneof("kind")
        if kind == "hello" and stream.hello is None:
            stream.hello, stream.position = message.hello, position
        elif kind == "hello":
            self.violate("hello", "It sent Hello twice on one stream.")
        elif kind is not None and not stream.welcomed:
            self.violate("hello", "It sent another message than Hello before Welcome.")
        elif kind == "result":
            self._on_result(stream, message.result)
        elif kind == "vote":
            self._on_vote(stream, message.vote)
        elif kind == "acknowledge":
            self._on_acknowledge(message.acknowledge)
        elif kind == "waits":
            stream.waits = list(message.waits.waits)
            self.has_sent_waits = True
        if stream.welcomed:
            self.position = max(self.position, position)

    def on_welcome(self, hello: wire.Hello, position: int) -> None:
        """Each of these would put the store in quarantine."""
        first = self.first_hello = self.first_hello or hello
        if (hello.name, hello.store_id) != (first.name, first.store_id):
            self.violate("identity", f"Its name or store id changed, from {first.store_id}.")
        if self._has_prepared and not hello.log.log_id:
            self.violate("identity", "It has voted PREPARED, and its Hello lacks the log mark.")
        if position < self.position:
            self.violate("identity", f"Its position fell from {self.position} to {position}.")
        self.position = position

    def known(self, transaction_ids: Iterable[str]) -> list[Branch]:
        return [self.branches[t] for t in transaction_ids if t in self.branches]

    def _awaited(self, stream: Stream, transaction_id: str, succeeded: bool) -> Branch | None:
        """An answer may cross an abort, and is then ignored."""
        branch = self.branches.get(transaction_id)
        if branch is not None and branch.stream is not stream:
            if succeeded:
                self.violate("undo-unprepared", f"It answered for {branch} on a new stream.")
            return None
        return branch if branch and branch.commits is None and branch.failure is None else None

    def _on_result(self, stream: Stream, result: wire.Result) -> None:
        failed = result.HasField("failure")
        if (branch := self._awaited(stream, result.transaction_id, not failed)) is None:
            return
        if failed:
            branch.failure = result.failure
        elif branch.asked_to_vote or result.number not in branch.running:
            self.violate("answers", f"It sent a Result for {branch} that nobody asked for.")
        else:
            self._take_results(branch, result.results_json, branch.running.pop(result.number))

    def _on_vote(self, stream: Stream, vote: wire.Vote) -> None:
        is_yes = vote.ballot in _YES
        # A check may ask a branch that has failed for its vote, and judges that itself.
        failed = self.branches.get(vote.transaction_id)
        if failed and failed.failure is not None and failed.asked_to_vote and not failed.ballot:
            failed.ballot = vote.ballot or wire.BALLOT_NO
        if (branch := self._awaited(stream, vote.transaction_id, is_yes)) is None:
            return
        if branch.ballot:
            self.violate("answers", f"It voted twice on {branch}.")
        elif not is_yes:
            branch.ballot, branch.failure = wire.BALLOT_NO, vote.failure
        elif not branch.asked_to_vote:
            self.violate("answers", f"It voted for {branch} without being asked.")
        else:
            branch.ballot = vote.ballot
            self._has_prepared |= vote.ballot == wire.BALLOT_PREPARED
            if vote.calls != branch.calls:
                cause = f"Its vote on {branch} counts {vote.calls} calls, of {branch.calls}."
                self.violate("answers", cause)
            if vote.uses or vote.follows:
                self.violate("answers", f"{branch} follows another, without `may_follow`.")
            if branch.running:
                self._take_results(branch, vote.results_json, branch.running.popitem()[1])

    def _take_results(self, branch: Branch, results_json: Sequence[str], calls: int) -> None:
        branch.results_json = results_json
        if len(results_json) != calls:
            cause = f"It gave {len(results_json)} results for {calls} calls of {branch}."
            self.violate("answers", cause)

    def _on_acknowledge(self, message: wire.Acknowledge) -> None:
        for branch in self.known(message.transaction_ids):
            if message.vanished not in branch.acknowledgements:
                branch.acknowledgements.append(message.vanished)
            if not (message.vanished or (branch.commits and branch.ballot == wire.BALLOT_PREPARED)):
                cause = f"It acknowledged {branch}, which it has not prepared and committed."
                self.violate("not-found", cause)
