"""Gloo's `abort` does nothing, but shutting down a group's own sockets releases its waits."""

import os
import socket
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress

Address = tuple[str, int]


def listeners() -> set[Address]:
    """Where this process listens for TCP. Compare before and after to find gloo's."""
    found = set()
    for connection in _tcp_sockets():
        with suppress(OSError):
            if _listens(connection):
                found.add(connection.getsockname()[:2])
    return found


def cut(own: Collection[Address], peers: Collection[Address] = ()) -> None:
    """Shut down the connections to a group's listeners, which nothing else connects to."""
    for connection in _tcp_sockets():
        with suppress(OSError):
            peer = connection.getpeername()[:2]  # A listener has none, and is left alone.
            if connection.getsockname()[:2] in own or peer in peers:
                # Not for writing: gloo can lose track of a send that fails.
                connection.shutdown(socket.SHUT_RD)


def _listens(connection: socket.socket) -> bool:
    with suppress(OSError):
        return bool(connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    with suppress(OSError):  # macOS cannot read that. There, a listener is bound and has no peer.
        return not connection.getpeername()
    return connection.getsockname()[1] != 0


def _tcp_sockets() -> Iterator[socket.socket]:
    for name in os.listdir("/dev/fd"):
        try:
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            # Our own copy, so that the number cannot be closed and reused while we look at it.
            copy = os.dup(int(name))
        except OSError:
            continue
        try:
            # The flag keeps Python from applying a default timeout to the shared description.
            kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
            connection = socket.socket(socket.AF_INET, kind, 0, copy)
        except OSError:
            os.close(copy)
            continue
        with connection:
            try:
                is_tcp = isinstance(connection.getsockname(), tuple) and (
                    connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
                )
            except OSError:
                is_tcp = False
            if is_tcp:
                yield connection
