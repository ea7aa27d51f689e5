"""MySQL 8's default login, on a mock that has no TLS and has not cached the password."""

import asyncio
import contextlib
import itertools
import struct
import tomllib
from importlib.metadata import version

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.support.paths import ROOT
from tests.unit.coordinator.cli.databases.test_doctor import doctor

SALT = b"abcdefghij0123456789"
# Long password, database name, protocol 4.1, transactions, secure connection, login plugins.
ABILITIES = 0x1 | 0x8 | 0x200 | 0x2000 | 0x8000 | 0x80000
GREETING = b"".join(
    [
        b"\x0a8.0.36\0\1\0\0\0" + SALT[:8] + b"\0",
        struct.pack("<HBHHB10x", ABILITIES & 0xFFFF, 45, 2, ABILITIES >> 16, len(SALT) + 1),
        SALT[8:] + b"\0caching_sha2_password\0",
    ]
)
SEND_THE_PASSWORD, OK = b"\1\4", b"\0\0\0\2\0\0\0"


def error(code, text):
    return b"\xff" + struct.pack("<H", code) + b"#HY000" + text


@pytest.fixture
async def address():
    key = rsa.generate_private_key(65537, 2048)
    public = key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )

    async def serve(reader, writer):
        number = 0

        async def exchange(payload):
            nonlocal number
            writer.write(len(payload).to_bytes(3, "little") + bytes([number]) + payload)
            header = await reader.readexactly(4)
            number = header[3] + 1
            return await reader.readexactly(int.from_bytes(header[:3], "little"))

        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            await exchange(GREETING)
            await exchange(SEND_THE_PASSWORD)
            sealed = await exchange(b"\1" + public)
            scheme = padding.OAEP(padding.MGF1(hashes.SHA1()), hashes.SHA1(), None)
            mixed = key.decrypt(sealed, scheme)
            password = bytes(a ^ b for a, b in zip(mixed, itertools.cycle(SALT)))
            await exchange(OK if password == b"Xyzzy\0" else error(1045, b"Access denied"))
            await exchange(error(1105, b"Logged in, but a mock runs no SQL"))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def outcome(url):
    [finding] = await asyncio.to_thread(doctor, url)
    return finding["detail"]


async def test_the_mariadb_extra_can_log_in_to_mysql_8(address):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert any("cryptography" in each for each in project["optional-dependencies"]["mariadb"])
    assert "Logged in" in await outcome(f"mysql://ida:Xyzzy@{address}/shop")
    assert "Access denied" in await outcome(f"mysql://ida:Plugh@{address}/shop")


@pytest.mark.skipif(version("asyncmy").startswith("0.2."), reason="It needs no option.")
async def test_asyncmy_names_the_option_that_lets_it_log_in_without_tls(address):
    url = f"mysql+asyncmy://ida:Xyzzy@{address}/shop"
    assert "allow_public_key_retrieval" in await outcome(url)
    assert "Logged in" in await outcome(f"{url}?allow_public_key_retrieval=true")
