"""The socket from which each rank on this host takes the command's standard streams."""

import json
import os
import secrets
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Self

from nbdist.protocol import keeping
from nbdist.protocol.scripts import CONSOLE_VARIABLE, Hello, Welcome
from nbdist.scripts.routing import STDERR, STDOUT, Routes

# Scripts under `srun torchrun` read these, and an agent keeps them from a notebook's ranks.
_INHERITED = ("SLURM_", "PMI_", "PMIX_", "OMPI_", "MPI_LOCAL")
_HELLO_SECONDS = 5.0


class Console:
    """Serves this user's ranks, on a thread. They find it by a variable that they inherit."""

    def __init__(self, argv: Sequence[str], routes: Routes) -> None:
        self.served: set[int] = set()  # Those ranks write for themselves.
        self._argv, self._routes, self._directory = argv, routes, os.getcwd()
        self._listener = socket.socket(socket.AF_UNIX)
        address = os.environ[CONSOLE_VARIABLE] = f"nbdist-console-{secrets.token_hex(16)}"
        self._listener.bind(keeping.endpoint(address))
        self._listener.listen()
        self._thread = threading.Thread(target=self._serve, name="nbdist-console", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _serve(self) -> None:
        while True:
            try:
                caller = self._listener.accept()[0]
            except OSError:
                return
            with caller, suppress(OSError, ValueError):
                if keeping.is_ours(caller):
                    self._answer(caller)

    def _answer(self, caller: socket.socket) -> None:
        caller.settimeout(_HELLO_SECONDS)
        with caller.makefile("rb") as heard:
            hello = Hello(**json.loads(heard.readline()))
        env = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
        try:
            streams = [self._routes.descriptor(hello, stream) for stream in (STDOUT, STDERR)]
            if error_file := self._routes.error_file(hello):
                env["TORCHELASTIC_ERROR_FILE"] = str(error_file)
        except OSError as error:
            caller.sendall(json.dumps(f"Its logs cannot be written: {error}.").encode())
            return
        self.served.add(hello.rank)
        welcome = Welcome(self._argv, self._directory, env, streams[1] != STDERR)
        socket.send_fds(caller, [b" "], [0, *streams])
        caller.sendall(json.dumps(asdict(welcome)).encode())
