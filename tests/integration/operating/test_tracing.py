import asyncio
import subprocess
import sys

import pytest
from aiohttp import web
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from coordinator.server.tracing import exporting
from participant_sdk import (
    Call,
    Command,
    TransactionAborted,
    TransactionOption,
    Wait,
    sync,
    tracing,
)
from tests.faults.cluster import COORDINATOR, Cluster
from tests.integration.operating.console import cli
from tests.support.waiting import until

SECRET = "s3cr3t"


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracing.enable(provider)
    yield exporter.get_finished_spans
    tracing.disable()


@pytest.fixture
async def collector():
    """Its `spans` are those that the daemon has sent."""

    async def receive(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            runner.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return web.Response()

    class Runner(web.AppRunner):
        pass

    app = web.Application()
    app.router.add_post("/v1/traces", receive)
    runner = Runner(app)
    runner.spans = []
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    runner.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield runner
    await runner.cleanup()


@pytest.mark.parametrize("form", ["block", "transact", "call", "blocking block"])
async def test_one_trace_spans_client_coordinator_and_participants(
    world, client, spans, collector, form
):
    a = world.counter("a")

    @a.method(TransactionOption.CREATE_OR_JOIN)
    async def relay(key: str) -> str:
        await a.client.call("b", "set", value=1, key=key)
        return key

    def blocking():
        with sync.Client(world.address) as own, own.transaction():
            own.call("a", "relay", key=SECRET)

    await world.start(a, world.counter("b"))
    async with exporting(world.daemon.engine.stats.traces, f"{collector.url}/v1/traces"):
        if form == "block":
            async with client.transaction():
                await client.call("a", "relay", key=SECRET)
        elif form == "transact":
            client._connection.nesting.add((("a", "relay"),))
            await client.transact([Call("a", "relay", {"key": SECRET})])
        elif form == "call":
            await client.call("a", "relay", key=SECRET)
        else:
            await asyncio.to_thread(blocking)
    nested, method, root = spans()
    assert (nested.name, method.name, root.parent) == ("b/set", "a/relay", None)
    assert (nested.parent.span_id, method.parent.span_id) == (
        method.context.span_id,
        root.context.span_id,
    )
    prepare, log_write, coordinate = collector.spans
    assert (prepare.name, log_write.name) == ("txcoord prepare", "txcoord log write")
    assert int.from_bytes(coordinate.parent_span_id) == root.context.span_id
    assert {int.from_bytes(span.trace_id) for span in collector.spans} == {root.context.trace_id}
    assert coordinate.start_time_unix_nano <= prepare.end_time_unix_nano
    assert prepare.end_time_unix_nano < log_write.end_time_unix_nano
    assert root.attributes["txcoord.transaction.id"] in str(coordinate)
    assert SECRET not in "".join(span.to_json() for span in spans()) + str(collector.spans)


async def test_a_failure_shows_its_type_and_reason_but_not_its_message(
    world, client, spans, collector
):
    a = world.counter("a")

    @a.method()
    async def refuse(card: str) -> None:
        raise ValueError(card)

    await world.start(a)
    async with exporting(world.daemon.engine.stats.traces, f"{collector.url}/v1/traces"):
        with pytest.raises(TransactionAborted, match=SECRET):
            await client.transact([Call("a", "refuse", {"card": SECRET})])
        with pytest.raises(TransactionAborted, match=SECRET):
            await client.run(lambda: client.call("a", "refuse", card=SECRET))
    assert [s.attributes["error.type"] for s in spans()] == ["ValueError", "TransactionAborted"] * 2
    assert str(collector.spans).count("APPLICATION_ERROR") == 2
    assert SECRET not in "".join(span.to_json() for span in spans()) + str(collector.spans)


async def test_nothing_is_recorded_while_off_or_unsampled(world, client, spans):
    await world.start(world.counter("a"))
    for switch in (tracing.disable, lambda: tracing.enable(TracerProvider(ALWAYS_OFF))):
        switch()
        await client.transact([Call("a", "set", {"value": 1})])
        await client.run(lambda: client.call("a", "get"))
    assert (list(world.daemon.engine.stats.traces), spans()) == ([], ())


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("form", ["transact", "run"])
async def test_a_method_gets_its_callers_sampling_and_tracestate(
    world, client, spans, sampled, form
):
    a, b = world.participant("a"), world.participant("b")
    a.method(name="relay")(lambda: a.client.call("b", "look"))

    @b.method
    async def look():
        seen = trace.get_current_span().get_span_context()
        return [seen.trace_id, seen.trace_flags.sampled, list(seen.trace_state)]

    await world.start(a, b)
    state = trace.TraceState([(key, "x" * 200) for key in ("one", "two", "over")])
    parent = trace.SpanContext(7, 8, True, trace.TraceFlags(sampled), state)
    with trace.use_span(trace.NonRecordingSpan(parent)):
        if form == "run":
            seen = await client.run(lambda: client.call("a", "relay"))
        else:
            [seen] = await client.transact([Call("a", "relay")])
    assert seen == [7, sampled, ["one", "two"]]
    assert bool(spans()) == bool(world.daemon.engine.stats.traces) == sampled


def test_opentelemetry_is_not_imported_until_it_is_enabled():
    program = (
        "import sys, coordinator.cli, participant_sdk.tracing as tracing\n"
        "assert 'opentelemetry' not in sys.modules\n"
        "sys.modules['opentelemetry'] = None\n"
        "tracing.enable()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install ".[otel]"' in result.stderr


async def test_serve_exports_to_the_endpoint_that_it_is_given(tmp_path, world, spans, collector):
    refusal = await cli(world, "serve", "--check", "--otlp-endpoint", "collector:4318")
    assert (refusal.exit_code, "http://" in refusal.stderr) == (2, True)
    options = ("--otlp-endpoint", f"{collector.url}/")
    async with Cluster(tmp_path / "real", (), serve_options=options) as cluster:
        async with cluster.client.transaction():
            pass
        await cluster.stop(COORDINATOR)
    await until(lambda: collector.spans)
    assert int.from_bytes(collector.spans[-1].trace_id) == spans()[0].context.trace_id


async def test_a_saga_and_an_enqueued_call_stay_in_their_trace_through_a_restart(
    world, client, spans, collector
):
    await world.start(world.counter("a"))
    step = Command("a", "set", {"value": 1, "key": SECRET}, compensate=None)
    async with client.transaction() as tx:
        saga = await client.start_saga([Wait("go"), step])
        tx.enqueue(Call("a", "set", {"value": 2}), delay=3600)
    await world.start_daemon()
    stats = world.daemon.engine.stats
    async with exporting(stats.traces, f"{collector.url}/v1/traces"):
        await saga.signal("go", SECRET)
        await saga.result()
        epoch = world.daemon.engine.epoch
        epoch.step(epoch.core.skip_saga_time, 3600)
        await until(lambda: stats.calls_delivered)
    names = [span.name for span in collector.spans]
    assert {"txcoord saga", "txcoord wait", "txcoord enqueued call"} <= set(names)
    assert names.count("txcoord coordinate") == [s.name for s in spans()].count("a/set") == 2
    trace_ids = {int.from_bytes(span.trace_id) for span in collector.spans}
    assert len(trace_ids | {span.context.trace_id for span in spans()}) == 1
    assert SECRET not in str(collector.spans)
