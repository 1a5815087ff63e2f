"""The client: every private name of ipyparallel's that the notebook's side touches."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import zmq
from ipyparallel import Client

from nbdist.protocol.tasks import MESSAGE_TYPE


class EngineClient(Client):
    """Carries tasks and output, and unlike its parent keeps none of them."""

    def __init__(
        self,
        connection: Mapping[str, Any],
        receive: Callable[[str, Any, list[Any]], None],
        receive_comm: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self._receive, self._receive_comm = receive, receive_comm
        context = zmq.Context()
        # With the controller gone, a send that blocked or lingered would hang `shut`. The parent's
        # thread closes the sockets itself, so the linger that `close` takes comes too late.
        context.sndhwm = context.sndtimeo = context.linger = 0
        super().__init__(dict(connection), context=context, timeout=60)

    def submit(self, engines: Iterable[str], message: Any, frames: Iterable[Any] = ()) -> None:
        buffers = [pickle.dumps(message), *frames]
        for engine in engines:
            self.send(engine, MESSAGE_TYPE, {}, buffers)

    def send(
        self, engine: str, kind: str, content: Any, buffers: Any, metadata: Any = None
    ) -> None:
        route = {"ident": engine.encode(), "buffers": buffers, "metadata": metadata}
        self._io_loop.add_callback(self._send_now, self._mux_socket, kind, content, **route)

    def unregister(self, engine: str) -> None:
        """Without a nanny, nobody else tells the hub."""
        for number, name in list(self._engines.items()):
            if isinstance(number, int) and name == engine:
                request = self._query_socket, "unregistration_request", {"id": number}
                self._io_loop.add_callback(self._send_now, *request)

    def shut(self) -> None:
        self.close()
        self._context.destroy()

    def activate(self, *args: Any, **kwargs: Any) -> None:
        """The user's own %px stays theirs."""

    def _send_now(self, *args: Any, **route: Any) -> None:
        with suppress(zmq.Again):  # The controller is gone, which the agent reports.
            self.session.send(*args, **route)

    def _setup_profile_dir(self, *args: Any) -> None:
        self._profile_dir = None

    def _dispatch_iopub(self, parts: list[Any]) -> None:
        message = self.session.deserialize(
            self.session.feed_identities(parts, copy=False)[1], copy=False
        )
        self.session.digest_history.clear()
        kind, engine = message["msg_type"], message["metadata"].get("engine")
        if kind == MESSAGE_TYPE:
            pickled, *frames = message["buffers"]
            self._receive(engine, pickle.loads(pickled), frames)
        elif kind.startswith("comm_"):
            self._receive_comm(engine, message)

    def _dispatch_reply(self, parts: list[Any]) -> None:
        """Results come by the same route as output, so that they cannot overtake it."""
