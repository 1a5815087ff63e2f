"""A launcher's own child process, and what it said."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Self

_MAX_LOG_BYTES = 8000
_TERMINATE_SECONDS = 10


class Process:
    """A child, with its output in a file. The launcher's thread owns it."""

    def __init__(self, child: subprocess.Popen, log: IO[bytes]) -> None:
        self._child, self._log = child, log

    @classmethod
    def start(cls, command: Sequence[str], line: str, env: Mapping[str, str]) -> Self:
        """Start the process. `line` goes to its standard input, where no other user can see it."""
        log = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile() as stdin:  # A pipe could fill while ssh connects.
            stdin.write(f"{line}\n".encode())
            stdin.seek(0)
            # A session of its own, so that it ends in order and not by a signal to our group.
            child = subprocess.Popen(
                command, stdin=stdin, stdout=log, stderr=log, env=env, start_new_session=True
            )
        return cls(child, log)

    @property
    def code(self) -> int | None:
        return self._child.poll()

    def said(self) -> str:
        return "" if self._log.closed else abridged(self._log.fileno())

    def ending(self, name: str) -> str | None:
        if self.code is None:
            return None
        return f"{name} ended with code {self.code}.\n{self.said()}".strip()

    def stop(self, grace: float = 0.0, number: int = signal.SIGTERM) -> None:
        """End the process. It has `grace` seconds to end by itself."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(grace)
        self._child.send_signal(number)
        try:
            self._child.wait(_TERMINATE_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        self._log.close()


def abridged(fd: int) -> str:
    """A log's start and end, which hold the first cause and the last word."""
    size, half = os.fstat(fd).st_size, _MAX_LOG_BYTES // 2
    if size <= _MAX_LOG_BYTES:
        text = os.pread(fd, size, 0)
    else:
        text = os.pread(fd, half, 0) + b"\n...\n" + os.pread(fd, half, size - half)
    return text.decode(errors="replace").strip()
