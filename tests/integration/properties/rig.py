"""The pure core on a real log, with every effect checked as it comes out."""

from collections import Counter, defaultdict, deque
from random import Random

from coordinator.core import Core, Settings, Stats
from coordinator.core.sagas.lanes import Lane
from coordinator.log.sqlite import SqliteLog
from coordinator.runtime.epoch import look_up
from tests.integration.properties.nonsense import MAX_BATCH_BYTES
from tests.support.insides import Insides
from txcoord.v1 import participant_pb2 as attach
from txcoord.wire import ids
from txcoord.wire.limits import BATCH_BYTES

# A message may be added to a batch that is all but full.
MAX_MESSAGE_BYTES = MAX_BATCH_BYTES - BATCH_BYTES - 1024
OPTIONS = {
    name.removeprefix("TRANSACTION_OPTION_").lower(): option
    for name, option in attach.TransactionOption.items()
    if option
}


def hello(name, store_id="", **fields):
    methods = [attach.Method(name=method, option=option) for method, option in OPTIONS.items()]
    methods.append(attach.Method(name="external", option=OPTIONS["join"], external=True))
    greeting = attach.Hello(name=name, store_id=store_id or name, methods=methods, **fields)
    return attach.FromParticipant(hello=greeting)


class Rig:
    def __init__(self, folder, seed=0, **settings):
        self.log = SqliteLog(folder)
        self.settings = Settings(**settings)
        self.now_s = 0.0
        self._random = Random(f"coordinator {seed}")
        self._unanswered = Counter()
        self.replies = defaultdict(deque)
        self.inboxes = defaultdict(deque)
        self.hung_up = set()
        self.checks_each_step = True

    async def __aenter__(self):
        recovered = await self.log.open(*(ids.new_identity(self._random) for _ in range(2)))
        self.core = Insides(Core(recovered, self.settings, Stats(), self._random, self.now_s))
        return self

    async def __aexit__(self, *_):
        await self.log.close()

    def step(self, event, *arguments):
        core = self.core
        core.advance(self.now_s)
        event(*arguments)
        effects = core.take_output()
        if self.checks_each_step:
            core.check_invariants()
        for queues, sent in ((self.replies, effects.replies), (self.inboxes, effects.messages)):
            for peer, items in sent.items():
                assert max((item.ByteSize() for item in items), default=0) <= MAX_MESSAGE_BYTES
                queues[peer].extend(items)
        for peer, replies in effects.replies.items():
            for reply in replies:
                assert self._unanswered[peer, reply.number] > 0, f"A second reply: {reply}"
                self._unanswered[peer, reply.number] -= 1
        self.hung_up.update(effects.hangups)

    def request(self, peer, request):
        if request.ByteSize() < MAX_BATCH_BYTES:
            self._unanswered[peer, request.number] += 1
            self.step(self.core.on_request, peer, request)

    def send(self, peer, *messages, position=0):
        batch = attach.AttachRequest(messages=messages, position=position)
        if peer not in self.hung_up and batch.ByteSize() <= MAX_BATCH_BYTES:
            self.step(self.core.on_participant_batch, peer, batch)

    async def attach(self, peer, greeting, position=0):
        """A store's first Hello in an epoch waits for the log."""
        self.send(peer, greeting, position=position)
        while await self.use_log():
            pass

    def pass_time(self, seconds):
        self.now_s += seconds
        if self.core.clock.wake_s <= self.now_s:
            self.step(self.core.tick)

    async def use_log(self, meanwhile=lambda: None):
        """One round of the log's work. Returns whether there was any."""
        write, lookups = self.core.take_write(), self.core.take_lookups()
        if write is not None:
            await self.log.write(write)
            meanwhile()
            self.step(self.core.written, write)
        if lookups is not None:
            findings = await look_up(self.log, lookups)
            meanwhile()
            self.step(self.core.found, findings)
        return write is not None or lookups is not None

    def check_nothing_is_left(self):
        core = self.core
        assert not +self._unanswered
        assert not core.transactions.open and not core.standalone.open
        assert core.transactions.open_bytes == core.transactions.standalone_calls == 0
        assert not core.confirmations.pending and not core.operations.attempts
        assert not core.deadlocks.reports
        assert not core.sagas.admission.starting and not core.sagas.runner.attempts
        for member in core.participants.records.values():
            # A saga waits for its participant for as long as it takes.
            assert not member.load and all(isinstance(work, Lane) for work in member.parked)


class Obedient:
    """Works out a correct participant's answer to each message."""

    def __init__(self):
        self.calls = Counter()

    def answer(self, message):
        answer = attach.FromParticipant()
        match message.WhichOneof("kind"):
            case "invoke":
                invoke = message.invoke
                self.calls[invoke.transaction_id] += len(invoke.calls)
                if invoke.prepare:
                    self._vote(answer.vote, invoke.transaction_id)
                else:
                    answer.result.number = invoke.number
                    answer.result.transaction_id = invoke.transaction_id
                part = answer.vote if invoke.prepare else answer.result
                part.results_json.extend(["1"] * len(invoke.calls))
            case "check":
                answer.checked.number = message.check.number
                answer.checked.SetInParent()
            case "prepare":
                self._vote(answer.vote, message.prepare.transaction_id)
            case "decide" if message.decide.commit:
                answer.acknowledge.transaction_ids.extend(message.decide.transaction_ids)
            case _:
                return None
        return answer

    def _vote(self, vote, transaction_id):
        vote.transaction_id, vote.calls = transaction_id, self.calls[transaction_id]
        vote.ballot = attach.BALLOT_PREPARED
