"""The steps that checks are made of. Each waits for the participant's answer.

A participant may have a single lock or connection, so no step needs one branch to get on while
another is undecided.
"""

import asyncio
import json
import secrets
from collections.abc import Sequence

from coordinator.cli.conform.record import Branch
from coordinator.cli.conform.stand_in import Broken, Interrupted, StandIn, decision
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.coordinator_pb2 import MethodCall

# How long a branch gets to do what it must not.
QUIET_S = 0.3
_RETRY_S = 0.05
_DECIDE_AGAIN_S = 1.0


def new_account() -> str:
    return f"conform-{secrets.token_hex(4)}"


def balance(account: str) -> MethodCall:
    return _call("balance", account=account)


def deposit(account: str, amount: int) -> MethodCall:
    return _call("deposit", account=account, amount=amount)


def withdraw(account: str, amount: int) -> MethodCall:
    return _call("withdraw", account=account, amount=amount)


def _call(method: str, **arguments: object) -> MethodCall:
    return MethodCall(method=method, arguments_json=json.dumps(arguments))


def has_results(branch: Branch, expected: Sequence[int]) -> bool:
    try:
        return [json.loads(result) for result in branch.results_json] == list(expected)
    except (ValueError, RecursionError):
        return False


class Steps(StandIn):
    async def answer(self, branch: Branch) -> None:
        what = "a Vote on" if branch.asked_to_vote else "the Result of"
        await self.expect(lambda: branch.has_answered, f"{what} {branch}")

    async def work(
        self, *calls: MethodCall, prepare: bool = False, read_only: bool = False
    ) -> Branch:
        """Tries until it succeeds, since a participant may refuse to wait for a lock."""
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + self.patience.answer_s
        for attempt in range(1, 100):
            await self.answer(branch := self.invoke(*calls, prepare=prepare, read_only=read_only))
            if branch.failure is None:
                return branch
            self.decide(branch, commit=False)
            if loop.time() > deadline_s:
                break
            await asyncio.sleep(_RETRY_S * attempt)
        raise Broken(f"Calls that should succeed keep failing, last in {branch}.")

    async def succeed(self, branch: Branch) -> None:
        await self.answer(branch)
        if branch.failure is not None:
            raise Interrupted(f"It gave up {branch}.")

    async def prepared(self, *calls: MethodCall) -> Branch:
        """The calls must write."""
        self._check_prepared(branch := await self.work(*calls, prepare=True))
        return branch

    async def prepare(self, branch: Branch) -> None:
        """With a message of its own. The branch must have written."""
        self.ask_to_vote(branch)
        await self.succeed(branch)
        self._check_prepared(branch)

    def _check_prepared(self, branch: Branch) -> None:
        if branch.ballot != wire.BALLOT_PREPARED:
            raise Broken(f"{branch} wrote, and voted READ_ONLY.")

    def check_results(self, branch: Branch, *expected: int) -> None:
        if not has_results(branch, expected):
            got = ", ".join(branch.results_json)[:200]
            raise Broken(f"{branch} returned [{got}], not {list(expected)}.")

    def check_listed(self, branch: Branch) -> None:
        if branch.id not in self.hello.prepared:
            raise Broken(f"{branch} voted PREPARED and had no decision, but Hello omits it.")

    async def vanished(self, *branches: Branch) -> list[Branch]:
        """Sends their commits in one message until all are acknowledged, as a coordinator does."""
        for branch in branches:
            branch.commits, branch.acknowledgements = True, []

        def awaited() -> list[Branch]:
            return [branch for branch in branches if not branch.acknowledgements]

        for _ in range(max(1, round(self.patience.answer_s / _DECIDE_AGAIN_S))):
            self.send(decision(*(branch.id for branch in awaited()), commit=True))
            if await self.happens(lambda: not awaited(), _DECIDE_AGAIN_S):
                return [branch for branch in branches if branch.acknowledgements[0]]
        raise Broken(f"Waited {self.patience.answer_s:g} s for the Acknowledge of {awaited()[0]}.")

    async def commit(self, *branches: Branch) -> None:
        if lost := await self.vanished(*branches):
            raise Broken(f"It voted PREPARED on {lost[0]}, and then said that it had vanished.")

    async def funded(self, amount: int = 10) -> str:
        await self.commit(await self.prepared(deposit(account := new_account(), amount)))
        return account

    async def audit(self, account: str, amount: int) -> None:
        """The account has this much, and its lock is free: a read alone may need none."""
        branch = await self.work(balance(account), deposit(account, 1))
        self.decide(branch, commit=False)
        self.check_results(branch, amount, amount + 1)

    async def let_try(self, branch: Branch, within_s: float = QUIET_S) -> None:
        """Returns once it has answered or is seen to wait, or else after a while."""
        await self.happens(lambda: branch.has_answered or self.blockers(branch), within_s)

    def blockers(self, branch: Branch) -> list[str]:
        waits = (wait for wait in self.stream.waits if wait.transaction_id == branch.id)
        return [blocker for wait in waits for blocker in wait.blockers]
