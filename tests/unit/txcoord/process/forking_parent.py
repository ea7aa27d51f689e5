"""Forks as a pre-forking server would, first before it has connected and then after."""

import asyncio
import os
import selectors
import signal
import sys
import time
import warnings

from participant_sdk import Client, Participant, StateStore, sync

warnings.simplefilter("ignore", DeprecationWarning)
address, folder = sys.argv[1:]
blocking, client = sync.Client(address), Client(address)
participant = Participant("own", StateStore(folder), address=address)
# With epoll, a child that closes this loop would also deafen the parent's.
loop = asyncio.SelectorEventLoop(selectors.PollSelector())


def in_child(**actions):
    if pid := os.fork():
        print("exit", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        return
    signal.alarm(60)
    for name, action in actions.items():
        try:
            action()
            print(name, "works", flush=True)
        except RuntimeError as error:
            print(name, "refused" if "after the fork" in str(error) else error, flush=True)
    # Not os._exit: the interpreter's own clean-up must not hang either.
    sys.exit(0)


def start_participant():
    with participant:
        pass


async def use_async():
    async with client:
        await client.call("a", "get")


def block():
    with blocking.transaction():
        blocking.call("a", "add", amount=1)


uses = {
    "block": block,
    "run": lambda: blocking.run(lambda: None),
    "new": lambda: sync.Client(address).call("a", "get"),
    "async": lambda: asyncio.run(use_async()),
    "participant": start_participant,
}
# The background thread alone, with no connection, is no obstacle.
sync.wait(asyncio.sleep(0))
in_child(**uses)

with blocking, participant:
    block()
    loop.run_until_complete(client.call("a", "get"))
    in_child(
        **uses,
        old_loop=lambda: loop.run_until_complete(client.call("a", "get")),
        join=lambda: participant.join("header"),
        close=lambda: (blocking.close(), asyncio.run(client.close())),
    )
    # gRPC's own fork handlers would crash about half of these.
    for _ in range(5):
        in_child(idle=lambda: time.sleep(0.05))
    block()
    print("parent", loop.run_until_complete(client.call("a", "get")), participant.is_attached)
    loop.run_until_complete(client.close())
