"""Both directions on a real RabbitMQ. The tests share one broker, since it is slow to start."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
from decimal import Decimal
from functools import partial

import aio_pika
import psutil
import pydantic
import pytest

from examples import consumer
from participant_sdk import Call, Command, Participant, TransactionError, sync
from participant_sdk.integrations import _sending
from participant_sdk.integrations.celery import offer_task
from participant_sdk.integrations.rabbitmq import offer_exchange
from tests.faults.proxy import DOWN, Proxy
from tests.integration.messages import tasks
from tests.integration.messages.failures import first_failure
from tests.support.databases import installed
from tests.support.paths import ROOT
from tests.support.waiting import until
from throwaway.rabbitmq import RabbitMQ

FULL = {"x-max-length": 0, "x-overflow": "reject-publish"}


@pytest.fixture(autouse=True)
def no_other_broker(monkeypatch):
    """Celery prefers these to the URL that it is given."""
    for name in [name for name in os.environ if name.startswith("CELERY")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def broker():
    with installed(RabbitMQ)() as broker:
        family = psutil.Process(broker.process.pid).children(recursive=True)
        sockets = [each for process in family for each in process.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} <= {"127.0.0.1", "::1"}
        yield broker
    asyncio.run(until(lambda: not any(map(is_alive, family))))
    assert not broker.folder.exists()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.fixture
async def channel(broker):
    async with await aio_pika.connect(broker.url) as connection:
        yield await connection.channel()


@pytest.fixture
async def proxy(broker):
    async with Proxy(broker.port) as proxy:
        proxy.url = broker.url.replace(f"127.0.0.1:{broker.port}", proxy.address)
        yield proxy


class Sender:
    """A participant whose method "send" leads to one queue, by either of the two ways."""

    def __init__(self, way, world, client, channel):
        self._way, self._world, self._client, self._channel = way, world, client, channel
        self.queue = secrets.token_hex(4)

    async def start(self, url, **queue_arguments):
        await self.declare_queue(**queue_arguments)
        self.participant = Participant("outbox", address=self._world.address)
        if self._way == "celery":
            app, task = tasks.make_app(url)
            app.conf.task_default_queue = self.queue
            app.amqp.queues[self.queue].no_declare = True
            offer_task(self.participant, "send", task)
        else:
            offer_exchange(self.participant, "send", url, "")
        await self._world.start(self.participant)

    async def declare_queue(self, **arguments):
        self._queue = await self._channel.declare_queue(self.queue, arguments=arguments)

    async def delete_queue(self):
        await self._channel.queue_delete(self.queue)

    async def send(self):
        published = {"routing_key": self.queue, "body": {"order": 17}}
        arguments = {"order": 17} if self._way == "celery" else published
        step = Command("outbox", "send", arguments, timeout=30)
        return await self._client.start_saga([step])

    async def take_ids(self):
        ids = []
        while message := await self._queue.get(no_ack=True, fail=False):
            assert message.delivery_mode == aio_pika.DeliveryMode.PERSISTENT
            ids.append(message.headers.get("id") or message.message_id)
        return ids

    async def count(self):
        return (await self._queue.declare()).message_count


@pytest.fixture(params=["celery", "aio-pika"])
def sender(request, channel, proxy, world, client):
    return Sender(request.param, world, client, channel)


async def test_a_message_that_no_queue_takes_is_sent_again_until_one_does(broker, sender):
    await sender.start(broker.url)
    await sender.delete_queue()
    saga = await sender.send()
    assert "has no queue" in await first_failure(saga)
    await sender.declare_queue()
    await saga.result()
    assert len(await sender.take_ids()) == 1


async def test_a_message_that_the_broker_refuses_is_not_sent(broker, sender):
    await sender.start(broker.url, **FULL)
    saga = await sender.send()
    assert "did not confirm" in await first_failure(saga)
    await sender.delete_queue()
    await sender.declare_queue()
    await saga.result()
    assert len(await sender.take_ids()) == 1


async def test_a_lost_confirmation_repeats_the_message_with_its_id(proxy, sender):
    await sender.start(proxy.url)
    await (await sender.send()).result()
    [other] = await sender.take_ids()
    proxy.stall(DOWN)
    saga = await sender.send()
    await until(sender.count)
    assert (await saga.report()).results == []
    proxy.cut()
    proxy.heal()
    await saga.result()
    first, second = await sender.take_ids()
    assert first == second != other


@pytest.mark.parametrize("sender", ["celery"], indirect=True)
async def test_a_late_confirmation_does_not_count_for_the_next_task(proxy, sender, monkeypatch):
    monkeypatch.setattr(_sending, "BROKER_TIMEOUT_S", 1.0)
    await sender.start(proxy.url)
    await (await sender.send()).result()
    proxy.stall(DOWN)
    saga = await sender.send()
    await first_failure(saga)
    await sender.delete_queue()
    proxy.heal()

    async def is_unroutable():
        report = await saga.report()
        assert report.results == []
        return any("has no queue" in event.error.message for event in report.history)

    await until(is_unroutable)


@pytest.mark.parametrize("url", ["amqp://ida:s3cret@127.0.0.1:{}/", "amqp://127.0.0.1:s3cret/{}"])
async def test_an_error_does_not_quote_the_brokers_url(broker, sender, url):
    await sender.start(url.format(broker.port))
    message = await first_failure(await sender.send())
    assert "did not confirm" in message and "s3cret" not in message


@pytest.mark.parametrize("sender", ["aio-pika"], indirect=True)
async def test_the_connection_closes_with_the_participant(world, proxy, sender):
    await sender.start(proxy.url)
    await (await sender.send()).result()
    assert len(proxy._connections) == 1
    await world.stop(sender.participant)
    await until(lambda: not proxy._connections)


def recipe(heading, **names):
    """Runs the code under that heading of the guide, and returns what it defines."""
    page = (ROOT / "docs/use/messages.md").read_text()
    exec(re.search(f"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names


@pytest.fixture
def receipts(broker, world, tmp_path, monkeypatch):
    """Reads what a real Celery worker has done."""
    path = tmp_path / "receipts"
    path.touch()
    monkeypatch.setenv("TXCOORD_ADDRESS", world.address)
    environment = os.environ | {"BROKER": broker.url, "RECEIPTS": str(path)}
    command = [sys.executable, "-m", tasks.__name__]
    with subprocess.Popen(command, cwd=ROOT, env=environment) as worker:
        yield lambda: [json.loads(line) for line in path.read_text().splitlines()]
        worker.kill()


async def test_a_celery_worker_runs_the_tasks_of_commits_only(broker, receipts, world, client):
    guide = recipe("Celery", send_receipt=tasks.make_app(broker.url)[1])
    await world.start(guide["outbox"])

    async def enqueue(then_abort=False, **arguments):
        async with client.transaction() as transaction:
            transaction.enqueue(Call("outbox", "send_receipt", arguments), order_key="k")
            if then_abort:
                transaction.abort()

    await enqueue(order=1, then_abort=True)
    with pytest.raises(TransactionError, match="order"):
        await enqueue(order="two")
    await enqueue(order=3, total=Decimal("9.50"))
    await until(receipts)
    await guide["place_order"](4)
    await until(lambda: len(receipts()) > 1)
    assert [run[1:] for run in receipts()] == [[3, "Decimal('9.50')"], [4, "Decimal('0')"]]


async def test_a_task_that_takes_a_model_is_sent_its_fields(broker, channel, world, client):
    class Order(pydantic.BaseModel):
        total: Decimal

    app, queue = tasks.make_app(broker.url)[0], await channel.declare_queue("models", durable=True)

    @app.task(name="bill", pydantic=True, queue=queue.name, shared=False)
    def bill(order: Order) -> None: ...

    offer_task(outbox := world.participant("outbox"), "bill", bill)
    await world.start(outbox)
    saga = await client.start_saga([Call("outbox", "bill", {"order": Order(total="9.50")})])
    await saga.result(timeout=10)
    assert json.loads((await queue.get(no_ack=True)).body)[1] == {"order": {"total": "9.50"}}


async def test_a_task_that_comes_twice_is_applied_once(broker, world, client):
    await world.start(world.counter("wallets"))

    def deliver_twice():
        with sync.Client(world.address, namespace="wallets") as blocking:

            def add(account, cents) -> None:
                blocking.call("wallets", "add", key=account, amount=cents)

            app = tasks.make_app(broker.url)[0]
            names = {"partial": partial, "TransactionError": TransactionError}
            credit = recipe("Receiving", app=app, client=blocking, add=add, **names)["credit"]
            for _ in range(2):
                credit.apply(("ida", 10), task_id="one key").get()

    await asyncio.to_thread(deliver_twice)
    assert await client.call("wallets", "get", key="ida") == 10


async def test_events_are_published_in_commit_order(broker, channel, world, client):
    queue = await channel.declare_queue(exclusive=True)
    await queue.bind(await channel.declare_exchange("orders", "topic"), "order.*")
    outbox = Participant("outbox", address=world.address)
    announce = recipe("RabbitMQ", outbox=outbox, broker_url=broker.url, Call=Call)["announce"]
    await world.start(outbox)
    for number in range(10):
        async with client.transaction() as transaction:
            announce(transaction, 17)
            event = {"routing_key": "order.changed", "body": number}
            transaction.enqueue(Call("outbox", "publish", event), order_key="order/17")
            if number % 2:
                transaction.abort()
    expected = [body for number in range(0, 10, 2) for body in ({"order": 17}, number)]
    messages = [await until(lambda: queue.get(no_ack=True, fail=False)) for _ in expected]
    assert [json.loads(message.body) for message in messages] == expected
    assert len({message.message_id for message in messages}) == len(expected)


async def test_the_example_applies_a_repeated_message_once(broker, world, tmp_path, capsys):
    await consumer.main(broker.url, tmp_path, world.address)
    balances = [line.split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert balances == ["10", "15", "10", "16"] * 2


@pytest.fixture
async def wallets(channel, world, tmp_path):
    wallets = consumer.Consumer(secrets.token_hex(4), tmp_path, world.address)
    await world.start(wallets.participant)
    wallets.queue = await wallets.declare_queue(channel)
    yield wallets
    await channel.queue_delete(wallets.name)


async def balance_of(wallets):
    async with wallets.participant.client.transaction(read_only=True):
        return await wallets.accounts["ida"].read(lambda account: account.balance)


async def deposit(channel, wallets, message_id, amount, account="ida"):
    body = json.dumps({"account": account, "amount": amount}).encode()
    message = aio_pika.Message(body, message_id=message_id)
    await channel.default_exchange.publish(message, wallets.name)


async def test_a_consumer_that_dies_before_it_acknowledges_applies_once(broker, channel, wallets):
    await deposit(channel, wallets, "m-1", 10)
    async with await aio_pika.connect(broker.url) as doomed:
        queue = await (await doomed.channel()).get_queue(wallets.name)
        await wallets.apply_once(await queue.get())
    again = await until(lambda: wallets.queue.get(fail=False))
    await wallets.handle(again)
    assert (again.redelivered, await balance_of(wallets)) == (True, 10)


async def test_a_consumer_sets_aside_what_it_can_never_apply(channel, wallets):
    bad = [("m-1", 99), ("m-2", "ten"), ("m" * 255, 1), ("m-3", 1, "a" * 5000), ("m-4", 1, "\0")]
    for message in [("m-1", 10), *bad, ("m-5", 5)]:
        await deposit(channel, wallets, *message)
        await wallets.handle(await wallets.queue.get())
    rejected = await channel.get_queue(f"{wallets.name}.rejected")
    ids = [(await until(lambda: rejected.get(fail=False))).message_id for _ in bad]
    assert (ids, await balance_of(wallets)) == ([message[0] for message in bad], 15)
