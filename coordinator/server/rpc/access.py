"""The `Access` service."""

from random import SystemRandom

from coordinator.core import Role, Token, mint
from coordinator.runtime.engine import Engine
from coordinator.server.certificates import spell_time
from coordinator.server.rpc.admission import actor
from coordinator.server.rpc.clients import Handler
from coordinator.server.rpc.operators import command
from coordinator.server.rpc.status import Context
from txcoord.v1 import access_pb2 as wire
from txcoord.wire import limits

_ROLES = {number: Role[name.removeprefix("ROLE_")] for name, number in wire.Role.items() if number}
_WIRE_ROLES = {role: number for number, role in _ROLES.items()}
# These keep a reply within gRPC's 4 MiB.
_TOKENS_PER_PAGE = 100
_MAX_LISTED_RECORDS = 1_000


def access_handlers(engine: Engine) -> dict[str, Handler]:
    async def create(request: wire.CreateTokenRequest, context: Context) -> object:
        if request.role not in _ROLES:
            raise limits.invalid("Give a role: client, participant, monitor, backup or admin.")
        role, time_ms = _ROLES[request.role], actor(context).time_ms
        text, token = mint(SystemRandom(), request.name, role, request.participants, time_ms)
        await command(engine, token, context)
        return wire.CreateTokenResponse(token=text, info=_info(token))

    async def revoke(request: wire.RevokeTokenRequest, context: Context) -> object:
        return wire.RevokeTokenResponse(info=_info(await command(engine, request, context)))

    async def list_tokens(request: wire.ListTokensRequest, context: Context) -> object:
        tokens = (await command(engine, request, context)).tokens
        left = sorted(token_id for token_id in tokens if token_id > request.page)
        page = left[:_TOKENS_PER_PAGE]
        return wire.ListTokensResponse(
            tokens=[_info(tokens[token_id]) for token_id in page],
            next_page=page[-1] if page != left else "",
        )

    async def list_records(request: wire.ListAuditRecordsRequest, context: Context) -> object:
        request.limit = min(request.limit or 100, _MAX_LISTED_RECORDS)
        response = wire.ListAuditRecordsResponse()
        for record in await command(engine, request, context):
            response.records.add(
                number=record.number,
                time=spell_time(record.actor.time_ms // 1000),
                identity=record.actor.identity,
                token_id=record.actor.token_id,
                origin=record.actor.origin,
                action=record.action,
                subject=record.subject,
                detail=record.detail,
            )
        return response

    return {
        "CreateToken": create,
        "ListTokens": list_tokens,
        "RevokeToken": revoke,
        "ListAuditRecords": list_records,
    }


def _info(token: Token) -> wire.TokenInfo:
    return wire.TokenInfo(
        id=token.id,
        name=token.identity,
        role=_WIRE_ROLES[token.role],
        participants=token.participants,
        created=spell_time(token.created_ms // 1000),
    )
