"""The keeper: a process on each host that holds the snapshots' memory, as open files by name.

It runs as a script, and imports nothing of nbdist. It is no process's child, so it outlives the
ranks, the agent and the coordinator. It ends when it is told to, or when it has had no agent for
its time; at once, if it holds nothing or has had a SIGTERM. `protocol/keeping.py` is its client.
"""

import os
import resource
import selectors
import signal
import socket
import struct
import sys
import time
from contextlib import suppress

_TICK_SECONDS = 0.5
_MAX_REQUEST = 256


class Keeper:
    """Answers one request on each connection. An agent's stays open, as its lease."""

    def __init__(self, listener: socket.socket, seconds: float) -> None:
        self._listener, self._seconds = listener, seconds
        self._files: dict[bytes, int] = {}
        self._callers: set[socket.socket] = set()
        self._leases: set[socket.socket] = set()

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_seconds", 0))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        alone_since = time.monotonic()
        while True:
            sources = [self._listener, *self._callers]
            with selectors.PollSelector() as selector:
                for source in sources:
                    selector.register(source, selectors.EVENT_READ)
                ready = [key.fileobj for key, _ in selector.select(_TICK_SECONDS)]
            if self._leases:
                alone_since = time.monotonic()
            for source in (each for each in sources if each in ready):
                if source is self._listener:
                    self._admit()
                else:
                    self._hear(source)
            unwanted = not self._files or time.monotonic() - alone_since >= self._seconds
            if unwanted and not self._callers:
                return

    def _admit(self) -> None:
        caller = self._listener.accept()[0]
        credentials = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] == os.geteuid():
            self._callers.add(caller)
        else:
            caller.close()

    def _hear(self, caller: socket.socket) -> None:
        with suppress(OSError):  # The caller may be killed at any moment.
            request, files, _, _ = socket.recv_fds(caller, _MAX_REQUEST, 1)
            verb, _, name = request.partition(b" ")
            socket.send_fds(caller, *self._do(verb, name, files))
            if verb == b"lease":
                self._leases.add(caller)
                return
        self._callers.remove(caller)
        self._leases.discard(caller)
        caller.close()

    def _do(self, verb: bytes, name: bytes, files: list[int]) -> tuple[list[bytes], list[int]]:
        """Obey a request, and give the answer's text and files."""
        if verb == b"free":
            self._listener.close()
            for file in self._files.values():
                os.close(file)
            os._exit(0)
        if verb == b"drop" and name in self._files:
            os.close(self._files.pop(name))
        for file in files:  # Of two under one name, the first stays.
            if self._files.setdefault(name, file) != file:
                os.close(file)
        found = [self._files[name]] if name in self._files else []
        return [b" ".join([b"ok", *(self._files if verb == b"list" else ())])], found


if __name__ == "__main__":
    Keeper(socket.socket(fileno=int(sys.argv[1])), float(sys.argv[2])).serve()
