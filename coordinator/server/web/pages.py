"""The status page: fixed files, and the JSON that they show. Nothing here changes anything."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial
from importlib.resources import files
from typing import Any

import msgspec
from aiohttp import web
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from coordinator.core import Command, GetOverview, Overview
from coordinator.runtime.engine import Engine, Role
from coordinator.runtime.epoch import EpochEnded
from coordinator.server.certificates import Certificates
from coordinator.server.gate import admitted
from coordinator.server.own_status import add_own_status
from coordinator.server.web import samples
from txcoord.v1 import monitor_pb2, saga_pb2
from txcoord.wire import ids
from txcoord.wire.failures import Failure

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
# Trusted Types make the browser refuse any string as markup, should a script ever try.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_MAX_ROWS = 10
_MAX_PARTICIPANTS = 100
# The overview walks every open transaction and saga, so all viewers share one for this long.
_FRESH_S = 1.0


class Pages:
    def __init__(
        self, engine: Engine, certificates: Certificates | None, app: web.Application
    ) -> None:
        self._engine = engine
        self._certificates = certificates
        self.samples = samples.Samples(engine.stats, time.monotonic())
        self._overview: dict[str, Any] = {}
        self._overview_s = -_FRESH_S
        for route, (name, content_type) in _FILES.items():
            body = (files(__package__) / "static" / name).read_bytes()
            app.router.add_get(route, partial(_file, body, content_type))
        app.router.add_get("/overview.json", self._get_overview)
        app.router.add_get("/transaction.json", self._get_transaction)
        app.cleanup_ctx.append(self._sampling)

    async def _sampling(self, _: web.Application) -> AsyncIterator[None]:
        async def sample() -> None:
            while True:
                await asyncio.sleep(samples.INTERVAL_S)
                self.samples.take(time.monotonic())

        task = asyncio.create_task(sample())
        yield
        task.cancel()

    async def _ask(self, command: Command) -> Any:
        try:
            if (epoch := self._engine.serving()) is None:
                raise EpochEnded
            answer = await epoch.command(command)
        except EpochEnded:
            cause = "waits for its log"
            if (view := self._engine.leadership()) and self._engine.role is Role.STANDBY:
                cause = f"is a standby. Open the page of the leader, {view.leader}"
            if self._engine.is_log_full:
                cause += ", whose disk is full"
            raise web.HTTPServiceUnavailable(text=f"This coordinator {cause}.\n") from None
        if isinstance(answer, Failure):
            raise web.HTTPBadRequest(text=f"{answer.message}\n")
        return answer

    async def _get_overview(self, _: web.Request) -> web.Response:
        view = self._engine.leadership()
        shared = {"leadership": to_dict(view)} if view else {}
        if self._engine.role is Role.STANDBY:
            return _json(shared)
        if self._engine.serving() is None or time.monotonic() > self._overview_s + _FRESH_S:
            overview = await self._ask(Command(GetOverview(_MAX_ROWS)))
            add_own_status(overview.status, self._engine, self._certificates)
            self._overview = _overview(overview)
            self._overview_s = time.monotonic()
        return _json(self._overview | shared | {"samples": list(self.samples.kept)})

    async def _get_transaction(self, request: web.Request) -> web.Response:
        name = request.query.get("id", "")
        if ids.is_transaction_id(name.strip().lower()):
            query = monitor_pb2.GetTransactionRequest(transaction_id=name.strip().lower())
        else:
            identity = request.query.get("identity", "")
            query = monitor_pb2.GetTransactionRequest(operation_id=name, identity=identity)
        return _json(to_dict(await self._ask(Command(query, admitted.get()))))


def _overview(overview: Overview) -> dict[str, Any]:
    participants = sorted(
        overview.participants.participants, key=lambda p: (p.retired, bool(p.attachments))
    )[:_MAX_PARTICIPANTS]
    for participant in participants:
        del participant.in_doubt[:], participant.heuristic[:]
    sagas = [
        {
            "saga_id": saga.saga_id,
            "operation_id": saga.operation_id,
            "status": saga_pb2.SagaStatus.Name(saga.status),
            "age_s": saga.age_ms / 1000,
            "next": f"{saga.next.participant}.{saga.next.method}"
            if saga.next.method
            else f"wait {saga.next.wait.signal}".strip(),
        }
        for saga in overview.sagas
    ]
    return {
        "status": to_dict(overview.status),
        "participants": [to_dict(participant) for participant in participants],
        "participant_count": overview.participant_count,
        "listing": to_dict(overview.listing),
        "sagas": sagas,
    }


async def _file(body: bytes, content_type: str, _: web.Request) -> web.Response:
    headers = {"Content-Security-Policy": _POLICY}
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=headers)


def to_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")
