"""Tries each door of a daemon as the user with the given id, and prints what each said."""

import asyncio
import json
import os
import sys

import aiohttp
import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message_factory import GetMessageClass

from coordinator.core import RULES
from coordinator.server.rpc import server  # noqa: F401 - it loads every service
from txcoord.wire.grpc_link import bind

_PACKAGES = {"Health": "grpc.health.v1", "ServerReflection": "grpc.reflection.v1alpha"}
PAGES = ("/overview.json", "/search.json", "/metrics", "/healthz", "/readyz")


async def call(channel, action):
    package = _PACKAGES.get(action.partition(".")[0], "txcoord.v1")
    method = descriptor_pool.Default().FindMethodByName(f"{package}.{action}")
    request = iter(()) if method.client_streaming else GetMessageClass(method.input_type)()
    try:
        started = bind(channel, method)(request, timeout=30)
        await (started.read() if method.server_streaming else started)
    except grpc.aio.AioRpcError as error:
        return error.details() if error.code() is grpc.StatusCode.UNAUTHENTICATED else None
    return None


async def refusals(address, http_address):
    """By RPC or page, why it was refused for want of a token."""
    found = {}
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for action in RULES:
            if not action.startswith(("GET", "Health.List")):
                found[action] = await call(channel, action)
    for page in PAGES:
        async with aiohttp.request("GET", f"http://{http_address}{page}") as response:
            found[page] = await response.text() if response.status == 401 else None
    return found


if __name__ == "__main__":
    user, *addresses = sys.argv[1:]
    # The other user may not be able to read what is imported on first use.
    "host".encode("idna")
    os.setuid(int(user))
    print(json.dumps(asyncio.run(refusals(*addresses))))
