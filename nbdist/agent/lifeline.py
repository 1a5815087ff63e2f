"""How an agent learns that its coordinator has gone."""

import os
import time
import uuid

import zmq
from zmq.utils.monitor import recv_monitor_message

from nbdist.agent import network
from nbdist.protocol import channel
from nbdist.protocol.control import AgentConfig

_PROBE_SECONDS = 1.0
_HANDSHAKE_MILLISECONDS = 3000


def is_coordinator(url: str, key: str) -> bool:
    """Whether what listens there holds the key. A private address may be anyone's."""
    socket = channel.dealer(key, uuid.uuid4().hex)
    try:
        wanted = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        events = socket.get_monitor_socket(wanted)
        socket.connect(url)
        if not events.poll(_HANDSHAKE_MILLISECONDS):
            return False
        return recv_monitor_message(events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
    finally:
        socket.context.destroy(linger=0)


class Lifeline:
    """The agent's test of whether to go on. Silence is not enough: a suspended process is silent.

    Its host still acknowledges our heartbeats, though, so the connection stands.
    """

    def __init__(self, config: AgentConfig, url: str) -> None:
        self._config, self._url = config, url
        self._heard_at = self._probed_at = time.monotonic()
        self._connected = False

    def connect(self) -> zmq.Socket:
        """Only once: a connection that was given up could arrive last, and take over our name."""
        socket = channel.dealer(self._config.key, self._config.name)
        if self._config.parent is None:
            socket.tcp_maxrt = int(self._config.orphan_seconds * 1000)
            wanted = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            self._events = socket.get_monitor_socket(wanted)
        socket.connect(self._url)
        return socket

    def heard(self) -> None:
        self._heard_at = time.monotonic()

    def is_cut(self) -> bool:
        if self._config.parent is not None:
            return os.getppid() != self._config.parent
        while self._events.poll(0):
            event = recv_monitor_message(self._events)["event"]
            self._connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        now = time.monotonic()
        if self._connected or now - self._probed_at < _PROBE_SECONDS:
            return False
        self._probed_at = now
        return now - self._heard_at > self._config.orphan_seconds or network.refuses(self._url)
