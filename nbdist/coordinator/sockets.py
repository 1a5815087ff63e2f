"""The coordinator's sockets: who may connect, and messages to and from events.

The coordinator's thread owns them all, and no send ever blocks it.
"""

import errno
import itertools
import pickle
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import zmq
from zmq.utils import z85

from nbdist.coordinator import events
from nbdist.errors import StartError
from nbdist.logs import log
from nbdist.protocol import channel, requests
from nbdist.protocol.options import LEAST_PORTS, MAX_RANKS
from nbdist.protocol.tasks import MESSAGE_TYPE

MAX_UNREAD_BYTES = 64 * 2**20  # Of output, for one client.
_BATCH = 256  # From one socket at a time, or a flood would keep the others waiting.
_BATCH_BYTES = 2**22
_MAX_WAITING = 16  # Of a rank's output. The rest of a flood waits on the rank, which drops none.
CONTROL_BATCH = MAX_RANKS  # A whole round of reports, which is then diagnosed once.
_SKIPPED = "Output came faster than it was read, and some was skipped. See `%dist output`."


class Authenticator:
    """Answers ZeroMQ's question at each handshake (ZAP): only a holder of the key gets in."""

    def __init__(self) -> None:
        self.context = zmq.Context()
        self.context.linger = 0
        self.socket = self.context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")
        self._admitted: dict[bytes, bytes] = {}

    def new_key(self, domain: bytes) -> str:
        """Make a key, which from now on is the only one for that domain."""
        key = zmq.curve_keypair()[1].decode()
        self.admit(domain, key)
        return key

    def admit(self, domain: bytes, key: str) -> None:
        self._admitted[domain] = z85.decode(channel.public_half(key))

    def guarded(self, kind: int, domain: bytes, key: str) -> zmq.Socket:
        socket = self.context.socket(kind)
        socket.curve_secretkey, socket.curve_server, socket.zap_domain = key.encode(), True, domain
        socket.sndhwm = 0
        socket.backlog = 4096  # All the ranks connect at once.
        return socket

    def answer(self) -> None:
        for version, request, domain, address, _, mechanism, *proof in channel.arrivals(
            self.socket
        ):
            admitted = mechanism == b"CURVE" and proof == [self._admitted.get(domain)]
            if not admitted:
                log.warning("Refused a connection from %s, which lacks the key.", address.decode())
            self.socket.send_multipart(
                [version, request, b"200" if admitted else b"400", *[b""] * 3]
            )


class ClientServer:
    """The socket for clients, on loopback. It drops a slow client's output, and nothing else."""

    def __init__(self, authenticator: Authenticator) -> None:
        self.key = authenticator.new_key(b"clients")
        self.socket = authenticator.guarded(zmq.ROUTER, b"clients", self.key)
        self.socket.router_mandatory = True  # So a send tells us that a client has gone.
        self.port = _bind(self.socket, "127.0.0.1")
        self._sent: dict[str, int] = {}  # Bytes of output, by client,
        self._read: dict[str, int] = {}  # and how many of them it has dealt with.
        self._skipping: dict[str, int] = {}  # The ticket for which it was told so.

    def receive(self) -> Iterator[events.Event]:
        for name, head, *frames in itertools.islice(channel.arrivals(self.socket, False), _BATCH):
            client = name.bytes.decode()
            self._sent.setdefault(client, 0)
            ticket, message = pickle.loads(head)
            if isinstance(message, requests.Heartbeat):
                self._read[client] = message.received
            yield events.FromClient(client, ticket, message, [frame.buffer for frame in frames])

    def send(self, command: events.ToClient) -> list[events.Event]:
        """Gives the event of the client's leaving, if this finds that it has."""
        client, ticket, message = command.client, command.ticket, command.message
        if client not in self._sent:
            return []
        frames = [pickle.dumps((ticket, message)), *command.frames]
        if isinstance(message, requests.Output | requests.Comm):
            if self._sent[client] - self._read.get(client, 0) > MAX_UNREAD_BYTES:
                if not ticket or self._skipping.get(client) == ticket:
                    return []
                self._skipping[client] = ticket
                frames = [pickle.dumps((ticket, requests.Message(_SKIPPED)))]
            else:
                self._sent[client] += sum(map(len, frames))
        try:
            self.socket.send_multipart([client.encode(), *frames], zmq.NOBLOCK, copy=False)
        except zmq.ZMQError as error:
            if error.errno not in (errno.EHOSTUNREACH, errno.EAGAIN):
                raise
            for table in (self._sent, self._read, self._skipping):
                table.pop(client, None)
            return [events.ClientGone(client)]
        return []

    def beat(self) -> list[events.Event]:
        beats = [events.ToClient(client, 0, requests.Heartbeat()) for client in self._sent]
        return [event for beat in beats for event in self.send(beat)]


class HostServer:
    """The sockets for one deployment's agents and ranks, with a key that no other has.

    Each rank is an ipyparallel engine. Its shell and iopub sockets end here, where they speak
    Jupyter's protocol, so no hub or scheduler stands between.
    """

    def __init__(self, authenticator: Authenticator, traits: events.LauncherTraits) -> None:
        self.key = authenticator.new_key(b"hosts")
        self.control, self._shell, self.iopub = sockets = [
            authenticator.guarded(kind, b"hosts", self.key)
            for kind in (zmq.ROUTER, zmq.ROUTER, zmq.SUB)
        ]
        self.control.router_handover = self._shell.router_handover = True
        self.iopub.rcvhwm = _MAX_WAITING
        self.iopub.subscribe(b"")
        try:
            self.port, tasks, output = (_bind(s, traits.listen_on, traits.ports) for s in sockets)
        except StartError:
            self.close()
            raise
        self.engine_ports = tasks, output

    def receive_control(self) -> Iterator[events.Event]:
        _ = self._session  # At an agent's first heartbeat its import costs no time.
        for name, frame in itertools.islice(channel.arrivals(self.control), CONTROL_BATCH):
            yield events.FromHost(name.decode(), pickle.loads(frame))

    def receive_output(self) -> Iterator[events.Event]:
        session, room = self._session, _BATCH_BYTES
        for parts in itertools.islice(channel.arrivals(self.iopub, False), _BATCH):
            message = session.deserialize(session.feed_identities(parts, copy=False)[1], copy=False)
            session.digest_history.clear()  # CurveZMQ rules replays out already.
            kind, content, frames = message["msg_type"], message["content"], message["buffers"]
            engine = message["metadata"].get("engine")
            if kind == MESSAGE_TYPE and "output_of" in content:
                yield events.RankOutput(engine, content["output_of"], bytes(frames[0]))
            elif kind == MESSAGE_TYPE:
                yield events.FromHost(engine, pickle.loads(frames[0]), frames[1:])
            elif kind.startswith("comm_"):
                comm = requests.Comm(engine, kind, content, message["metadata"])
                yield events.FromHost(engine, comm, frames)
            if (room := room - sum(map(len, frames))) < 0:
                return

    def send_control(self, command: events.ToHost) -> None:
        parts = [command.name.encode(), pickle.dumps(command.message), *command.frames]
        self.control.send_multipart(parts, copy=False)

    def send_to_widget(self, command: events.ToWidget) -> None:
        comm = command.comm
        route = {"ident": comm.engine.encode(), "buffers": command.frames}
        self._session.send(self._shell, comm.kind, comm.content, metadata=comm.metadata, **route)

    def close(self) -> None:
        for socket in (self.control, self._shell, self.iopub):
            socket.close()

    @cached_property
    def _session(self) -> Any:
        from jupyter_client.session import Session

        return Session(key=self.key.encode())


def _bind(socket: zmq.Socket, address: str, ports: Sequence[int] = ()) -> int:
    """Bind to the first of `ports` that is free, or to any if there are none."""
    if not ports:
        socket.bind(f"tcp://{address}:*")
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
    for port in ports:
        try:
            socket.bind(f"tcp://{address}:{port}")
        except zmq.ZMQError:
            continue
        return port
    raise StartError(
        f"NBDIST_PORTS={ports[0]}-{ports[-1]} has too few free ports. "
        f"Each cluster needs {LEAST_PORTS}, so give a wider range."
    )
