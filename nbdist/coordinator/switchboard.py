"""The notebook's end of the link: one thread that talks to every agent and reporter."""

import itertools
import pickle
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any

import zmq

from nbdist.coordinator.store import Store
from nbdist.protocol import channel
from nbdist.protocol.control import Ask, Heartbeat, Reply

_TICK_SECONDS = 0.5
_BATCH = 256


class Switchboard:
    def __init__(
        self,
        address: str,
        receive: Callable[[str, Any], None],
        port: int = 0,
        tick: Callable[[], None] | None = None,
    ) -> None:
        """`tick` is called about twice a second, on the thread that calls `receive`."""
        self._receive, self._tick = receive, tick
        self._store = Store()
        self._outbox = channel.Outbox()
        self._tickets = itertools.count()
        self._asked: dict[int, Future[Any]] = {}
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        # CurveZMQ admits only those who know the server's public key, so we keep that secret too.
        public, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        self._socket.router_handover = True
        self._socket.sndhwm = 0
        self._socket.backlog = 4096  # All the ranks connect at once.
        self._socket.bind(f"tcp://{address}:{port or '*'}")
        self.key = public.decode()
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._open = True
        self._thread = threading.Thread(target=self._serve, name="nbdist-link", daemon=True)
        self._thread.start()

    def send(self, name: str, message: Any) -> None:
        self._later(lambda: self._send(name, message))

    def ask(self, questions: Iterable[tuple[str, str, tuple]], seconds: float) -> list[Any]:
        """Put each (name, what, args). An answer that does not come in time is None."""
        futures = {}
        for name, what, args in questions:
            ticket = next(self._tickets)
            futures[ticket] = self._asked[ticket] = Future()
            self.send(name, Ask(ticket, what, args))
        wait(futures.values(), seconds)
        for ticket in futures:
            self._asked.pop(ticket, None)
        return [future.result() if future.done() else None for future in futures.values()]

    def forget_before(self, generation: int) -> None:
        self._later(lambda: self._store.forget_before(generation))

    def empty_store(self) -> None:
        self._later(lambda: setattr(self, "_store", Store()))

    def close(self) -> None:
        self._open = False
        self._outbox.put(None)
        self._thread.join()
        self._socket.close(linger=100)
        self._context.term()
        self._outbox.close()

    def _later(self, action: Callable[[], None]) -> None:
        if self._open:
            self._outbox.put(action)

    def _send(self, name: str, message: Any) -> None:
        self._socket.send_multipart([name.encode(), pickle.dumps(message)])

    def _serve(self) -> None:
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._outbox.fd, zmq.POLLIN)
        ticked = time.monotonic()
        while True:
            if self._outbox.fd in dict(
                poller.poll(int(_TICK_SECONDS * 1000) if self._tick else None)
            ):
                for action in self._outbox.take():
                    if action is None:
                        return
                    action()
            # A batch at a time, or many ranks' reports would keep the outbox waiting.
            for name, frame in itertools.islice(channel.arrivals(self._socket), _BATCH):
                self._dispatch(name.decode(), pickle.loads(frame))
            if self._tick is not None and time.monotonic() - ticked >= _TICK_SECONDS:
                ticked = time.monotonic()
                self._tick()

    def _dispatch(self, name: str, message: Any) -> None:
        match message:
            case Ask(ticket, "clock"):
                self._send(name, Reply(ticket, time.time()))
            case Ask(ticket, what, args):
                self._store.serve(what, args, lambda value: self._send(name, Reply(ticket, value)))
            case Reply(ticket, value):
                if future := self._asked.pop(ticket, None):
                    future.set_result(value)
            case Heartbeat():
                self._send(name, message)
                self._receive(name, message)
            case _:
                self._receive(name, message)
