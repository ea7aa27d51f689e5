"""URLs as hosted providers hand them out."""

import asyncio
import datetime
import os
import socket
import ssl

import psycopg
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.databases import installed
from throwaway import PostgresServer
from txcoord.storage.database_url import UnusableOption, connect_asyncpg, without_password

WORKING = [
    "connect_timeout=10",
    "connect_timeout=0",
    "channel_binding=prefer",
    "channel_binding=",
    "gssencmode=disable&gssdelegation=0&sslcompression=0&sslsni=1&sslcertmode=allow",
    "client_encoding=auto&load_balance_hosts=random&target_session_attrs=read-write",
    "min_protocol_version=3.0&max_protocol_version=latest&replication=false",
    "sslmode=disable&sslrootcert=/missing/root.crt",
]
REFUSED = [
    "channel_binding=require",
    "gssencmode=require",
    "require_auth=scram-sha-256",
    "sslcertmode=require",
    "sslcrldir=/etc/crl",
    "requiressl=1",
    "replication=database",
    "connect_timeout=soon",
    "keepalives_idle=99999999999",
    "sslrootcert=system&sslmode=require",
    "sslrootcert=/missing/root.crt&sslmode=verify-full",
    "sslcert=/missing/client.crt&sslmode=require",
    "ssl=true&sslmode=disable",
]


@pytest.fixture
def url(postgres_server):
    return postgres_server.url("postgres")


async def ask(url, query):
    connection = await connect_asyncpg(url)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


@pytest.mark.parametrize("options", WORKING)
async def test_an_option_that_asks_for_nothing_more_is_accepted(url, options):
    assert await ask(f"{url}?{options}", "select 'é'") == "é"


@pytest.mark.parametrize("options", REFUSED)
async def test_an_option_that_cannot_be_followed_is_named(url, options):
    with pytest.raises(UnusableOption, match=options.partition("=")[0]):
        await connect_asyncpg(f"{url}?{options}")


async def test_no_option_of_libpq_reaches_the_server_as_an_unknown_setting(url):
    names = [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]
    assert "keepalives_idle" in names
    for name in names:
        try:
            await ask(f"{url}?{name}=1", "select 1")
        except Exception as error:
            assert "unrecognized configuration parameter" not in str(error)


async def test_settings_in_the_url_reach_the_server(url):
    url += "?options=-c%20work_mem%3D7MB&fallback_application_name=a%26b&search_path=x"
    names = ("work_mem", "application_name", "search_path")
    assert [await ask(url, f"show {name}") for name in names] == ["7MB", "a&b", "x"]


async def test_keepalives_are_set_on_the_socket(url):
    connection = await connect_asyncpg(f"{url}?keepalives_interval=7&keepalives_count=4")
    get = connection._transport.get_extra_info("socket").getsockopt
    assert get(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert get(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 7
    assert get(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 4
    await connection.close()


async def test_connect_timeout_ends_the_wait_for_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://ida@127.0.0.1:{silent.getsockname()[1]}/shop?connect_timeout=1"
        dialling = asyncio.create_task(connect_asyncpg(url, timeout=600))
        await asyncio.wait([dialling], timeout=30)
        assert isinstance(dialling.exception(), TimeoutError)


def self_signed(name):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return (
        builder.sign(key, hashes.SHA256()).public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain),
    )


async def test_the_systems_authorities_verify_the_server_and_its_name(monkeypatch, tmp_path):
    certificate, key = self_signed("localhost")
    bundle = tmp_path / "trusted authorities.pem"
    monkeypatch.setenv("SSL_CERT_FILE", str(bundle))
    with installed(PostgresServer)() as server:
        owner = server.folder.stat()
        for name, content in (("server.crt", certificate), ("server.key", key)):
            path = server.folder / "data" / name
            path.write_bytes(content)
            path.chmod(0o600)
            os.chown(path, owner.st_uid, owner.st_gid)
        server.restart(ssl="on")
        by_address = f"{server.url('postgres')}?sslrootcert=system&keepalives=1"
        by_name = by_address.replace("127.0.0.1", "localhost")
        bundle.write_bytes(certificate)
        assert await ask(by_name, "select ssl from pg_stat_ssl where pid = pg_backend_pid()")
        with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
            await connect_asyncpg(by_address)
        bundle.write_bytes(self_signed("another")[0])
        with pytest.raises(ssl.SSLCertVerificationError):
            await connect_asyncpg(by_name)


def test_keys_in_a_url_are_hidden():
    assert "Xyzzy" not in without_password("postgresql://db/shop?scram_client_key=Xyzzy")
