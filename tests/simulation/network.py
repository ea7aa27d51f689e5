"""The link seam: ordered streams that can be slow, stall, work one way, or break.

Emits "sent" and "received" with the link and each message of a batch, by kind.
"""

import asyncio
from collections import deque

from coordinator.core import ANONYMOUS
from tests.simulation.loop import halt_if_killed
from txcoord.wire.link import LinkClosed

# gRPC's keepalive ends a silent stream after this long.
KEEPALIVE_S = (4.0, 6.0)
_DIAL_TIMEOUT_S = 2.0
_END = object()


class Network:
    def __init__(self, world):
        self.world = world
        self.latency_s = world.spread(0.0001, 0.004)
        # Given who dials and the engine that answers, the caller's principal.
        self.admit = lambda *_: ANONYMOUS
        # The open ends of links.
        self.links = {}
        # By node: until when nothing leaves it, and until when nothing reaches it.
        self._mute_until_s = {}
        self._deaf_until_s = {}

    def delay_s(self):
        draw = self.world.random.random()
        return self.latency_s * (0.5 + draw if draw < 0.97 else 10 * draw)

    def connect(self, near, far, kind):
        ends = SimulatedLink(self, near, kind), SimulatedLink(self, far, kind)
        ends[0].peer, ends[1].peer = ends[1], ends[0]
        for end in ends:
            self.links[end] = None
            end.process.on_death.append(end.on_death)
            end.process.on_freeze.append(end.watch)
        ends[0].watch()
        return ends

    def links_of(self, process):
        return [link for link in self.links if link.process is process]

    def cut_off(self, node, duration_s, *, outgoing=True, incoming=True):
        """Holds back a node's traffic, on links that it has and on those that it would dial."""
        until_s = self.world.now_s + duration_s
        for wanted, table in ((outgoing, self._mute_until_s), (incoming, self._deaf_until_s)):
            if wanted:
                table[node] = max(table.get(node, 0), until_s)
        for link in list(self.links):
            if link.process.node is node:
                if outgoing:
                    link.stall(duration_s)
                if incoming:
                    link.peer.stall(duration_s)

    def is_cut_off(self, node):
        until_s = max(self._mute_until_s.get(node, 0), self._deaf_until_s.get(node, 0))
        return until_s > self.world.now_s

    def half_open(self):
        """The ends that have yet to find out that their link is down."""
        return [link for link in self.links if link._is_severed or link.peer.is_closed]

    def heal(self):
        self._mute_until_s.clear()
        self._deaf_until_s.clear()
        for link in list(self.links):
            link.resume()
            link.peer.resume()


class SimulatedLink:
    """One end. `kind` is "client" or "participant", for who dialled."""

    def __init__(self, network, process, kind):
        self.process = process
        self.kind = kind
        self.peer = None
        self.is_closed = False
        self._network = network
        self._world = network.world
        self._in_flight = deque()
        self._stalled_until_s = 0.0
        self._is_severed = False
        self._inbox = deque()
        self._waiter = None

    async def send(self, batch):
        if self.is_closed:
            raise LinkClosed("the link is down")
        world, process = self._world, self.process
        batch = type(batch).FromString(batch.SerializeToString())
        world.note(process, "-> {}: {}", self.peer.process, batch)
        contents = _contents(batch)
        for kind, message in contents:
            world.emit("sent", self, kind, message)
        self._transmit((batch, contents))
        for kind, _ in contents:
            world.step(f"{self.kind} link: {kind} sent", process)
        await halt_if_killed(process)
        # A write takes time, during which the next batch collects.
        if world.random.random() < 0.1:
            await asyncio.sleep(self._network.delay_s())

    async def receive(self):
        while not self._inbox:
            if self.is_closed:
                raise LinkClosed("the link is down")
            self._waiter = self.process.create_future()
            await self._waiter
        batch, contents = self._inbox.popleft()
        for kind, message in contents:
            self._world.emit("received", self, kind, message)
            self._world.step(f"{self.kind} link: {kind} received", self.process)
        await halt_if_killed(self.process)
        return batch

    async def close(self):
        if not self.is_closed:
            self._world.note(self.process, "closes its link to {}", self.peer.process)
            self._transmit(_END)
            self._inbox.clear()
            self._shut()

    def _transmit(self, item):
        if not self._is_severed:
            self._in_flight.append(item)
            if len(self._in_flight) == 1:
                self._world.after(self._network.delay_s(), self._deliver)

    def _deliver(self):
        if not self._in_flight or self._world.now_s < self._stalled_until_s:
            return
        item, peer = self._in_flight.popleft(), self.peer
        if item is _END:
            peer._shut()
        elif not peer.is_closed:
            peer._inbox.append(item)
            peer._wake()
        if self._in_flight:
            self._world.after(self._network.delay_s() / 4, self._deliver)

    def _wake(self):
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _shut(self):
        self.is_closed = True
        self._network.links.pop(self, None)
        self._wake()

    # Faults

    def stall(self, duration_s):
        """Holds back what this end sends."""
        self._stalled_until_s = max(self._stalled_until_s, self._world.now_s + duration_s)
        self._world.scheduler.at(self._stalled_until_s, self._deliver)
        self.watch()

    def resume(self):
        if self._stalled_until_s > self._world.now_s:
            self._stalled_until_s = 0.0
            self._deliver()

    def reset(self, near_s, far_s):
        """Loses what is on its way. Each end finds out after its own delay."""
        for end, delay_s in ((self, near_s), (self.peer, far_s)):
            end._is_severed = True
            end._in_flight.clear()
            self._world.after(delay_s, end._shut)

    def break_off(self, late_s):
        """This end gives the link up, but what it has sent still arrives, late."""
        self.stall(late_s)
        self._transmit(_END)
        self._world.after(0, self._shut)

    def watch(self):
        if not (self.is_closed and self.peer.is_closed) and self._is_silent():
            self._world.after(self._world.random.uniform(*KEEPALIVE_S), self._keepalive)

    def _is_silent(self):
        now_s = self._world.now_s
        return any(e.process.is_frozen or e._stalled_until_s > now_s for e in (self, self.peer))

    def _keepalive(self):
        if not (self.is_closed and self.peer.is_closed) and self._is_silent():
            self._world.count("path: keepalive ended a link")
            self._world.note("network", "keepalive ends {} <-> {}", self.process, self.peer.process)
            self.reset(self._world.random.random(), self._world.random.random())

    def on_death(self):
        """The kernel closes the socket, unless the whole machine went down."""
        if self.is_closed:
            return
        if self._world.chance(0.5):
            self._transmit(_END)
            self._shut()
        else:
            silent = self._world.chance(0.1)
            late_s = self._world.random.uniform(*KEEPALIVE_S)
            self.reset(0, late_s if silent else self._network.delay_s())


def _contents(batch):
    """The (kind, message) pairs of any of the four kinds of batch."""
    messages = getattr(batch, batch.DESCRIPTOR.fields[0].name)
    return [(message.WhichOneof("kind") or "ping", message) for message in messages]


class SimulatedDialer:
    """`route` gives the process that listens at the coordinator's address, if one does."""

    def __init__(self, network, process, route):
        self._network = network
        self._process = process
        self._route = route

    def __str__(self):
        return f"the address that {self._process.name} dials"

    async def dial_client(self):
        return await self._dial("client")

    async def dial_participant(self):
        return await self._dial("participant")

    async def _dial(self, kind):
        network = self._network
        await asyncio.sleep(2 * network.delay_s())
        server = self._route(self._process)
        if server is None:
            raise LinkClosed("connection refused")
        if network.is_cut_off(self._process.node) or network.is_cut_off(server.node):
            await asyncio.sleep(network.world.spread(0.05, _DIAL_TIMEOUT_S))
            raise LinkClosed("connection timed out")
        near, far = network.connect(self._process, server, kind)
        who = network.admit(self._process, server.engine)
        server.spawn(getattr(server.engine, f"serve_{kind}")(far, who))
        return near
