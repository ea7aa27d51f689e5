"""Addresses, written host:port."""

import ipaddress
import re

DEFAULT_ADDRESS = "127.0.0.1:7420"

_ADDRESS = re.compile(r"(?P<host>[\w.:%-]+|\[[\w.:%-]+\]):(?P<port>[0-9]{1,5})")


def split_address(address: str) -> tuple[str, int]:
    """Host and port. Raises ValueError."""
    match = _ADDRESS.fullmatch(address.strip().lower())
    if match is None or int(match["port"]) > 65535:
        raise ValueError(f"{address!r} is not an address. Write host:port, like {DEFAULT_ADDRESS}.")
    return match["host"].strip("[]"), int(match["port"])


def split_addresses(addresses: str) -> list[str]:
    """Of a list with commas, each address once. Raises ValueError."""
    listed = addresses.strip().strip(", ").split(",")
    return list(dict.fromkeys(join_address(*split_address(address)) for address in listed))


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """No other name counts, since whoever runs its DNS decides where it leads."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
