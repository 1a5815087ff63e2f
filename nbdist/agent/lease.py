"""An agent's hold on its host's keeper, which it starts if there is none."""

import select
import socket
import subprocess
import sys
from contextlib import suppress

from nbdist.agent import keeper, processes
from nbdist.protocol import keeping

_ATTEMPTS = 3  # A keeper may be just ending, or another agent just starting one.


class Lease:
    """Keeps a keeper alive until this process ends, and for `seconds` more."""

    def __init__(self, seconds: float = keeping.KEPT_SECONDS) -> None:
        self.address: str | None = None
        self._seconds = seconds
        self._connection: socket.socket | None = None

    def hold(self, address: str | None = None) -> None:
        """Take the lease at this address. With none, take it again if the keeper was killed."""
        self.address = address or self.address
        if self._connection is not None and select.select([self._connection], [], [], 0)[0]:
            self.close()
        for _ in range(_ATTEMPTS):
            if self.address is not None and self._connection is None:
                with suppress(OSError):
                    self._connection = self._take(self.address)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def free(self) -> None:
        if self.address is not None:
            keeping.free(self.address)

    def _take(self, address: str) -> socket.socket:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            try:
                listener.bind(keeping.endpoint(address))
            except OSError:
                is_first = False
            else:
                is_first = True
                listener.listen(socket.SOMAXCONN)
            connection = keeping.connect(address)
            connection.send(b"lease")
            if is_first:
                self._start(listener.fileno())
        if not connection.recv(16):
            connection.close()
            raise ConnectionResetError
        return connection

    def _start(self, listener: int) -> None:
        script = [sys.executable, "-I", "-S", keeper.__file__, str(listener), str(self._seconds)]
        with processes.disowning():  # Or it would end with the ranks.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" </dev/null >/dev/null 2>&1 &', "sh", *script],
                pass_fds=[listener],
                cwd="/",
                start_new_session=True,
            )
