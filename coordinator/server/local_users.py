"""Which user of this machine is at the other end of a loopback connection.

Only Linux says. The kernel is asked anew each time, as a port passes from one user to the next.
"""

import contextlib
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY = 0xFFFFFFFF
_LISTENING = 10
# nlmsghdr and inet_diag_req_v2.
_REQUEST = struct.Struct("=IHH8x BB2xI 4s16s16s4xII")
# Of nlmsghdr and inet_diag_msg: the type, the state, the user and the inode.
_REPLY = struct.Struct("=4xH10x xB2x 48x 12xII")
_IPV4_MAPPED = bytes(10) + b"\xff\xff"


class Connection(NamedTuple):
    """The host and port of each end."""

    caller: tuple[str, int]
    daemon: tuple[str, int]


# Gives the user who owns the caller's socket, or None if that has closed. Raises OSError.
FindOwner = Callable[[Connection], int | None]


def owner_finder() -> FindOwner | None:
    """The quickest way that works here, or None if the system cannot tell users apart."""
    if sys.platform != "linux" or _shares_its_id_with_strangers():
        return None
    # A sandbox may forbid either, or only pretend to have it.
    for find in (ask_netlink, read_proc):
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname()) as own,
        ):
            if find(Connection(own.getsockname(), own.getpeername())) == os.geteuid():
                return find
    return None


def _shares_its_id_with_strangers() -> bool:
    """In a user namespace, every user from outside it appears under one id."""
    stand_in = 65534
    with contextlib.suppress(OSError):
        stand_in = int(Path("/proc/sys/kernel/overflowuid").read_text())
    with contextlib.suppress(OSError):
        mapped = Path("/proc/self/uid_map").read_text().split()[2::3]
        return os.geteuid() == stand_in and sum(map(int, mapped)) < _ANY
    return False


def ask_netlink(connection: Connection) -> int | None:
    caller, daemon = _packed(connection.caller[0]), _packed(connection.daemon[0])
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(socket.AF_INET if len(caller) == 4 else socket.AF_INET6, socket.IPPROTO_TCP, _ANY),
        *(struct.pack("!HH", connection.caller[1], connection.daemon[1]), caller, daemon),
        *(_ANY, _ANY),
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    kind, state, user, inode = _REPLY.unpack_from(reply.ljust(_REPLY.size, b"\0"))
    # With no such connection, the kernel describes whatever listens on the caller's port. A socket
    # that was closed has no inode, and may pass for root's.
    return int(user) if kind == _SOCK_DIAG_BY_FAMILY and state != _LISTENING and inode else None


def read_proc(connection: Connection) -> int | None:
    # A read may skip a line while other sockets come and go, so a miss is tried again.
    for table in ("tcp6", "tcp") * 3:
        wanted = [_as_in_proc(*end, is_ipv6=table == "tcp6") for end in connection]
        with contextlib.suppress(FileNotFoundError), open(f"/proc/self/net/{table}") as lines:
            for fields in map(str.split, lines):
                if fields[1:3] == wanted and int(fields[9]):
                    return int(fields[7])
    return None


def _packed(host: str) -> bytes:
    return ipaddress.ip_address(host).packed.removeprefix(_IPV4_MAPPED)


def _as_in_proc(host: str, port: int, *, is_ipv6: bool) -> str:
    address = _packed(host)
    if is_ipv6 and len(address) == 4:
        address = _IPV4_MAPPED + address
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", address)) + f":{port:04X}"
