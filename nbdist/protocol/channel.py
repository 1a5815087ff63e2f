"""Sockets to and from the coordinator, encrypted and authenticated with CurveZMQ.

A key is a secret. Both ends prove that they hold it, so its public half lets nobody in. Ranks and
agents have one key for the control channel and the engines' sockets, and clients have another.

The control channel carries tasks, and all that must get through while a rank is busy. An engine's
own sockets carry its output and its widgets' messages.
"""

import os
import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import zmq


def public_half(key: str) -> bytes:
    return zmq.curve_public(key.encode())


def dealer(key: str, name: str) -> zmq.Socket:
    """Make a socket with a context of its own, yet to be connected."""
    socket = zmq.Context().socket(zmq.DEALER)
    socket.curve_secretkey = key.encode()
    socket.curve_publickey = socket.curve_serverkey = public_half(key)
    socket.identity = name.encode()
    socket.linger = 1000
    return socket


def connect(url: str, key: str, name: str) -> zmq.Socket:
    socket = dealer(key, name)
    socket.connect(url)
    return socket


def send(socket: zmq.Socket, message: object) -> None:
    with suppress(zmq.Again):  # The coordinator has long been out of reach, and the queue is full.
        socket.send(pickle.dumps(message), zmq.NOBLOCK)


def arrivals(socket: zmq.Socket, copy: bool = True) -> Iterator[list[Any]]:
    """The messages that are there already."""
    while True:
        try:
            yield socket.recv_multipart(zmq.NOBLOCK, copy)
        except zmq.Again:
            return


class Outbox:
    """Hands messages to the one thread that owns a socket, and wakes its poll."""

    def __init__(self) -> None:
        self._messages: deque[Any] = deque()
        self.fd, self._wake = os.pipe()
        os.set_blocking(self._wake, False)

    def put(self, message: Any) -> None:
        self._messages.append(message)
        with suppress(BlockingIOError):
            os.write(self._wake, b".")

    def take(self) -> Iterator[Any]:
        """Call only when `fd` is readable."""
        os.read(self.fd, 65536)
        while self._messages:
            yield self._messages.popleft()

    def close(self) -> None:
        wake, self._wake = self._wake, -1
        os.close(wake)
        os.close(self.fd)
