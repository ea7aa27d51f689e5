"""The rules of a participant, each with the exchange that tries it."""

import asyncio
from collections.abc import Awaitable, Callable

from coordinator.cli.conform.record import Branch
from coordinator.cli.conform.stand_in import Broken, Interrupted
from coordinator.cli.conform.steps import (
    QUIET_S,
    Steps,
    balance,
    deposit,
    has_results,
    new_account,
    withdraw,
)
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.failures import reasons

Check = Callable[[Steps], Awaitable[None]]

# By name. A check's docstring states its rule.
RULES: dict[str, Check] = {}

_SLOW_READ_S = 1.0
_WAITS_WITHIN_S = 1.0
# An empty message in field 2047.
_UNKNOWN_KIND = b"\xfa\x7f\x00"


class Skipped(Exception):
    """The rule does not bind this participant."""


def rule(check: Check) -> Check:
    RULES[check.__name__.replace("_", "-")] = check
    return check


@rule
async def commit(s: Steps) -> None:
    """A commit applies every call, in order."""
    account, other = new_account(), new_account()
    s.check_results(branch := await s.work(deposit(account, 10)), 10)
    s.send(s.invocation(branch, withdraw(account, 3), deposit(other, 3), balance(account)))
    await s.succeed(branch)
    s.check_results(branch, 7, 3, 7)
    await s.prepare(branch)
    await s.commit(branch)
    await s.audit(account, 7)
    await s.audit(other, 3)


@rule
async def answers(s: Steps) -> None:
    """Each request gets one answer, and a vote counts its calls."""
    account = new_account()
    branch = await s.prepared(deposit(account, 10), withdraw(account, 3))
    s.check_results(branch, 10, 7)
    await s.commit(branch)
    await s.audit(account, 7)


@rule
async def hello(s: Steps) -> None:
    """Hello comes first, and nothing else before Welcome."""
    await s.funded()
    await s.prepared(deposit(new_account(), 10))
    await s.cut(pause_s=QUIET_S)


@rule
async def unknown_messages(s: Steps) -> None:
    """An unknown kind of message, and an abort of an unknown branch, are ignored."""
    s.send(wire.ToParticipant.FromString(_UNKNOWN_KIND))
    s.decide(s.begin(), commit=False)
    await s.audit(new_account(), 0)


@rule
async def abort(s: Steps) -> None:
    """An abort undoes a branch at any stage, and frees its locks."""
    account = await s.funded()
    for prepare in (False, True):
        s.decide(await s.work(deposit(account, 5), prepare=prepare), commit=False)
        await s.audit(account, 10)
    # These overtake a prepare, and a wait for a lock.
    s.decide(s.invoke(deposit(account, 5), prepare=True), commit=False)
    holder = await s.prepared(deposit(account, 1))
    for prepare in (False, True):
        await s.let_try(waiter := s.invoke(deposit(account, 5), prepare=prepare))
        s.decide(waiter, commit=False)
    await s.commit(holder)
    await s.audit(account, 11)


@rule
async def vote_no(s: Steps) -> None:
    """A branch that is unknown, or in which a call failed, votes NO."""
    account = await s.funded()

    async def check_refused(branch: Branch, why: str) -> None:
        await s.answer(branch)
        if branch.voted_yes:
            raise Broken(f"It voted for {branch}, which {why}.")
        s.decide(branch, commit=False)

    s.ask_to_vote(unknown := s.begin())
    await check_refused(unknown, "it had never heard of")
    one_shot = s.invoke(deposit(account, 5), withdraw(account, 99), prepare=True)
    await check_refused(one_shot, "withdrew more than the balance")
    branch = await s.work(deposit(account, 5))
    s.send(s.invocation(branch, withdraw(account, 99)))
    await s.answer(branch)
    if branch.failure is None:
        raise Broken(f"{branch} withdrew more than the balance, and did not fail.")
    if not branch.ballot:
        s.ask_to_vote(branch)
    await check_refused(branch, "had a call that failed")
    await s.audit(account, 10)


@rule
async def read_only(s: Steps) -> None:
    """A read-only transaction can read, and cannot write."""
    account = await s.funded()
    s.check_results(reader := await s.work(balance(account), prepare=True, read_only=True), 10)
    if reader.ballot != wire.BALLOT_READ_ONLY:
        raise Broken(f"{reader} is read-only and voted PREPARED, which aborts it.")
    s.decide(reader, commit=True)
    await s.audit(account, 10)
    await s.answer(writer := s.invoke(deposit(new_account(), 5), read_only=True))
    if writer.failure is None:
        raise Broken(f"{writer} is read-only, and its write did not fail.")
    if writer.failure.reason != reasons.REASON_READ_ONLY_VIOLATED:
        raise Interrupted(f"The write of {writer} failed, but not with READ_ONLY_VIOLATED.")


@rule
async def keep_prepared(s: Steps) -> None:
    """A prepared branch outlasts a lost stream and a shutdown."""
    account = await s.funded()
    for fault, total in ((s.cut, 15), (s.terminate, 20)):
        branch = await s.prepared(deposit(account, 5))
        await fault()
        s.check_listed(branch)
        await s.commit(branch)
        await s.audit(account, total)


@rule
async def durable_vote(s: Steps) -> None:
    """A branch is saved before it votes PREPARED, and so outlasts a kill."""
    for at_once in (True, False):
        call = deposit(account := new_account(), 10)
        if at_once:
            branch = await s.prepared(call)
        else:
            await s.prepare(branch := await s.work(call))
        await s.kill()
        s.check_listed(branch)
        await s.commit(branch)
        await s.audit(account, 10)


@rule
async def await_decision(s: Steps) -> None:
    """A prepared branch waits for its decision with its locks, and asks for it."""
    branch = await s.prepared(withdraw(account := await s.funded(), 10))
    await s.happens(lambda: False, s.patience.hold_s)
    await s.expect(lambda: branch.id in s.inquired, f"an Inquire that lists {branch}")
    await _spend_again(s, branch, account)


@rule
async def undo_unprepared(s: Steps) -> None:
    """Every other branch ends with its stream."""
    account = await s.funded()
    for fault in (s.cut, s.kill):
        await s.work(deposit(account, 5))
        await s.let_try(s.invoke(deposit(account, 7)))
        await fault()
        await s.audit(account, 10)


@rule
async def evidence(s: Steps) -> None:
    """A commit is saved before it is acknowledged, and known until Forget."""
    await s.commit(branch := await s.prepared(deposit(account := new_account(), 10)))
    for fault in (s.kill, s.cut):
        await fault()
        branch.acknowledgements.clear()
        if branch.id in s.hello.prepared:
            raise Broken(f"It acknowledged {branch}, and then listed it as prepared.")
        await s.expect(lambda: branch.acknowledgements, f"{branch} to be acknowledged again")
        # A Decide may come twice.
        await s.commit(branch)
        await s.audit(account, 10)
    s.forget([branch.id])
    await s.audit(account, 10)


@rule
async def not_found(s: Steps) -> None:
    """A commit of a branch that is not found is reported as vanished."""
    if not await s.vanished(branch := s.begin()):
        raise Broken(f"It acknowledged {branch}, which it had never heard of, as applied.")


@rule
async def write_locks(s: Steps) -> None:
    """Two branches cannot spend the same money, also after a lost stream or a kill."""
    for prepare, fault in ((False, None), (True, None), (True, s.cut), (True, s.kill)):
        account = await s.funded()
        first = await s.work(withdraw(account, 10), prepare=prepare)
        if fault:
            await fault()
        # An abort must free only the locks that its branch has got.
        await s.let_try(waiter := s.invoke(withdraw(account, 10)))
        s.decide(waiter, commit=False)
        await _spend_again(s, first, account)


async def _spend_again(s: Steps, first: Branch, account: str) -> None:
    """A participant may make the second wait, refuse it, or let it overtake the first."""
    await s.let_try(second := s.invoke(withdraw(account, 10), prepare=True))
    if not first.asked_to_vote and first.failure is None:
        s.ask_to_vote(first)
    undecided, has_committed = [first, second], False
    while undecided:
        names = " or ".join(map(str, undecided))
        await s.expect(lambda: any(b.has_answered for b in undecided), f"a Vote on {names}")
        undecided.remove(branch := next(b for b in undecided if b.has_answered))
        if not branch.voted_yes:
            s.decide(branch, commit=False)
        elif has_committed:
            raise Broken(f"{first} and {second} each withdrew the whole balance, and voted for it.")
        else:
            has_committed = True
            await s.commit(branch)
    if not has_committed:
        raise Interrupted(f"It gave up both {first} and {second}.")
    await s.audit(account, 0)


@rule
async def side_by_side(s: Steps) -> None:
    """Branches that are prepared together are all kept, and each follows its own decision."""
    both = (True, True)
    for outcomes, kill in (
        (both, False),
        (both, True),
        ((True, False), False),
        ((False, True), False),
    ):
        accounts = await s.funded(), await s.funded()
        first = await s.prepared(deposit(accounts[0], 5))
        second = s.invoke(deposit(accounts[1], 5), prepare=True)
        await s.let_try(second, s.patience.answer_s)
        if second.ballot != wire.BALLOT_PREPARED:
            raise Skipped("It prepares one branch at a time.")
        if kill:
            await s.kill()
            s.check_listed(first)
            s.check_listed(second)
        if outcomes == both:
            await s.commit(first, second)
        else:
            for branch, commits in zip((first, second), outcomes, strict=True):
                if commits:
                    await s.commit(branch)
                else:
                    s.decide(branch, commit=False)
        for account, commits in zip(accounts, outcomes, strict=True):
            await s.audit(account, 15 if commits else 10)


@rule
async def private_writes(s: Steps) -> None:
    """Nobody reads a branch's writes before its commit."""
    account = await s.funded()
    for prepare in (False, True):
        writer = await s.work(deposit(account, 5), prepare=prepare)
        await s.let_try(reader := s.invoke(balance(account), prepare=True))
        s.decide(writer, commit=False)
        await s.answer(reader)
        if reader.voted_yes and not has_results(reader, [10]):
            raise Broken(f"{reader} did not read 10, though {writer} never committed.")
        s.decide(reader, commit=False)


@rule
async def read_locks(s: Steps) -> None:
    """What a branch has read stays locked until its decision."""
    if s.hello.shared or s.hello.prepare_frees_locks:
        raise Skipped("With `shared` or `prepare_frees_locks`, it has its database's isolation.")
    for writes_too in (False, True):
        account = await s.funded()
        writes = [deposit(new_account(), 1)] if writes_too else []
        reader = await s.work(balance(account), *writes, prepare=True)
        if writes_too:
            await s.kill()
        await s.let_try(writer := s.invoke(deposit(account, 5), prepare=True))
        if writer.voted_yes:
            raise Broken(
                f"{writer} overwrote what {reader} had read and voted on. If the store is a SQL "
                "database, set `Hello.shared`."
            )
        s.decide(writer, commit=False)
        s.decide(reader, commit=False)


@rule
async def fresh_reads(s: Steps) -> None:
    """A caller that was told of a commit reads its writes."""
    account = new_account()
    for total, reads_first in ((1, True), (2, False)):
        writer, reader = await s.prepared(deposit(account, 1)), s.begin()
        read = s.invocation(reader, balance(account), prepare=True)
        if s.hello.shared:
            # Only then does the caller's reply wait for the acknowledgement.
            await s.commit(writer)
            s.send(read)
        elif reads_first:
            # A read that passes the lock might just as well overtake the commit's write.
            s.send(read)
            await s.let_try(reader, _SLOW_READ_S)
            s.decide(writer, commit=True)
        else:
            s.decide(writer, read, commit=True)
        await s.answer(reader)
        if reader.voted_yes and not has_results(reader, [total]):
            advice = "" if s.hello.shared else " Make reads wait for locks, or set `Hello.shared`."
            raise Broken(f"{reader} read past {writer}, which commits.{advice}")
        s.decide(reader, commit=False)
        await s.commit(writer)


@rule
async def no_blocking(s: Steps) -> None:
    """A call that waits for a lock does not hold up the stream."""
    holder = await s.prepared(deposit(account := new_account(), 10))
    await s.let_try(waiter := s.invoke(deposit(account, 5)))
    await s.commit(holder)
    await s.answer(waiter)


@rule
async def waits(s: Steps) -> None:
    """Waits, which is optional, names who blocks whom for as long as that lasts."""
    account = await s.funded()
    holder = await s.work(deposit(account, 5))
    await s.let_try(waiter := s.invoke(deposit(account, 7)), _WAITS_WITHIN_S)
    if s.record.has_sent_waits:
        await s.let_try(waiter, s.patience.answer_s)
    if waiter.has_answered:
        raise Skipped("Its calls do not wait for each other.")
    if not s.blockers(waiter):
        raise Skipped("It sent none, so a deadlock through it stalls its keys until a timeout.")
    await s.expect(lambda: holder.id in s.blockers(waiter), f"Waits to name {holder}")
    s.decide(holder, commit=False)
    await s.answer(waiter)
    await s.expect(lambda: not s.blockers(waiter), f"a Waits without {waiter}")


@rule
async def identity(s: Steps) -> None:
    """The store keeps its id and its log mark, and its position never falls."""
    await s.funded()
    await s.kill()


@rule
async def recovery(s: Steps) -> None:
    """After a lost stream or a kill right behind any message, the outcome is the decided one."""
    account, total = await s.funded(), 10
    for fault in (s.cut, s.kill):
        for step in ("Invoke", "Prepare", "Vote", "abort", "commit", "Forget"):
            if step == "Invoke":
                branch = s.invoke(deposit(account, 5))
            elif step == "Prepare":
                s.ask_to_vote(branch := await s.work(deposit(account, 5)))
            elif step == "Forget":
                await s.commit(branch := await s.prepared(deposit(account, 5)))
                s.forget([branch.id])
            else:
                branch = await s.prepared(deposit(account, 5))
                if step != "Vote":
                    s.decide(branch, commit=step == "commit")
            # Lets the message out, so that the fault may strike while it is handled.
            await asyncio.sleep(0.001)
            await fault()
            if step == "commit":
                await s.commit(branch)
            elif branch.commits is None:
                s.decide(branch, commit=False)
            total += 5 * bool(branch.commits)
            await s.audit(account, total)
    # What it has recovered must outlast the next kill too.
    branch = await s.prepared(deposit(account, 5))
    await s.kill()
    # The answer shows that it has handled Welcome, and so has written since its start.
    s.ask_to_vote(unknown := s.begin())
    await s.answer(unknown)
    await s.kill()
    s.check_listed(branch)
    await s.commit(branch)
    await s.audit(account, total + 5)
