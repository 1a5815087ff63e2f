"""Talks to a host's keeper (`agent/keeper.py`), and leaves word of it for a later coordinator."""

import json
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

KEPT_SECONDS = 3600.0  # For how long a keeper outlives its agent.
NOTE = "snapshots"  # In a cluster's folder: the keeper's address, and then what it holds.
_MAX_ANSWER = 2**17
_ANSWER_SECONDS = 30.0


def endpoint(address: str) -> str:
    """Give a keeper's socket. It is abstract, so it goes when the keeper does."""
    return f"\0{address}"


def is_ours(connection: socket.socket) -> bool:
    """Say whether the other end is this user's. Anyone on the host can use an abstract socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("iII", credentials)[1] == os.geteuid()


def connect(address: str, kind: int = socket.SOCK_SEQPACKET) -> socket.socket:
    """Connect to a keeper, or raise ConnectionError. What it holds gets unpickled."""
    connection = socket.socket(socket.AF_UNIX, kind)
    try:
        connection.connect(endpoint(address))
        connection.settimeout(_ANSWER_SECONDS)
        if not is_ours(connection):
            raise ConnectionRefusedError(f"{address} belongs to another user")
    except OSError:
        connection.close()
        raise
    return connection


def names(address: str) -> list[str]:
    return _ask(address, "list")[0]


def get(address: str, name: str) -> BinaryIO | None:
    """Open a file that is held. Its position is shared, so map it or use `os.pread`."""
    return _ask(address, f"get {name}")[1]


def put(address: str, name: str, file: int) -> BinaryIO:
    """Have a file held, unless one has that name already. Gives the one that is held."""
    if (held := _ask(address, f"put {name}", file)[1]) is None:
        raise ConnectionError("the keeper has too many files open")
    return held


def drop(address: str, name: str) -> None:
    _ask(address, f"drop {name}")


def free(address: str) -> None:
    """End this host's keeper, if it has one. Returns when its memory is released."""
    with suppress(OSError):
        _ask(address, "free")


def is_alive(address: str) -> bool:
    with suppress(ConnectionError), connect(address):
        return True
    return False


def _ask(address: str, request: str, *files: int) -> tuple[list[str], BinaryIO | None]:
    with connect(address) as connection:
        socket.send_fds(connection, [request.encode()], files)
        answer, found, _, _ = socket.recv_fds(connection, _MAX_ANSWER, 1)
    if not answer:
        raise ConnectionResetError("the keeper has ended")
    for file in found:
        os.set_inheritable(file, False)
    return answer.decode().split()[1:], os.fdopen(found[0], "r+b", 0) if found else None


def leave_note(folder: Path, address: str, nearby: bool, contents: bytes) -> None:
    """Record a keeper in a cluster's folder, in case the coordinator is killed."""
    with suppress(OSError):
        draft = folder / f"{NOTE}.draft"
        draft.touch(0o600)
        draft.write_bytes(f"{json.dumps([address, nearby])}\n".encode() + contents)
        draft.replace(folder / NOTE)


def read_note(folder: Path) -> tuple[str, bytes] | None:
    """Give the address and contents that a coordinator left, unless that keeper has ended."""
    with suppress(OSError, ValueError):
        head, _, contents = (folder / NOTE).read_bytes().partition(b"\n")
        address, nearby = json.loads(head)
        if not nearby or is_alive(address):
            return address, contents
    return None


def free_noted(folder: Path) -> None:
    """Free what a coordinator left on this host, and remove its note."""
    if note := read_note(folder):
        free(note[0])
    with suppress(OSError):
        (folder / NOTE).unlink()
