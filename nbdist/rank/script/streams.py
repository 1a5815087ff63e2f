"""Gives a script the standard streams of the command that runs it."""

import io
import json
import os
import socket
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TextIO

from nbdist.group.torch_internals import not_compiled
from nbdist.protocol import keeping
from nbdist.protocol.scripts import CONSOLE_VARIABLE, Hello, Welcome
from nbdist.rank.ipython.output import Output

STANDARD = range(3)


class Streams:
    """A rank's descriptors 0 to 2, and Python's streams on them, unbuffered as under torchrun.

    With a command on this host they are what that hands over, so a terminal stays a terminal.
    Otherwise they are files, which `output` relays through the coordinator.
    """

    def __init__(self, hello: Hello, output: Output, is_watched: bool) -> None:
        self._own = [os.dup(fd) for fd in STANDARD]
        self._earlier = sys.stdin, sys.stdout, sys.stderr  # Loggers hold them.
        self.welcome = _greet(hello)
        if self.welcome is None:
            _put([output.open_stdout()], [1])
        _Copying.output = output if is_watched and self.welcome else None
        sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
        sys.stdout = sys.__stdout__ = _unbuffered(1, sys.stdout)  # type: ignore[misc]
        sys.stderr = sys.__stderr__ = _unbuffered(2, sys.stderr)  # type: ignore[misc]

    def give_back(self) -> None:
        """Let go of the command's streams, whose reader waits for every writer to close them."""
        for fd in STANDARD if self.welcome else ():
            os.dup2(self._own[fd], fd)
        _Copying.output = None  # The rank's own file is relayed anyway.


@not_compiled
class _Copying(io.TextIOWrapper):
    """Also sends what is written to the coordinator, for a notebook that attaches."""

    output: Output | None = None

    def write(self, text: str) -> int:
        count = super().write(text)
        if self.output is not None:
            self.output.copy(text)
        return count


def _unbuffered(fd: int, like: TextIO) -> Any:
    raw = io.FileIO(fd, "w", closefd=False)
    raw.name = like.name
    kind = _Copying if _Copying.output else io.TextIOWrapper
    stream: Any = kind(raw, like.encoding, like.errors, write_through=True)
    stream.mode = "w"
    return stream


def _greet(hello: Hello) -> Welcome | None:
    """Take the streams of this host's command, if there is one."""
    with suppress(KeyError, ConnectionRefusedError):
        with keeping.connect(os.environ.pop(CONSOLE_VARIABLE), socket.SOCK_STREAM) as command:
            command.sendall(json.dumps(asdict(hello)).encode() + b"\n")
            first, given, _, _ = socket.recv_fds(command, 1, len(STANDARD))
            with command.makefile("rb") as rest:
                answer = json.loads(first + rest.read())
        if isinstance(answer, str):
            raise SystemExit(answer)
        _put(given, STANDARD)
        return Welcome(**answer)
    return None


def _put(descriptors: list[int], places: Any) -> None:
    for descriptor, place in zip(descriptors, places, strict=True):
        os.dup2(descriptor, place)
        os.close(descriptor)
