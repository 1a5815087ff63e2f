"""A rank's or an agent's end of the link to the notebook.

ipyparallel's routes queue behind a busy engine and end with the controller. The link does neither.
It is encrypted with CurveZMQ, and only a holder of the notebook's key can connect.
"""

import os
import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import zmq


def connect(url: str, key: str, name: str) -> zmq.Socket:
    socket = zmq.Context().socket(zmq.DEALER)
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = key.encode()
    socket.identity = name.encode()
    socket.linger = 1000
    socket.connect(url)
    return socket


def send(socket: zmq.Socket, message: Any) -> None:
    with suppress(zmq.Again):  # The notebook has long been out of reach, and the queue is full.
        socket.send(pickle.dumps(message), zmq.NOBLOCK)


def arrivals(socket: zmq.Socket) -> Iterator[list[bytes]]:
    """The messages that are there already."""
    while True:
        try:
            yield socket.recv_multipart(zmq.NOBLOCK)
        except zmq.Again:
            return


class Outbox:
    """Hands messages to the one thread that owns a socket, and wakes its poll."""

    def __init__(self) -> None:
        self._messages: deque[Any] = deque()
        self.fd, self._bell = os.pipe()
        os.set_blocking(self._bell, False)

    def put(self, message: Any) -> None:
        self._messages.append(message)
        with suppress(BlockingIOError):
            os.write(self._bell, b".")

    def take(self) -> Iterator[Any]:
        """Call only when `fd` is readable."""
        os.read(self.fd, 65536)
        while self._messages:
            yield self._messages.popleft()

    def close(self) -> None:
        bell, self._bell = self._bell, -1
        os.close(bell)
        os.close(self.fd)
