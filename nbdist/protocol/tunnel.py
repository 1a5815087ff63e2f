"""Carries a host's connections to the coordinator over the input and output of an ssh session.

ssh's own forwarding would close them all when its session ends, and ZeroMQ then loses whatever was
under way. Here each end keeps a frame until the other has it, so a new session goes on where the
last one stopped. The bytes are CurveZMQ's, which neither end opens.
"""

import asyncio
import itertools
import struct
import time
from asyncio import StreamReader, StreamWriter
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum

REQUEST = "This host cannot reach the notebook, and awaits a tunnel at"  # An agent prints it.
BEAT_SECONDS = 0.5
CHUNK_BYTES = 2**17
_WINDOW = 32  # Chunks of one connection that may be under way.
_GREETING = b"\0nbdist tunnel\0"  # A login script may print before it.
_HEADER = struct.Struct("!BQQII")  # Kind, serial, the last serial received, connection, length.

Connect = Callable[[int], Awaitable[tuple[StreamReader, StreamWriter]]]


class Kind(IntEnum):
    OPEN = 1  # Its one byte says to which of the coordinator's ports.
    DATA = 2
    TAKEN = 3  # A chunk has been passed on, so another may come.
    CLOSE = 4
    BEAT = 5
    END = 6  # No session will follow.


@dataclass
class _Connection:
    """One that is carried. Each has its own window, so one that is not read delays no other."""

    inbox: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)
    room: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_WINDOW))


class Tunnel:
    """One end of a tunnel, owned by one event loop. The coordinator's end is given `connect`."""

    def __init__(self, connect: Connect | None = None) -> None:
        self.heard_at: float | None = None
        self.ended = asyncio.Event()  # By the other end.
        self._connect = connect
        self._session: StreamWriter | None = None
        self._connections: dict[int, _Connection] = {}
        self._numbers = itertools.count()
        self._unconfirmed: deque[bytes] = deque()
        self._sent = self._received = 0  # Serials.
        self._tasks: set[asyncio.Task] = set()

    async def carry(self, reader: StreamReader, writer: StreamWriter) -> None:
        """Use this session in place of any other, until it ends."""
        if self._session is not None:
            self._session.transport.abort()
        self._session = writer
        writer.write(b"".join([_GREETING, *self._unconfirmed]))
        self.beat()
        try:
            await reader.readuntil(_GREETING)
            while not self.ended.is_set():
                header = await reader.readexactly(_HEADER.size)
                kind, serial, confirmed, number, length = _HEADER.unpack(header)
                data = await reader.readexactly(length)
                self.heard_at = time.monotonic()
                while len(self._unconfirmed) > self._sent - confirmed:
                    self._unconfirmed.popleft()
                if serial == self._received + 1:  # Or it has come before, or is a beat.
                    self._received = serial
                    self._obey(Kind(kind), number, data)
        except (OSError, EOFError, asyncio.LimitOverrunError):
            pass
        finally:
            if self._session is writer:
                self._session = None
            writer.close()

    async def accept(self, port: int, reader: StreamReader, writer: StreamWriter) -> None:
        """Carry a connection to the coordinator's port of this index, until either side closes."""
        number = next(self._numbers)
        self._connections[number] = _Connection()
        self._send(Kind.OPEN, number, bytes([port]))
        await self._pump(number, reader, writer)

    def beat(self) -> None:
        """Show that this end lives, and confirm what it has received."""
        self._write(_HEADER.pack(Kind.BEAT, 0, self._received, 0, 0))

    async def end(self) -> None:
        """Tell the other end that it is over, and give that a moment to arrive."""
        self._send(Kind.END)
        deadline = time.monotonic() + 2 * BEAT_SECONDS
        while self._session is not None and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    def _obey(self, kind: Kind, number: int, data: bytes) -> None:
        connection = self._connections.get(number)
        match kind:
            case Kind.OPEN:
                self._connections[number] = _Connection()
                task = asyncio.create_task(self._open(number, data[0]))
                self._tasks.add(task)  # The loop keeps only a weak reference.
                task.add_done_callback(self._tasks.discard)
            case Kind.DATA | Kind.CLOSE if connection:
                connection.inbox.put_nowait(data)
            case Kind.TAKEN if connection:
                connection.room.release()
            case Kind.END:
                self.ended.set()

    async def _open(self, number: int, port: int) -> None:
        assert self._connect is not None
        try:
            reader, writer = await self._connect(port)
        except OSError:
            self._forget(number)
        else:
            await self._pump(number, reader, writer)

    async def _pump(self, number: int, reader: StreamReader, writer: StreamWriter) -> None:
        connection = self._connections[number]

        async def deliver() -> None:
            with suppress(OSError):
                while data := await connection.inbox.get():
                    writer.write(data)
                    await writer.drain()
                    self._send(Kind.TAKEN, number)
            writer.close()
            connection.room.release()

        delivery = asyncio.create_task(deliver())
        try:
            while await connection.room.acquire() and (data := await reader.read(CHUNK_BYTES)):
                if delivery.done():
                    break
                self._send(Kind.DATA, number, data)
                if self._session is not None:
                    with suppress(OSError):  # So connections take turns on a slow link.
                        await self._session.drain()
        except OSError:
            pass
        finally:
            delivery.cancel()
            if not writer.is_closing():
                writer.transport.abort()
            self._forget(number)

    def _forget(self, number: int) -> None:
        del self._connections[number]
        self._send(Kind.CLOSE, number)

    def _send(self, kind: Kind, number: int = 0, data: bytes = b"") -> None:
        self._sent += 1
        frame = _HEADER.pack(kind, self._sent, self._received, number, len(data)) + data
        self._unconfirmed.append(frame)
        self._write(frame)

    def _write(self, frame: bytes) -> None:
        if self._session is not None and not self._session.is_closing():
            self._session.write(frame)
