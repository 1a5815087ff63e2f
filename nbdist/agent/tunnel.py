"""A host's end of the tunnel, for an agent that cannot connect to its coordinator."""

import asyncio
import secrets
import select
import socket
import threading
import time
from functools import partial

from nbdist import interfaces
from nbdist.logs import log
from nbdist.protocol import keeping
from nbdist.protocol.options import LEAST_PORTS
from nbdist.protocol.tunnel import BEAT_SECONDS, CHUNK_BYTES, REQUEST, Tunnel

_FIRST_SECONDS = 60.0
_LAST_SECONDS = 2.0


class HostEnd:
    """Stands in for the coordinator's ports on loopback, on a thread of its own.

    The ports close when the coordinator has ended, or has been out of reach for `orphan_seconds`.
    To the agent that is a coordinator which has gone.
    """

    def __init__(self, orphan_seconds: float) -> None:
        """Ask the launcher for a tunnel, and wait for it."""
        self._orphan_seconds = orphan_seconds
        self._tunnel = Tunnel()
        self._closing = threading.Event()
        self._listeners = [
            socket.create_server((interfaces.LOOPBACK, 0)) for _ in range(LEAST_PORTS)
        ]
        control, tasks, output = (listener.getsockname()[1] for listener in self._listeners)
        self.url, self.engine_ports = f"tcp://{interfaces.LOOPBACK}:{control}", (tasks, output)
        name, self._door = f"nbdist-tunnel-{secrets.token_hex(8)}", socket.socket(socket.AF_UNIX)
        self._door.bind(f"\0{name}")
        self._door.listen()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve()], name="nbdist-tunnel", daemon=True
        )
        self._thread.start()
        print(f"\n{REQUEST} {name}.", flush=True)
        launcher, deadline = select.poll(), time.monotonic() + _FIRST_SECONDS
        launcher.register(1, 0)  # It reports only that ssh has gone.
        while self._tunnel.heard_at is None:
            if launcher.poll(10) or time.monotonic() > deadline:
                self.close()
                raise SystemExit("No tunnel came.")

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_LAST_SECONDS)

    async def _serve(self) -> None:
        tunnel = self._tunnel
        servers = [await asyncio.start_unix_server(self._admit, sock=self._door, limit=CHUNK_BYTES)]
        for port, listener in enumerate(self._listeners):
            accept = partial(tunnel.accept, port)
            servers.append(await asyncio.start_server(accept, sock=listener, limit=CHUNK_BYTES))
        while not tunnel.ended.is_set():
            if await asyncio.to_thread(self._closing.wait, BEAT_SECONDS):
                await tunnel.end()
                break
            if tunnel.heard_at and time.monotonic() - tunnel.heard_at > self._orphan_seconds:
                break
            tunnel.beat()
        for server in servers:
            server.close()

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if keeping.is_ours(writer.get_extra_info("socket")):
            log.info("An ssh session has come for the tunnel.")
            await self._tunnel.carry(reader, writer)
        writer.close()
