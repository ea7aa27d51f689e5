"""The language of the scripts: an event, and then exactly the effects that it has.

    s.client.commit("t1").expect("a <- prepare t1")
    s.a.vote("t1").expect("log <- commit t1 at a")
    s.log.land().expect("client <- commit t1: committed", "a <- commit t1")

An effect is a line, "RECEIVER <- WHAT". A reply repeats its request before the colon, and one
write to the log lists its records with semicolons. An effect that no `expect` names fails the
test. Order counts among the messages to one participant, and nowhere else.

A script names its ids, and each is made when its name is first used. Ids that the coordinator
makes are called x1, x2 and so on, and sagas s1, s2. Time passes only in `wait`.
"""

import contextlib
import copy
import re
from collections import Counter, defaultdict, deque
from itertools import count
from unittest import mock

import pytest

from tests.unit.coordinator.core.harness import Harness, MemoryLog, NoJitter
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1 import monitor_pb2, operator_pb2, saga_pb2
from txcoord.v1 import participant_pb2 as attach
from txcoord.wire import ids
from txcoord.wire.failures import Failure, fail, reason_name, reasons

_ID = re.compile(r"(saga|[0-9a-f]{16})-[0-9a-f]{12}-[0-9a-f]{20}")
_METHODS = [
    attach.Method(name="add", option=attach.TRANSACTION_OPTION_CREATE_OR_JOIN),
    attach.Method(name="undo", option=attach.TRANSACTION_OPTION_CREATE_OR_JOIN),
    attach.Method(name="create", option=attach.TRANSACTION_OPTION_CREATE),
    attach.Method(name="suppress", option=attach.TRANSACTION_OPTION_SUPPRESS),
    attach.Method(
        name="charge", option=attach.TRANSACTION_OPTION_JOIN, external=True, compensate="undo"
    ),
    attach.Method(name="flow", option=attach.TRANSACTION_OPTION_NOT_ALLOWED, saga=True),
    attach.Method(name="paired", option=attach.TRANSACTION_OPTION_JOIN, compensate="undo"),
]


class Script:
    """A coordinator with two clients, an operator, and the participants `a` and `b` attached."""

    def __init__(self, shared_log=False, **settings):
        self._settings = settings
        self._random = NoJitter(0)
        self._ids = {}
        self._unnamed = Counter()
        self._effects = []
        self._peers = {}
        self.numbers = count(1)
        self.log = Log(self, MemoryLog(shared_log))
        self.client, self.other = Client(self, "client"), Client(self, "other")
        self.operator = Operator(self)
        self.restart()
        self.a, self.b = self.attached("a"), self.attached("b")

    # Expectations

    def expect(self, *effects):
        __tracebackhide__ = True
        got, self._effects = self._effects, []
        if _in_order(got) != _in_order(effects):
            lines = ["Expected:", *_indented(effects), "Got:", *_indented(got)]
            pytest.fail("\n".join(lines))
        return self

    def expect_nothing(self):
        __tracebackhide__ = True
        return self.expect()

    def event(self, happen, *arguments):
        __tracebackhide__ = True
        self.expect_nothing()
        happen(*arguments)
        return self

    # Events

    def wait(self, seconds):
        return self.event(self.harness.pass_time, seconds)

    def drain(self):
        return self.event(self.harness.drain)

    def restart(self, log=None, restored=False, clock_s=1000.0):
        """Kills the coordinator and starts another. Streams end, and a pending write is lost."""
        self.log.data = data = log or self.log.data
        self.harness = Harness(self, data, self._random, clock_s, self._settings, restored)
        self._peers.clear()
        for client in (self.client, self.other):
            client.peer = self.connect(client)
        return self.event(self.harness.start)

    # Common openings

    def process(self, name, label=None, store=None, **hello):
        """A participant's process that has yet to say hello. Effects name it by `label`."""
        return Participant(self, name, label or name, store or f"store-{name}", hello)

    def attached(self, name, **hello):
        participant = self.process(name, **hello)
        participant.hello().expect(f"{name} <- welcome", f"log <- {name} is store-{name}")
        self.log.land().expect_nothing()
        return participant

    def working(self, t, *participants):
        """Begins `t`, and completes one call at each participant."""
        self.client.begin(t).expect(f"client <- begin {t}: begun")
        for p in participants:
            self.client.call(t, p.name).expect(f"{p.label} <- invoke {t} add")
            p.result(t).expect(f"client <- call {t}: 1")

    def preparing(self, t, *participants):
        """Goes on until all have been asked for their votes."""
        self.working(t, *participants)
        self.client.commit(t).expect(*(f"{p.label} <- prepare {t}" for p in participants))

    def deciding(self, t, *participants):
        """Goes on until the commit record is being written."""
        self.preparing(t, *participants)
        for p in participants:
            p.vote(t)
        self.expect(f"log <- commit {t} at {' '.join(p.name for p in participants)}")

    def committed(self, t, *participants):
        """Goes on until everyone has been told. Nobody has acknowledged."""
        self.deciding(t, *participants)
        told = (f"{p.label} <- commit {t}" for p in participants)
        self.log.land().expect(f"client <- commit {t}: committed", *told)

    def confirmed(self, t, *participants):
        """Goes on until the log holds every acknowledgement."""
        self.committed(t, *participants)
        for p in participants:
            p.acknowledge(t)
        self.wait(0.1).expect(f"log <- confirmed {t}")
        self.log.land().expect(*(f"{p.label} <- forget {t}" for p in participants))

    def one_shot(self, t, *participants):
        """Sends `t` as a one-shot, with one call for each participant."""
        invoked = (f"{p.label} <- invoke {t} add + prepare" for p in participants)
        self.client.transact(t, *(f"{p.name}.add" for p in participants)).expect(*invoked)

    def saga(self, *steps, **fields):
        """Starts the saga s1, and goes on until its first step is running as x1."""
        participant, method = steps[0].rstrip("!").split(".")
        self.client.start_saga(*steps, **fields).expect("log <- s1 at step 0")
        self.log.land().expect(
            "client <- start saga: started s1",
            f"{participant} <- invoke x1 {method} for s1 step 0 + prepare",
        )

    # Names

    def id(self, name):
        if name and name not in self._ids:
            self._ids[name] = ids.new_transaction_id(self.harness.id_prefix(), self._random)
        return self._ids.get(name, "")

    def ids(self, names):
        return [self.id(name) for name in names]

    def _name(self, match):
        for name, known in self._ids.items():
            if known == match[0]:
                return name
        letter = "s" if match[1] == "saga" else "x"
        self._unnamed[letter] += 1
        name = f"{letter}{self._unnamed[letter]}"
        self._ids[name] = match[0]
        return name

    # For the harness, and the peers

    def connect(self, peer):
        number = next(self.numbers)
        self._peers[number] = peer
        return number

    def note(self, receiver, text):
        self._effects.append(f"{receiver} <- {_ID.sub(self._name, text)}")

    def disconnect(self, number):
        del self._peers[number]

    def on_reply(self, peer, reply):
        if peer in self._peers:
            self._peers[peer].receive(reply)

    on_message = on_reply

    def on_hangup(self, peer):
        self.note(self._peers.pop(peer).label, "end of stream")

    def on_log(self, text):
        self.note("log", text)


class Log:
    def __init__(self, script, data):
        self._s = script
        self.data = data

    def land(self):
        """The write or fence that is under way succeeds."""
        return self._s.event(self._s.harness.land_write)

    def land_unheard(self):
        """The write succeeds, and the coordinator is not told. Restart it next."""
        return self._s.event(self._s.harness.land_write, True)

    def hold_fences(self):
        self._s.harness.holds_fences = True

    def hold_lookups(self):
        self._s.harness.holds_lookups = True

    def answer(self):
        return self._s.event(self._s.harness.answer_lookups)

    def measure(self, space):
        return self._s.event(self._s.harness.measure, space)

    def prune(self):
        return self._s.event(self._s.harness.prune)

    def copy(self):
        return copy.deepcopy(self.data)

    def empty(self):
        return MemoryLog()


class Client:
    def __init__(self, script, label):
        self._s = script
        self.label = label
        self._unanswered = {}
        # The latest reply.
        self.last = None

    def begin(self, t, operation_id="", request_json="", **options):
        fields = {"operation_id": operation_id, "request_json": request_json}
        return self._send("begin", t, options=options or None, **fields)

    def begin_local(self, t, **options):
        return self._send("begin", t, may_have_local=True, options=options or None)

    def enlist(self, t, *participants, preparing=False):
        branches = [{"key": p.key} for p in participants]
        return self._send("enlist", t, branches=branches, preparing=preparing)

    def commit_local(self, t, *participants, voted=True, readers=(), begin=None):
        """`begin` is the options of a Begin that comes with it."""
        branches = [
            {"key": p.key, "prepared": p not in readers, "position": p.position}
            for p in participants
        ]
        begin = None if begin is None else {"may_have_local": True, "options": begin}
        return self._send("commit", t, local={"branches": branches, "voted": voted}, begin=begin)

    def snapshot(self, t, *names, **fields):
        begin = {"transaction_id": self._s.id(t)}
        request = {"participants": names, "begin": begin, **fields}
        return self._request(f"snapshot {t}", snapshot=request)

    def call(self, t, participant, method="add", **fields):
        return self._send("call", t, participant=participant, method=method, **fields)

    def commit(self, t, result_json="", follow_ups=None):
        return self._send("commit", t, result_json=result_json, follow_ups=follow_ups)

    def abort(self, t):
        return self._send("abort", t)

    def transact(self, t, *calls, operation_id="", arguments="", separate_prepare=False, **options):
        """Each call is "participant.method". With "" for `t`, the coordinator makes the id."""
        listed = [{**_call(call), "arguments_json": arguments} for call in calls]
        fields = {"operation_id": operation_id, "separate_prepare": separate_prepare}
        fields["follow_ups"] = options.pop("follow_ups", None)
        fields["in_order"] = options.pop("in_order", False)
        return self._send("transact", t, calls=listed, options=options or None, **fields)

    def outcome(self, t="", operation_id="", **fields):
        query = {"transaction_id": self._s.id(t), "operation_id": operation_id, **fields}
        return self._request(f"outcome {t or operation_id}", get_outcome=query)

    def ticket(self, t, ticket):
        return self._send("issue_ticket", t, ticket=_ticket(ticket))

    def start_saga(self, *steps, **fields):
        listed = list(map(saga_step, steps))
        return self._request("start saga", start_saga={"steps": listed, **fields})

    def signal(self, saga, name, value_json="", signal_id=""):
        fields = {"name": name, "value_json": value_json, "signal_id": signal_id}
        return self._request(f"signal {saga}", signal_saga={"saga_id": self._s.id(saga), **fields})

    def cancel(self, saga):
        return self._request(f"cancel {saga}", cancel_own_saga={"saga_id": self._s.id(saga)})

    def get_saga(self, saga, **fields):
        return self._request(f"get {saga}", get_saga={"saga_id": self._s.id(saga), **fields})

    def disconnect(self):
        self._s.disconnect(self.peer)
        return self._s.event(self._s.harness.client_gone, self.peer)

    def _send(self, kind, t, **fields):
        asked = f"{kind.removeprefix('issue_')} {t}".strip()
        return self._request(asked, **{kind: {"transaction_id": self._s.id(t), **fields}})

    def _request(self, asked, **kind):
        request = wire.Request(number=next(self._s.numbers), **kind)
        self._unanswered[request.number] = (asked, request)
        return self._s.event(self._s.harness.request, self.peer, request)

    def receive(self, reply):
        assert reply.number in self._unanswered, f"A second reply: {reply}"
        asked, request = self._unanswered.pop(reply.number)
        self.last = reply
        self._s.note(self.label, f"{asked}: {_reply_text(request, reply)}")


class Participant:
    """One process. It counts its calls and saves its log mark as a correct participant does."""

    def __init__(self, script, name, label, store, hello):
        self._s = script
        self.name = name
        self.label = label
        self.store = store
        self.position = 0
        self.mark = None
        self._hello = hello
        self._calls = Counter()
        self._invoked = defaultdict(deque)
        self._joining = {}
        # The latest message of each kind.
        self.last = {}

    def hello(self, prepared=(), uses=None, lacking=(), **fields):
        """Opens a new stream. `uses` says whose writes each prepared branch rests on."""
        self.peer = self._s.connect(self)
        dependencies = [
            {"transaction_id": self._s.id(t), "uses": self._s.ids(used)}
            for t, used in (uses or {}).items()
        ]
        hello = attach.Hello(
            name=self.name,
            store_id=self.store,
            methods=[m for m in _METHODS if m.name not in lacking],
            log=self.mark,
            prepared=self._s.ids(prepared),
            dependencies=dependencies,
            **self._hello | fields,
        )
        return self._send(hello=hello)

    def disconnect(self):
        self._s.disconnect(self.peer)
        return self._s.event(self._s.harness.participant_gone, self.peer)

    def result(self, t, failure=None):
        invoke = self._invoked[self._s.id(t)].popleft()
        result = attach.Result(number=invoke.number, transaction_id=invoke.transaction_id)
        if failure:
            result.failure.CopyFrom(_failure(failure))
        else:
            result.results_json.extend(["1"] * len(invoke.calls))
        return self._send(result=result)

    def vote(
        self, t, read_only=False, calls=None, results=None, uses=(), follows=(), follow_ups=None
    ):
        transaction_id = self._s.id(t)
        listed = [c for i in self._invoked[transaction_id] if i.prepare for c in i.calls]
        vote = attach.Vote(
            transaction_id=transaction_id,
            ballot=attach.BALLOT_READ_ONLY if read_only else attach.BALLOT_PREPARED,
            calls=self._calls[transaction_id] if calls is None else calls,
            results_json=results or ["1"] * len(listed),
            uses=self._s.ids(uses),
            follows=self._s.ids(follows),
            follow_ups=follow_ups,
        )
        return self._send(vote=vote)

    def vote_no(self, t, failure="APPLICATION_ERROR", uses=()):
        vote = attach.Vote(
            transaction_id=self._s.id(t),
            ballot=attach.BALLOT_NO,
            failure=_failure(failure),
            uses=self._s.ids(uses),
        )
        return self._send(vote=vote)

    def checked(self, failure=None):
        number = self.last["check"].number
        return self._send(checked={"number": number, "failure": failure and _failure(failure)})

    def replayed(self, *steps, **answer):
        """Answers for a saga's function."""
        answer |= {"number": self.last["replay"].number, "steps": list(map(saga_step, steps))}
        return self._send(replayed=answer)

    def acknowledge(self, t, vanished=False):
        return self._send(acknowledge={"transaction_ids": [self._s.id(t)], "vanished": vanished})

    def opened(self, t, prepared=()):
        opened = {"transaction_id": self._s.id(t), "prepared": self._s.ids(prepared)}
        return self._send(snapshot_opened=opened)

    def taken(self, t):
        return self._send(snapshot_taken={"transaction_id": self._s.id(t)})

    def inquire(self, t):
        return self._send(inquire={"transaction_ids": [self._s.id(t)]})

    def join(self, t, ticket=""):
        join = attach.Join(
            number=next(self._s.numbers), transaction_id=self._s.id(t), ticket=_ticket(ticket)
        )
        self._joining[join.number] = join.transaction_id
        return self._send(join=join)

    def waits(self, t, behind, key="k", **fields):
        blockers = [self._s.id(name) for name in behind.split()]
        wait = attach.Wait(transaction_id=self._s.id(t), blockers=blockers, key=key, **fields)
        return self._send(waits={"waits": [wait]})

    def waits_no_more(self):
        return self._send(waits={})

    def left_behind(self, t):
        return self._send(left_behind={"transaction_id": self._s.id(t), "message": "A file."})

    @contextlib.contextmanager
    def in_one_batch(self):
        messages = []
        with mock.patch.object(self, "_send_batch", messages.extend):
            yield
        self._send_batch(messages)

    def _send(self, **kind):
        return self._send_batch([kind])

    def _send_batch(self, messages):
        batch = attach.AttachRequest(messages=messages, position=self.position)
        return self._s.event(self._s.harness.batch, self.peer, batch)

    def receive(self, message):
        kind = message.WhichOneof("kind")
        body = self.last[kind] = getattr(message, kind)
        for text in self._read(kind, body):
            self._s.note(self.label, text)

    def _read(self, kind, body):
        match kind:
            case "welcome":
                self.mark, self.key = body.log, body.key
                return [kind]
            case "invoke":
                self._calls[body.transaction_id] += len(body.calls)
                self._invoked[body.transaction_id].append(body)
                words = [kind, body.transaction_id, *(call.method for call in body.calls)]
                if body.HasField("step"):
                    words.append(f"for {body.step.saga_id} step {body.step.step}")
                return [" ".join(filter(None, words)) + " + prepare" * body.prepare]
            case "joined":
                transaction_id = self._joining.pop(body.number)
                if body.HasField("failure"):
                    return [f"join {transaction_id}: {_failure_text(body.failure)}"]
                self._calls[transaction_id] += 1
                return [f"join {transaction_id}: joined"]
            case "decide":
                decision = "commit" if body.commit else "abort"
                return [f"{decision} {t}" for t in body.transaction_ids]
            case "replay":
                return [f"replay {body.saga_id} after {len(body.history)}"]
            case "forget" | "hurry":
                return [f"{kind} {t}" for t in body.transaction_ids]
            case "prepare" | "noted" | "open_snapshot" | "take_snapshot":
                return [f"{kind.removesuffix('_snapshot')} {body.transaction_id}"]
            case _:
                return [kind]


class Operator:
    def __init__(self, script):
        self._s = script
        # The message of the latest refusal.
        self.refusal = ""

    def participant(self, name):
        """What `txcoord participants` shows of it."""
        listed = self._look(operator_pb2.ListParticipantsRequest()).participants
        return next(p for p in listed if p.name == name)

    def status(self):
        return self._look(monitor_pb2.GetStatusRequest())

    def show(self, t):
        return self._look(monitor_pb2.GetTransactionRequest(transaction_id=self._s.id(t)))

    def version_of(self, t):
        return self.show(t).version

    def abort(self, t):
        request = operator_pb2.AbortTransactionRequest(transaction_id=self._s.id(t))
        return self._ask(f"abort {t}", request)

    def accept(self, name, seen=""):
        request = operator_pb2.AcceptParticipantRequest(name=name, seen_version=seen)
        return self._ask(f"accept {name}", request)

    def retire(self, name, seen=""):
        request = operator_pb2.RetireParticipantRequest(name=name, seen_version=seen)
        return self._ask(f"retire {name}", request)

    def resolve(self, t, commit, force=False, seen=""):
        request = operator_pb2.ResolveRequest(
            transaction_id=self._s.id(t), commit=commit, force=force, seen_version=seen
        )
        return self._ask(f"resolve {t}", request)

    def clear(self, t, seen=""):
        request = operator_pb2.ClearHeuristicRequest(
            transaction_id=self._s.id(t), seen_version=seen
        )
        return self._ask(f"clear {t}", request)

    def cancel(self, saga, seen_step=None):
        request = saga_pb2.CancelSagaRequest(saga_id=self._s.id(saga), seen_step=seen_step)
        return self._ask(f"cancel {saga}", request)

    def discard(self, call):
        return self._ask(f"discard {call}", saga_pb2.DiscardCallRequest(saga_id=self._s.id(call)))

    def retry(self, saga):
        return self._ask(f"retry {saga}", saga_pb2.RetrySagaRequest(saga_id=self._s.id(saga)))

    def resume_all(self, seen_count=None):
        return self._ask("resume", saga_pb2.ResumeSagasRequest(all=True, seen_count=seen_count))

    def mark_done(self, saga, step, compensation=False, function=False):
        request = saga_pb2.MarkStepDoneRequest(
            saga_id=self._s.id(saga), step=step, compensation=compensation, function=function
        )
        return self._ask(f"mark done {saga}", request)

    def _look(self, request):
        responses = []
        self._s.event(self._s.harness.operate, request, responses.append)
        [response] = responses
        return response

    def _ask(self, asked, request):
        def done(response):
            is_refused = isinstance(response, Failure)
            self.refusal = response.message if is_refused else ""
            self._s.note("operator", f"{asked}: {'refused' if is_refused else 'done'}")

        return self._s.event(self._s.harness.operate, request, done)


def _reply_text(request, reply):
    kind = reply.WhichOneof("kind")
    body = getattr(reply, kind)
    results = f" [{', '.join(body.results_json)}]" if getattr(body, "results_json", ()) else ""
    match kind:
        case "failure":
            return _failure_text(body)
        case "begin" | "transact" | "commit":
            word = "begun" if kind == "begin" else "committed"
            if getattr(body, "replayed", False):
                word = "replayed"
            is_as_asked = body.transaction_id == getattr(request, kind).transaction_id
            return word + ("" if is_as_asked else f" {body.transaction_id}") + results
        case "call":
            return body.result_json
        case "abort":
            return "aborted"
        case "enlist":
            return "enlisted"
        case "snapshot":
            return "taken"
        case "issue_ticket":
            return "issued"
        case "get_outcome":
            outcome = wire.Outcome.Name(body.outcome).removeprefix("OUTCOME_").lower()
            return outcome + results + " (external)" * body.failure.external
        case "start_saga":
            return f"{'replayed' if body.replayed else 'started'} {body.saga_id}"
        case "signal_saga":
            return "replayed" if body.replayed else "done"
        case "cancel_own_saga":
            return "done"
        case "get_saga":
            return saga_pb2.SagaStatus.Name(body.saga.status).removeprefix("SAGA_STATUS_").lower()


def _failure_text(failure):
    return reason_name(failure.reason) + " (external)" * failure.external


def _failure(reason):
    """A mark such as "misfit" may follow the reason."""
    name, *marks = reason.split()
    failure = fail(reasons.Reason.Value(f"REASON_{name}"), "It failed.")
    failure.MergeFrom(Failure(**dict.fromkeys(marks, True)))
    return failure


def saga_step(step):
    """ "participant.method", which `undo` compensates unless "!" follows, and which runs with the
    step before it after "&". Or the wire's fields."""
    if not isinstance(step, str):
        return step
    undo = {"irreversible": True} if step.endswith("!") else {"compensate": "undo"}
    return _call(step.strip("&!")) | undo | {"with_previous": step.startswith("&")}


def _call(text):
    participant, method = text.split(".")
    return {"participant": participant, "method": method}


def _ticket(name):
    return name and name.encode().hex().zfill(32)


def _in_order(effects):
    def key(effect):
        receiver = effect.partition(" <- ")[0]
        return effect if receiver in ("client", "other", "operator") else receiver

    return sorted(effects, key=key)


def _indented(effects):
    return [f"    {effect}" for effect in effects or ["nothing"]]
