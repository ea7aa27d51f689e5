"""Lets each test's coordinator take over the stores of earlier tests, and no other (rule 15).

It rewrites messages on a participant's link, so that all test logs go by one name in a store.
"""

import asyncio

from txcoord.v1.participant_pb2 import AttachRequest, AttachResponse, Hello
from txcoord.wire import ids
from txcoord.wire.link import Link

ParticipantLink = Link[AttachResponse, AttachRequest]

_TEST_LOG = "of-a-test"


class InheritingLink:
    def __init__(self, link: ParticipantLink) -> None:
        self._link = link
        self.close = link.close
        self._sending = asyncio.Lock()
        self._epoch_id = ""
        self._refusal = ""
        # The other logs' branches in the last inquiry.
        self._asked: set[str] = set()

    async def receive(self) -> AttachRequest:
        batch = await self._link.receive()
        for message in batch.messages:
            if message.HasField("hello"):
                self._on_hello(message.hello)
            elif message.HasField("inquire") and self._epoch_id:
                await self._abort_abandoned(set(message.inquire.transaction_ids))
        return batch

    def _on_hello(self, hello: Hello) -> None:
        if hello.log.log_id == _TEST_LOG:
            hello.ClearField("log")
        elif hello.log.log_id:
            self._refusal = (
                f'Participant "{hello.name}" is quarantined: its store belongs to a real '
                f"coordinator (log {hello.log.log_id}), which would refuse it after a test. Give "
                "the tests a database or folder of their own. If this is theirs, make it anew."
            )

    async def _abort_abandoned(self, in_doubt: set[str]) -> None:
        """Frees the locks of a run that was killed, whose log is gone.

        A branch must be asked about twice, since a test that runs beside this one may yet end it.
        """
        asked, self._asked = self._asked, {t for t in in_doubt if ids.epoch_of(t) != self._epoch_id}
        if abandoned := asked & self._asked:
            batch = AttachResponse()
            batch.messages.add().decide.transaction_ids.extend(abandoned)
            await self.send(batch)

    async def send(self, batch: AttachResponse) -> None:
        for message in batch.messages:
            if message.HasField("welcome"):
                message.welcome.log.log_id = _TEST_LOG
                self._epoch_id = message.welcome.log.epoch_id
            elif message.HasField("quarantine") and self._refusal:
                message.quarantine.message = self._refusal
        async with self._sending:
            await self._link.send(batch)
