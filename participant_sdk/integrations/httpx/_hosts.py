"""The hosts that may be sent a txcoord-context header."""

from collections.abc import Iterable

import httpx

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Hosts:
    """Each is `[scheme://]host[:port]`. With no port it means the scheme's usual one."""

    def __init__(self, hosts: str | Iterable[str]) -> None:
        self.names = [str(name).strip() for name in ([hosts] if isinstance(hosts, str) else hosts)]
        self._origins = {origin for name in self.names for origin in _origins(name)}
        if not self._origins:
            raise ValueError('Name the hosts that take part in transactions, like ["orders:8000"].')

    def __contains__(self, url: httpx.URL) -> bool:
        return _origin(url) in self._origins


def _origin(url: httpx.URL) -> tuple[str, bytes, int | None]:
    port = _DEFAULT_PORTS.get(url.scheme) if url.port is None else url.port
    return url.scheme, url.raw_host.lower().removesuffix(b"."), port


def _origins(name: str) -> list[tuple[str, bytes, int | None]]:
    texts = [name] if "://" in name else [f"{scheme}://{name}" for scheme in _DEFAULT_PORTS]
    try:
        urls = [httpx.URL(text) for text in texts]
    except httpx.InvalidURL:
        urls = []
    if not urls or not all(_is_origin(url) for url in urls):
        raise ValueError(
            f'{name.rpartition("@")[2]!r} is not a host. Write "orders", "orders:8000" or '
            '"https://orders", with no wildcard, user or path, and list each host on its own.'
        )
    return [_origin(url) for url in urls]


def _is_origin(url: httpx.URL) -> bool:
    return (
        url.scheme in _DEFAULT_PORTS
        and bool(url.host)
        and not set(url.host) & set("*,% ")
        and not url.userinfo
        and url.raw_path == b"/"
        and (url.port is None or 0 < url.port < 1 << 16)
    )
