"""A host's supervisor: it relays between the notebook and the fork server, and is the lifeline.

It stays small and never imports torch, so it can always notice that the notebook has gone.
"""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nbdist.agent import controller, folders, forkserver, identity, network, processes
from nbdist.protocol.control import (
    CONFIG_VARIABLE,
    AgentConfig,
    ControllerExited,
    Heartbeat,
    HostFailed,
    LaunchedTask,
    Leaving,
    Shutdown,
)

_BEAT_SECONDS = 1.0
_PARTING_SECONDS = 30


def main() -> None:
    """Reads its configuration from CONFIG_VARIABLE, or from standard input."""
    text = os.environ.pop(CONFIG_VARIABLE, None) or sys.stdin.readline()
    config = AgentConfig(**json.loads(text))
    if task := identity.identify(config.launcher):
        config = replace(config, name=f"{config.name}{task.rank}")
    if config.parent is None:
        config = replace(config, urls=network.reachable(config.urls))
    identity.forget_other_launchers(config)
    processes.adopt_orphans()
    folder = folders.make()
    try:
        Agent(config, task, folder).serve()
    finally:
        processes.end_descendants()
        folders.remove(folder)


class Agent:
    def __init__(self, config: AgentConfig, task: LaunchedTask | None, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._pipes: dict[str, Connection] = {}
        self._children: dict[int, str] = {}
        self._signals = processes.watch_signals(
            signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT
        )
        # Both are forked before this process has a ZeroMQ context, and so any thread.
        if config.forks_ranks:
            self._fork("forkserver", lambda pipe: forkserver.serve(pipe, config, task, folder))
        if config.controller_ip:
            self._fork("controller", lambda pipe: controller.serve(pipe, config, folder))

    def serve(self) -> None:
        import zmq

        from nbdist.agent.lifeline import Lifeline
        from nbdist.protocol import channel

        url = self._config.urls[0]
        lifeline = Lifeline(self._config, url)
        socket = channel.connect(url, self._config.key, self._config.name)
        lifeline.watch(socket)
        poller = zmq.Poller()
        pipes = {pipe.fileno(): pipe for pipe in self._pipes.values()}
        for source in (socket, self._signals, *pipes):
            poller.register(source, zmq.POLLIN)
        beaten = 0.0
        while not lifeline.is_cut():
            if time.monotonic() - beaten >= _BEAT_SECONDS:
                beaten = time.monotonic()
                channel.send(socket, Heartbeat())
            ready = dict(poller.poll(int(_BEAT_SECONDS * 500)))
            for (frame,) in channel.arrivals(socket):
                lifeline.heard()
                message = pickle.loads(frame)
                if isinstance(message, Shutdown):
                    return
                if not isinstance(message, Heartbeat):
                    self._tell_forkserver(message)
            for fd in pipes.keys() & ready.keys():
                try:
                    channel.send(socket, pipes[fd].recv())
                except (EOFError, OSError):
                    poller.unregister(fd)
            if self._signals in ready:
                if set(os.read(self._signals, 1024)) - {signal.SIGCHLD, signal.SIGINT}:
                    if self._config.parent is None:
                        channel.send(socket, Leaving())
                        socket.context.destroy()  # Waits until that is sent.
                    return
                for pid, code in processes.reap().items():
                    if name := self._children.pop(pid, None):
                        channel.send(socket, self._obituary(name, code))
        self._tidy_for_notebook()

    def _tidy_for_notebook(self) -> None:
        if self._config.parting:
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(self._config.parting, timeout=_PARTING_SECONDS)
        for folder in self._config.leftovers:
            shutil.rmtree(folder, ignore_errors=True)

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
