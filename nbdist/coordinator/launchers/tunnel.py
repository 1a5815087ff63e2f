"""The coordinator's end of one host's tunnel, which logs in again whenever its session is lost.

It is a process of its own. So it keeps the host's ranks alive while the coordinator is suspended,
and ends them if the coordinator is killed.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from nbdist.protocol.tunnel import BEAT_SECONDS, CHUNK_BYTES, Tunnel

STOP_SIGNAL = signal.SIGINT  # Not SIGTERM: a last snapshot, after one to every process, needs us.
# Runs on the host, and joins the session to the agent. It passes through any login shell.
BRIDGE = (
    "import sys; del sys.path[0]; import os, socket, threading; "
    "s = socket.socket(socket.AF_UNIX); s.connect(chr(0) + sys.argv[1]); "
    f'up = lambda: [any(map(s.sendall, iter(lambda: os.read(0, {CHUNK_BYTES}), b""))), '
    "s.shutdown(2)]; threading.Thread(target=up, daemon=True).start(); "
    f'out = open(1, "wb"); any(not out.write(d) or out.flush() for d in '
    f'iter(lambda: s.recv({CHUNK_BYTES}), b""))'
)
_LOGIN_SECONDS = 30.0
_SILENCE_SECONDS = 4.0  # There is then time to log in again before the host counts as lost.
_MAX_PAUSE_SECONDS = 15.0
_SSH_FAILED = 255


@dataclass(frozen=True)
class TunnelConfig:
    """Given to the process on its standard input."""

    command: Sequence[str]  # The ssh that runs BRIDGE.
    address: str
    ports: Sequence[int]
    parent: int
    orphan_seconds: float


class CoordinatorEnd:
    def __init__(self, config: TunnelConfig) -> None:
        self._config = config
        self._tunnel = Tunnel(
            lambda port: asyncio.open_connection(
                config.address, config.ports[port], limit=CHUNK_BYTES
            )
        )

    async def serve(self) -> int:
        """Give an exit code when the coordinator or the host is done, or the first login fails."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(STOP_SIGNAL, stop.set)
        loop.add_signal_handler(signal.SIGTERM, lambda: None)
        sessions, stopping = loop.create_task(self._keep_session()), loop.create_task(stop.wait())
        while not stop.is_set() and os.getppid() == self._config.parent:
            await asyncio.wait(
                [sessions, stopping], timeout=BEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if sessions.done():
                return sessions.result()
            self._tunnel.beat()
        await self._tunnel.end()
        return 0

    async def _keep_session(self) -> int:
        tunnel, failures = self._tunnel, 0
        ssh, *arguments = self._config.command
        while True:
            before = tunnel.heard_at
            # A ControlMaster may have lost its connection too, or may be the only way in.
            alone = ["-oControlPath=none"] if before and failures % 2 == 0 else []
            code = await self._session([ssh, *alone, *arguments])
            if tunnel.ended.is_set():
                return 0
            failures = failures + 1 if tunnel.heard_at == before else 0
            agent_has_gone = failures and 0 <= code < _SSH_FAILED
            if tunnel.heard_at is None or agent_has_gone:
                return code or 1
            if time.monotonic() - tunnel.heard_at > self._config.orphan_seconds:
                return 1
            await asyncio.sleep(min(failures / 2, _MAX_PAUSE_SECONDS))

    async def _session(self, command: Sequence[str]) -> int:
        """Carry the tunnel over one ssh, until that ends or falls silent. Gives its exit code."""
        tunnel, (ours, theirs) = self._tunnel, socket.socketpair()
        before, deadline = tunnel.heard_at, time.monotonic() + _LOGIN_SECONDS
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=CHUNK_BYTES)
        with theirs:  # asyncio's own subprocesses can hang when they are cancelled.
            ssh = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno())
        carrying = asyncio.create_task(tunnel.carry(reader, writer))
        try:
            while not carrying.done() and time.monotonic() < deadline:
                await asyncio.wait([carrying], timeout=BEAT_SECONDS)
                if tunnel.heard_at and tunnel.heard_at != before:
                    deadline = tunnel.heard_at + _SILENCE_SECONDS
            with suppress(subprocess.TimeoutExpired):
                return ssh.wait(BEAT_SECONDS if carrying.done() else 0)
            return _SSH_FAILED
        finally:
            carrying.cancel()
            writer.transport.abort()
            ssh.terminate()  # So it ends its jump host's ssh too.
            with suppress(subprocess.TimeoutExpired):
                ssh.wait(BEAT_SECONDS)
            ssh.kill()
            ssh.wait()


def main() -> None:
    config = TunnelConfig(**json.loads(sys.stdin.readline()))
    sys.exit(asyncio.run(CoordinatorEnd(config).serve()))
