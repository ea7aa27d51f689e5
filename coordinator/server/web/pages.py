"""The status page: fixed files, and the JSON that they show. Nothing here changes anything."""

import asyncio
import time
from collections.abc import AsyncIterator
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
from txcoord.v1 import monitor_pb2
from txcoord.wire.failures import Failure

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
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
        self, engine: Engine, certificates: Certificates | None, address: str, app: web.Application
    ) -> None:
        self._engine = engine
        self._certificates = certificates
        self.samples = samples.Samples(engine.stats, time.monotonic())
        self._overview: dict[str, Any] = {}
        self._overview_s = -_FRESH_S
        self._address = address
        self._files = {f.name: f.read_bytes() for f in (files(__package__) / "static").iterdir()}
        app.router.add_get("/", self._get_file)
        app.router.add_get("/static/{name}", self._get_file)
        app.router.add_get("/overview.json", self._get_overview)
        app.router.add_get("/search.json", self._search)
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
        if self._engine.role is Role.STANDBY:
            add_own_status(own := monitor_pb2.GetStatusResponse(), self._engine, self._certificates)
            return _json({"status": to_dict(own)})
        if self._engine.serving() is None or time.monotonic() > self._overview_s + _FRESH_S:
            overview = await self._ask(Command(GetOverview(_MAX_ROWS)))
            add_own_status(overview.status, self._engine, self._certificates)
            self._overview = _overview(overview) | {"address": self._address}
            self._overview_s = time.monotonic()
        charted = {"samples": list(self.samples.kept), "sample_count": self.samples.count}
        return _json(self._overview | charted)

    async def _search(self, request: web.Request) -> web.Response:
        query = monitor_pb2.SearchRequest(text=request.query.get("id", ""))
        for name in ("identity", "caller", "service"):
            setattr(query, name, request.query.get(name, "").strip())
        return _json(to_dict(await self._ask(Command(query, admitted.get()))))

    async def _get_file(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in self._files:
            raise web.HTTPNotFound
        return web.Response(
            body=self._files[name],
            content_type=_TYPES[name.rpartition(".")[2]],
            charset="utf-8",
            headers={"Content-Security-Policy": _POLICY},
        )


def _overview(overview: Overview) -> dict[str, Any]:
    participants = sorted(
        overview.participants.participants, key=lambda p: (p.retired, bool(p.attachments))
    )[:_MAX_PARTICIPANTS]
    for participant in participants:
        del participant.in_doubt[:], participant.heuristic[:]
    return {
        "status": to_dict(overview.status),
        "participants": [to_dict(participant) for participant in participants],
        "participant_count": overview.participant_count,
        "listing": to_dict(overview.listing),
        "sagas": [to_dict(saga) for saga in overview.sagas],
    }


def to_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")
