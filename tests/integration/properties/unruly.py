"""Clients and participants that follow the protocol loosely, beside one pair that keeps to it."""

import contextlib
from collections import Counter
from itertools import count

from tests.integration.properties.nonsense import Nonsense
from tests.integration.properties.rig import OPTIONS, Obedient, hello
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1 import participant_pb2 as attach
from txcoord.wire import ids
from txcoord.wire.failures import Refused, reason_name

HONEST_CLIENT, HONEST_PARTICIPANT, CLIENTS = 1, 2, (3, 4)
NAMES = ("a", "b", "honest")
# A transaction id is the right to act in it, so these requests never name the honest one.
_ACTING = ("call", "commit", "abort", "transact", "issue_ticket")


class Honest:
    """Runs one transaction after another, a request at a time. Each must commit."""

    def __init__(self, rig):
        self._rig = rig
        self._participant = Obedient()
        self._script = self._requests()
        self.transaction_id = ""
        self.commits = 0
        self._waiting = False
        rig.send(HONEST_PARTICIPANT, hello("honest"))

    def _requests(self):
        options = wire.TransactionOptions(timeout_ms=24 * 3600_000)
        call = {"participant": "honest", "method": "join"}
        for number in count():
            yield wire.Request(begin={"options": options, "operation_id": f"honest {number}"})
            yield wire.Request(call={"transaction_id": self.transaction_id, **call})
            yield wire.Request(commit={"transaction_id": self.transaction_id})
            yield wire.Request(transact={"calls": [call], "options": options})

    def ask(self):
        if not self._waiting:
            self._waiting = True
            self._rig.request(HONEST_CLIENT, next(self._script))

    def react(self):
        rig = self._rig
        while rig.inboxes[HONEST_PARTICIPANT]:
            if answer := self._participant.answer(rig.inboxes[HONEST_PARTICIPANT].popleft()):
                rig.send(HONEST_PARTICIPANT, answer)
        assert HONEST_PARTICIPANT not in rig.hung_up
        while rig.replies[HONEST_CLIENT]:
            reply, self._waiting = rig.replies[HONEST_CLIENT].popleft(), False
            assert not reply.HasField("failure"), reply
            self.transaction_id = reply.begin.transaction_id or self.transaction_id
            self.commits += reply.HasField("commit")


class Unruly:
    def __init__(self, rig, random, honest):
        self._rig, self._random, self._honest = rig, random, honest
        self._nonsense = Nonsense(random)
        self._madness = random.choice([0.03, 0.15, 0.5])
        self._peers = count(10)
        self._ids, self._tickets = [], ["0" * 32]
        self.participants = {}
        self.seen = Counter()

    def act(self):
        actions = {
            self._request: 40,
            self._saga: 5,
            self._answer: 40,
            self._volunteer: 10,
            self._attach: 3 if len(self.participants) > 1 else 30,
            self._disconnect: 1,
            self._accept: 1,
            self._wait: 3,
        }
        self._random.choices(list(actions), list(actions.values()))[0]()
        self._honest.react()
        for peer in CLIENTS:
            while self._rig.replies[peer]:
                self._read(self._rig.replies[peer].popleft())
        for peer in self._rig.hung_up & set(self.participants):
            self.seen["hung up"] += 1
            self.drop(peer)

    def _read(self, reply):
        kind = reply.WhichOneof("kind")
        self.seen[reason_name(reply.failure.reason) if kind == "failure" else kind] += 1
        if kind == "begin":
            self._ids.append(reply.begin.transaction_id)
        elif kind == "issue_ticket":
            self._tickets.append(ids.parse_header(reply.issue_ticket.header)[1])

    def _id(self, may_be_honest=True):
        random, history, roll = self._random, self._rig.core.history, self._random.random()
        if roll < 0.08 and may_be_honest:
            return self._honest.transaction_id
        if roll < 0.85 and self._ids:
            undecided = [t for t in self._ids if t in self._rig.core.transactions.open]
            return random.choice(undecided[-3:] if undecided and roll < 0.7 else self._ids)
        epoch_id = random.choice([history.epoch.epoch_id, "f" * 16])
        return ids.new_transaction_id(ids.id_prefix(epoch_id, random.choice([0, 2**47])), random)

    def _new_id(self):
        if self._random.random() < 0.4:
            return ""
        self._ids.append(ids.new_transaction_id(self._rig.core.history.id_prefix(), self._random))
        return self._ids[-1]

    def _spoil(self, message, may_be_honest=True):
        random, history = self._random, self._rig.core.history

        def known(field):
            if "transaction_id" in field or field in ("blockers", "prepared", "parent_id"):
                return self._id(may_be_honest or field == "parent_id")
            choices = {
                "participant": NAMES,
                "name": NAMES,
                "method": list(OPTIONS),
                "compensate": [*OPTIONS, "external"],
                "ticket": self._tickets,
                "operation_id": ["one", "two"],
                "log_id": [history.log_id],
                "epoch_id": [history.epoch.epoch_id],
            }
            return random.choice(choices.get(field, [None]))

        while random.random() < self._madness:
            self._nonsense.damage(getattr(message, message.WhichOneof("kind")), known)
        return message

    def _call(self):
        method = self._random.choice(
            [*OPTIONS, "external", "external", *["join", "create_or_join"] * 5]
        )
        return {"participant": self._random.choice(NAMES), "method": method}

    def _request(self):
        random = self._random
        kind = random.choice([*_ACTING, "get_outcome", *["begin", "call"] * 2, "commit"])
        operation_id = random.choice(["", "", "", "one", "two", f"op {random.random()}"])
        fields = {"transaction_id": self._id(kind not in _ACTING)}
        if kind in ("begin", "transact"):
            fields["operation_id"] = operation_id
            if random.random() < 0.8:
                fields["transaction_id"] = self._new_id()
        if kind == "transact":
            fields["calls"] = [self._call() for _ in range(random.randint(1, 3))]
        if kind == "call":
            fields |= self._call() | ({"transaction_id": ""} if random.random() < 0.2 else {})
        request = wire.Request(number=random.choice([0, 1, 2**64 - 1, random.getrandbits(32)]))
        request.MergeFrom(wire.Request(**{kind: fields}))
        self._rig.request(random.choice(CLIENTS), self._spoil(request, kind not in _ACTING))

    def _saga(self):
        random = self._random
        operation_id = random.choice(["", "one", "two", "three"])
        undoings = [*[{"compensate": "join"}] * 3, {"irreversible": True}, {"query": True}]
        steps = [self._call() | random.choice(undoings) for _ in range(random.randint(1, 3))]
        if random.random() < 0.3:
            steps[-1]["with_previous"] = True
            steps.append({"wait": {"signal": "go", "duration_ms": random.choice([0, 5000])}})
        start = {
            "steps": steps,
            "operation_id": operation_id,
            "timeout_ms": random.choice([0, 5000]),
        }
        get = {"operation_id": operation_id, "wait_ms": random.choice([0, 5000])}
        later = {"calls": [self._call() | {"order_key": operation_id}], "sagas": [start]}
        known = {"saga_id": random.choice([*self._rig.core.sagas.table.unfinished, ""])}
        request = random.choice(
            [
                *[wire.Request(start_saga=start), wire.Request(get_saga=get)] * 2,
                wire.Request(transact={"follow_ups": later}),
                wire.Request(signal_saga=known | {"name": "go", "signal_id": operation_id}),
                wire.Request(cancel_own_saga=known),
            ]
        )
        self._rig.request(random.choice(CLIENTS), self._spoil(request))

    def _attach(self):
        random, peer = self._random, next(self._peers)
        name = random.choice(NAMES)
        store_id = "stranger" if name == "honest" or random.random() < 0.1 else name
        traits = {"shared": random.random() < 0.3, "checks": random.random() < 0.5}
        greeting = self._spoil(hello(name, store_id, **traits))
        # The honest store's id is as much its own as its files are.
        if greeting.hello.store_id != "honest":
            self.participants[peer] = Obedient()
            self._send(peer, greeting)

    def _send(self, peer, message):
        position = self._random.choice([0] * 200 + [1, 2**62, 2**64 - 1])
        copies = 2 if self._random.random() < self._madness / 4 else 1
        self._rig.send(peer, *[message] * copies, position=position)

    def _answer(self):
        inboxes = self._rig.inboxes
        if peers := [peer for peer in self.participants if inboxes[peer]]:
            peer = self._random.choice(peers)
            inboxes[peer].rotate(self._random.random() < self._madness)
            message = inboxes[peer].popleft()
            self.seen[message.WhichOneof("kind")] += 1
            if message.invoke.transaction_id:
                self._ids.append(message.invoke.transaction_id)
            if answer := self.participants[peer].answer(message):
                self._send(peer, self._spoil(answer))

    def _volunteer(self):
        if not self.participants:
            return
        random = self._random
        peer = max(self.participants, key=lambda p: len(self._branches(p)) + 3 * random.random())
        one, other = self._id(), self._id()
        if len(branches := self._branches(peer)) > 1 and random.random() < 0.8:
            one, other = random.sample(branches, 2)
        cycle = [{"transaction_id": a, "blockers": [b]} for a, b in ((one, other), (other, one))]
        kind, fields = random.choice(
            [
                *[("waits", {"waits": cycle})] * 4,
                *[("join", {"transaction_id": one, "ticket": random.choice(self._tickets[-2:])})]
                * 3,
                ("join", {"transaction_id": one}),
                ("inquire", {"transaction_ids": [one, other]}),
                ("acknowledge", {"transaction_ids": [one], "vanished": random.random() < 0.5}),
                ("vote", {"transaction_id": one, "ballot": random.randrange(4)}),
                ("result", {"transaction_id": one, "number": random.randrange(20)}),
                ("leave", {}),
            ]
        )
        message = self._spoil(attach.FromParticipant(**{kind: fields}))
        # Joining without a ticket is also an act of someone who holds the id.
        if (
            message.join.ticket
            or message.join.transaction_id != self._honest.transaction_id
            or (kind != "join")
        ):
            self._send(peer, message)

    def _branches(self, peer):
        return [
            transaction.id
            for transaction in self._rig.core.transactions.open.values()
            if any(branch.attachment.peer == peer for branch in transaction.branches.values())
        ]

    def _disconnect(self):
        peer = self._random.choice([*CLIENTS, *self.participants])
        if peer in CLIENTS:
            self._rig.step(self._rig.core.on_client_gone, peer)
        else:
            self.drop(peer)

    def drop(self, peer):
        del self.participants[peer]
        self._rig.step(self._rig.core.on_participant_gone, peer)

    def _accept(self):
        # An operator may be told no, but must not be able to stop the core.
        with contextlib.suppress(Refused):
            name = self._random.choice(NAMES)
            self._rig.step(self._rig.core.operator.accept, name, lambda _: None)

    def _wait(self):
        self._rig.pass_time(self._random.choice([0.001, 0.1, 0.1, 3, 3, 11, 31]))
