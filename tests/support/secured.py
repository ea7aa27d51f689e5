"""A world whose daemon needs tokens, and throwaway certificates."""

import subprocess

import grpc
from google.protobuf import descriptor_pool

from coordinator.server import bootstrap
from coordinator.server.security import Security
from participant_sdk import Client, Participant, StateStore
from tests.support.programs import require_program
from tests.support.world import World
from txcoord.v1 import access_pb2
from txcoord.wire.credentials import Credentials
from txcoord.wire.grpc_link import bind, open_channel


class SecuredWorld(World):
    def __init__(self, folder, tls=None, **security):
        """`tls` is for its callers. Other keywords are fields of `Security`."""
        super().__init__(folder)
        self.security = Security(bootstrap_folder=folder / "log", **security)
        self.admin = bootstrap.leave(folder / "log", "admin")
        self.tls = tls
        # By name, the newest token.
        self.tokens = {}

    async def ask(self, token, method, request):
        """One unary RPC, named like "Access.ListTokens"."""
        descriptor = descriptor_pool.Default().FindMethodByName(f"txcoord.v1.{method}")
        credentials = Credentials(token, self.tls)
        async with open_channel(self.address, credentials) as channel:
            return await bind(channel, descriptor)(request, metadata=credentials.metadata())

    async def code(self, token, method, request):
        try:
            await self.ask(token, method, request)
        except grpc.aio.AioRpcError as error:
            return error.code()
        return grpc.StatusCode.OK

    async def token(self, name, role="client", participants=()):
        request = access_pb2.CreateTokenRequest(
            name=name, role=f"ROLE_{role.upper()}", participants=participants
        )
        self.tokens[name] = (await self.ask(self.admin, "Access.CreateToken", request)).token
        return self.tokens[name]

    async def revoke(self, token):
        request = access_pb2.RevokeTokenRequest(id=token.split("_")[1])
        await self.ask(self.admin, "Access.RevokeToken", request)

    async def client(self, token=None):
        return await self._stack.enter_async_context(
            Client(self.address, token=token, tls=self.tls)
        )

    async def client_of(self, name, participants=()):
        return await self.client(await self.token(name, "client", participants))

    def participant(self, name, resource=None):
        resource = resource or StateStore(self.folder / name)
        token = self.tokens.get(name)
        return Participant(name, resource, address=self.address, token=token, tls=self.tls)

    async def counter_of(self, name, participants=()):
        """A counter with a token of its own. Not yet started."""
        await self.token(name, "participant", participants)
        return self.counter(name)


class Authority:
    def __init__(self, folder, name="ca"):
        self._folder = folder
        self.cert, self._key = self._make(name)

    def issue(self, name, subject="IP:127.0.0.1"):
        """The paths of a certificate and its key."""
        signer = ["-CA", self.cert, "-CAkey", self._key]
        extensions = [f"subjectAltName={subject}", "basicConstraints=CA:FALSE"]
        return self._make(name, *signer, *(w for e in extensions for w in ("-addext", e)))

    def _make(self, name, *options):
        cert, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        files = ["-subj", f"/CN={name}", "-out", cert, "-keyout", key]
        openssl = require_program("openssl", "openssl")
        subprocess.run(
            [openssl, *command.split(), *files, *options], check=True, capture_output=True
        )
        return cert, key
