"""Holds a client's socket to one coordinator."""

import itertools
import logging
import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Queue
from typing import Any

import zmq

from nbdist import logs, spawn
from nbdist.client.observer import Observer
from nbdist.protocol import channel, registry, requests

_JOBS_KEPT_FOR_LATE_OUTPUT = 20
_ACKNOWLEDGE_BYTES = 4 * 2**20
_CLIENT_LOGS_KEPT = 8
_LAST_WORDS_MILLISECONDS = 50

Replies = Queue[tuple[Any, list[Any]]]  # Each message of one request's, with its frames.


class Connection:
    """Carries requests and replies. Its own thread owns the socket, and any thread may send.

    That thread hands output to its job's observer, even after the job has ended, and every other
    reply to its request's queue. If the coordinator goes, each open queue gets `Ended`.
    """

    def __init__(
        self, folder: Path, port: int, on_news: Callable[[Any, list[Any]], None] | None = None
    ) -> None:
        """Connect. `on_news` gets what answers no request, on the connection's thread."""
        self.ended: requests.Ended | None = None
        self.died = False  # The coordinator went without a word.
        self.log = logging.Logger("nbdist.client")
        self._on_news = on_news
        self._tickets = itertools.count(1)
        self._lock = threading.Lock()
        self._replies: dict[int, Replies] = {}
        self._observers: dict[int, Observer] = {}
        self._folder = folder
        self._heard_at = self._opened_at = time.monotonic()
        self._received = self._acknowledged = 0
        key, url = registry.key_in(folder), f"tcp://127.0.0.1:{port}"
        self._socket = channel.dealer(key, uuid.uuid4().hex)
        self._socket.sndhwm, self._socket.linger = 0, 100
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._socket.connect(url)
        self._outbox = channel.Outbox()
        _start_log(folder, self.log)
        self._thread = spawn.thread(self._serve, "nbdist-client")

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard_at

    def request(
        self, message: Any, frames: Sequence[Any] = (), observer: Observer | None = None
    ) -> tuple[int, Replies]:
        replies: Replies = Queue()
        with self._lock:
            ticket = next(self._tickets)
            if self.ended is not None:
                replies.put((self.ended, []))
                return ticket, replies
            self._replies[ticket] = replies
            if observer is not None:
                others = [item for item in self._observers.items() if item[1] is not observer]
                running = [item for item in others if item[0] in self._replies]
                ended = [item for item in others if item not in running]
                kept = [*running, *ended[-_JOBS_KEPT_FOR_LATE_OUTPUT:], (ticket, observer)]
                self._observers = dict(sorted(kept, key=lambda item: item[0]))
        self.send(message, ticket, frames)
        return ticket, replies

    def forget(self, ticket: int) -> None:
        self._replies.pop(ticket, None)

    def send(self, message: Any, ticket: int = 0, frames: Sequence[Any] = ()) -> None:
        parts = [pickle.dumps((ticket, message)), *frames]
        with self._lock:
            if self.ended is None:
                self._outbox.put(parts)

    def close(self, reason: str = "this client has detached") -> None:
        with self._lock:
            if self.ended is None:
                self._outbox.put(requests.Ended(reason))
        self._thread.join()

    def _serve(self) -> None:
        ended = requests.Ended("this client's thread has failed")
        try:
            ended = self._loop()
        finally:
            self.log.info("The connection has closed: %s.", ended.reason)
            with self._lock:
                self.ended = ended
                self._outbox.close()
                waiting, self._replies, self._observers = list(self._replies.values()), {}, {}
            for replies in waiting:
                replies.put((ended, []))
            if self._on_news is not None:
                self._on_news(ended, [])
            self._socket.context.destroy()
            logs.stop(self.log)

    def _loop(self) -> requests.Ended:
        poller = zmq.Poller()
        for source in (self._socket, self._outbox.fd, self._monitor):
            poller.register(source, zmq.POLLIN)
        while True:
            ready = dict(poller.poll())
            for parts in self._outbox.take() if self._outbox.fd in ready else ():
                if isinstance(parts, requests.Ended):
                    return parts
                self._socket.send_multipart(parts, copy=False)
            if self._socket in ready:
                head, *frames = self._socket.recv_multipart(copy=False)
                if ended := self._dispatch(head, frames):
                    return ended
            elif self._monitor in ready and not self._socket.poll(_LAST_WORDS_MILLISECONDS):
                if self._heard_at == self._opened_at and registry.read(self._folder) is None:
                    return requests.Ended("it was ending as this client came")
                self.died = True
                return requests.Ended("its coordinator has died")

    def _dispatch(self, head: Any, frames: list[Any]) -> requests.Ended | None:
        self._heard_at = time.monotonic()
        ticket, message = pickle.loads(head)
        if isinstance(message, requests.Ended):
            return message
        try:
            if isinstance(message, requests.Output):
                if observer := self._observers.get(ticket):
                    for rank, data in message.pieces:
                        observer.output(rank, pickle.loads(data))
                # Output is drawn one tick after it comes, so the waiter's tick starts now.
                if (replies := self._replies.get(ticket)) and replies.empty():
                    replies.put((None, []))
            elif replies := self._replies.get(ticket):
                replies.put((message, frames))
            elif not ticket and self._on_news is not None:
                self._on_news(message, frames)
        except Exception as error:  # One display that cannot be shown must not cost the rest.
            self.log.error("Could not show a %s: %s.", type(message).__name__, type(error).__name__)
        if isinstance(message, requests.Output | requests.Comm):
            self._received += len(head) + sum(map(len, frames))
        due = self._received - self._acknowledged > _ACKNOWLEDGE_BYTES
        if due or isinstance(message, requests.Heartbeat):
            self._acknowledged = self._received
            self._socket.send(pickle.dumps((0, requests.Heartbeat(self._received))))
        return None


def _start_log(folder: Path, logger: logging.Logger) -> None:
    logs.start(folder / f"client-{os.getpid()}.log", logger)
    with suppress(OSError):  # Another client may be doing the same.
        files = sorted(folder.glob("client-*.log*"), key=lambda file: file.stat().st_mtime)
        for file in files[:-_CLIENT_LOGS_KEPT]:
            file.unlink()
