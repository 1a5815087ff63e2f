"""A host's supervisor: it relays between the notebook and the fork server, and is the lifeline.

It stays small and never imports torch, so it can always notice that the notebook has gone.
"""

import json
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nbdist.host import controller, forkserver, network, processes
from nbdist.messages.control import (
    ORPHAN_SECONDS,
    AgentConfig,
    ControllerExited,
    Heartbeat,
    HostFailed,
    Shutdown,
)

_BEAT_SECONDS = 1.0


def main() -> None:
    """Reads its configuration from the file named by its argument, or from standard input."""
    text = Path(sys.argv[1]).read_text() if sys.argv[1:] else sys.stdin.readline()
    config = AgentConfig(**json.loads(text))
    os.environ.update(config.env)
    processes.adopt_orphans()
    folder = Path(tempfile.mkdtemp(prefix="nbdist-"))
    try:
        Agent(config, folder).serve()
    finally:
        processes.end_descendants()
        shutil.rmtree(folder, ignore_errors=True)


class Agent:
    def __init__(self, config: AgentConfig, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._url = network.reachable(config.urls)
        self._pipes: dict[str, Connection] = {}
        self._children: dict[int, str] = {}
        self._signals = processes.watch_signals(
            signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT
        )
        # Both are forked before this process has a ZeroMQ context, and so any thread.
        if config.forks_ranks:
            self._fork("forkserver", lambda pipe: forkserver.serve(pipe, config, self._url, folder))
        if config.controller_ip:
            self._fork("controller", lambda pipe: controller.serve(pipe, config, folder))

    def serve(self) -> None:
        import zmq

        from nbdist import link

        socket = link.connect(self._url, self._config.key, self._config.name)
        poller = zmq.Poller()
        pipes = {pipe.fileno(): pipe for pipe in self._pipes.values()}
        for source in (socket, self._signals, *pipes):
            poller.register(source, zmq.POLLIN)
        heard, beaten = time.monotonic(), 0.0
        while not self._orphaned(heard):
            if time.monotonic() - beaten >= _BEAT_SECONDS:
                beaten = time.monotonic()
                link.send(socket, Heartbeat())
            ready = dict(poller.poll(_BEAT_SECONDS * 500))
            for (frame,) in link.arrivals(socket):
                heard, message = time.monotonic(), pickle.loads(frame)
                if isinstance(message, Shutdown):
                    return
                if not isinstance(message, Heartbeat):
                    self._tell_forkserver(message)
            for fd in pipes.keys() & ready.keys():
                try:
                    link.send(socket, pipes[fd].recv())
                except (EOFError, OSError):
                    poller.unregister(fd)
            if self._signals in ready:
                if set(os.read(self._signals, 1024)) - {signal.SIGCHLD, signal.SIGINT}:
                    return
                for pid, code in processes.reap().items():
                    if name := self._children.pop(pid, None):
                        link.send(socket, self._obituary(name, code))

    def _orphaned(self, heard: float) -> bool:
        if self._config.parent is not None:
            return os.getppid() != self._config.parent
        return time.monotonic() - heard > ORPHAN_SECONDS

    def _tell_forkserver(self, message: Any) -> None:
        try:
            self._pipes["forkserver"].send(message)
        except OSError:
            return  # It has ended, which SIGCHLD reports.

    def _obituary(self, name: str, code: int) -> ControllerExited | HostFailed:
        log = processes.tail(self._folder / f"{name}.log") or f"It ended with code {code}."
        return ControllerExited(log) if name == "controller" else HostFailed(log)

    def _fork(self, name: str, serve: Any) -> None:
        ours, theirs = Pipe()
        self._pipes[name] = ours

        def run() -> None:
            for pipe in self._pipes.values():  # Or the child would not see this process end.
                pipe.close()
            serve(theirs)

        self._children[processes.fork(run, self._folder / f"{name}.log")] = name
        theirs.close()
