"""A host's supervisor: it relays between the coordinator and the fork server, and is the lifeline.

It stays small and never imports torch, so it can always notice that the coordinator has gone.
"""

import json
import os
import pickle
import platform
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nbdist import logs
from nbdist.agent import folders, forkserver, identity, network, processes, syncing
from nbdist.agent.lease import Lease
from nbdist.logs import log
from nbdist.protocol.control import (
    CONFIG_VARIABLE,
    GRACE_SECONDS,
    REACH_SECONDS,
    AgentConfig,
    Ask,
    GetReach,
    Heartbeat,
    HostFailed,
    LaunchedTask,
    Leave,
    Leaving,
    Reply,
    Shutdown,
    Signalled,
    Spawn,
)
from nbdist.protocol.syncing import Write

_BEAT_SECONDS = 1.0
_PARTING_SECONDS = 30
_DIRECT_SECONDS = 0.9  # After that a host that ssh reaches takes a tunnel.
_UNREACHABLE = (
    "{} cannot reach {} at {}. Name an interface that it can reach with --env "
    "NBDIST_INTERFACE=NAME, or ports that the firewall leaves open with --env "
    "NBDIST_PORTS=FIRST-LAST."
)


def main() -> None:
    """Reads its configuration from CONFIG_VARIABLE, or from standard input."""
    text = os.environ.pop(CONFIG_VARIABLE, None) or sys.stdin.readline()
    config = AgentConfig(**json.loads(text))
    if task := identity.identify(config.launcher):
        config = replace(config, name=f"{config.name}{task.rank}")
    identity.forget_other_launchers(config)
    processes.adopt_orphans()
    folder = folders.make()
    config = replace(config, logs=str(folders.for_logs(config.logs, folder)))
    logs.start(Path(str(config.logs), f"agent-{config.name}.log"))
    with ExitStack() as last:  # A tunnel's end tells the launcher that all else has ended.
        try:
            agent = Agent(config, task, folder)
            agent.serve(agent.find_coordinator(last))
        finally:
            processes.end_descendants()
            log.info("All that it started has ended.")
            folders.remove(folder)


class Agent:
    """One host's loop, on the process's main thread. It returns when the ranks must end."""

    def __init__(self, config: AgentConfig, task: LaunchedTask | None, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._lease = Lease()
        self._forkserver: int | None = None
        self._pipe: Connection | None = None
        self._follower = None if config.follower is None else Connection(config.follower)
        self._tunnel_ports: tuple[int, int] | None = None  # For tasks and output.
        self._has_ranks = False
        self._ends_at = float("inf")  # Once it has been signalled.
        self._signals = processes.watch_signals(
            signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT
        )
        # It is forked before this process has a ZeroMQ context, and so any thread.
        if config.forks_ranks:
            ours, theirs = Pipe()

            def run() -> None:
                ours.close()  # Or the child would not see this process end.
                if self._follower is not None:
                    self._follower.close()
                forkserver.serve(theirs, config, task, folder)

            self._pipe, self._forkserver = ours, processes.fork(run, folder / "forkserver.out")
            theirs.close()

    def find_coordinator(self, last: ExitStack) -> str:
        """Give the address at which this host reaches it, and tell the fork server."""
        from nbdist.agent.lifeline import is_coordinator

        config, urls = self._config, self._config.urls
        if config.launcher == "ssh":
            answering = network.reachable(urls, _DIRECT_SECONDS)
            urls = [url for url in answering if is_coordinator(url, config.key)]
        elif config.parent is None and not (urls := network.reachable(urls)):
            whom = "the leading node" if config.follower else "the notebook"
            raise SystemExit(_UNREACHABLE.format(platform.node(), whom, ", ".join(config.urls)))
        if urls:
            url = urls[0]
        else:
            from nbdist.agent.tunnel import HostEnd

            tunnel = HostEnd(config.orphan_seconds)
            last.callback(tunnel.close)
            url, self._tunnel_ports = tunnel.url, tunnel.engine_ports
        log.info("Process %d, for the coordinator at %s.", os.getpid(), url)
        self._tell_forkserver((url, urls))
        return url

    def serve(self, url: str) -> None:
        import zmq

        from nbdist.agent.lifeline import Lifeline
        from nbdist.protocol import channel

        lifeline = Lifeline(self._config, url)
        socket = lifeline.connect()
        poller = zmq.Poller()
        pipes = {self._pipe.fileno(): self._pipe} if self._pipe else {}
        follower = [self._follower.fileno()] if self._follower else []
        for source in (socket, self._signals, *pipes, *follower):
            poller.register(source, zmq.POLLIN)
        beaten = 0.0
        while not lifeline.is_cut():
            if time.monotonic() - beaten >= _BEAT_SECONDS:
                beaten = time.monotonic()
                channel.send(socket, Heartbeat())
                self._lease.hold()
            ready = dict(poller.poll(int(_BEAT_SECONDS * 500)))
            for (frame,) in channel.arrivals(socket):
                lifeline.heard()
                message = pickle.loads(frame)
                if isinstance(message, Shutdown):
                    log.info("Told to shut down.")
                    if not message.keep_snapshots:
                        self._lease.free()
                    return
                if isinstance(message, Spawn):
                    self._has_ranks = True
                    self._lease.hold(message.memory)
                    message = replace(message, ports=self._tunnel_ports or message.ports)
                if isinstance(message, Write):
                    channel.send(
                        socket, Reply(message.ticket, syncing.write(self._folder, message))
                    )
                elif isinstance(message, Ask) and isinstance(message.question, GetReach):
                    reached = network.answers(message.question.url, REACH_SECONDS)
                    channel.send(socket, Reply(message.ticket, reached))
                elif isinstance(message, Leave):
                    self._ends_at = 0
                elif not isinstance(message, Heartbeat):
                    self._tell_forkserver(message)
            for fd in pipes.keys() & ready.keys():
                try:
                    if isinstance(news := pipes[fd].recv(), Signalled):
                        self._begin_grace()
                    channel.send(socket, news)
                except (EOFError, OSError):
                    poller.unregister(fd)
            if self._follower and ready.keys() & follower:
                number = self._follower_says()
                if number is not None and self._has_ranks:
                    channel.send(socket, Signalled(number))
                    if number != signal.SIGINT:  # That stops the job, and the leader then ends us.
                        self._begin_grace()
                else:
                    self._ends_at = 0
            if self._signals in ready:
                numbers = os.read(self._signals, 1024)
                if signal.SIGHUP in numbers or (signal.SIGTERM in numbers and not self._has_ranks):
                    self._ends_at = 0
                elif signal.SIGTERM in numbers:
                    self._begin_grace()
                    channel.send(socket, Signalled())
                if (code := processes.reap().get(self._forkserver or 0)) is not None:
                    log.error("The fork server has ended with code %d.", code)
                    said = processes.tail(self._folder / "forkserver.out")
                    channel.send(socket, HostFailed(said or f"It ended with code {code}."))
            if time.monotonic() > self._ends_at:
                log.info("Signalled to end.")
                # No later agent would look here.
                if self._config.launcher in ("slurm", "mpi", "nodes"):
                    self._lease.free()
                if self._config.parent is None:
                    channel.send(socket, Leaving())
                    socket.context.destroy()  # Waits until that is sent.
                return
        log.warning("The coordinator has gone.")
        if self._follower is not None:  # A command leaves no process behind.
            self._lease.free()
        self._tidy_for_coordinator()

    def _follower_says(self) -> int | None:
        """Give a signal that this node's command passes on, or None if that has gone."""
        with suppress(EOFError, OSError):
            return self._follower.recv() if self._follower else None
        return None

    def _begin_grace(self) -> None:
        self._ends_at = min(self._ends_at, time.monotonic() + GRACE_SECONDS)

    def _tidy_for_coordinator(self) -> None:
        if self._config.parting:
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(self._config.parting, timeout=_PARTING_SECONDS)
        for folder in self._config.leftovers:
            shutil.rmtree(folder, ignore_errors=True)

    def _tell_forkserver(self, message: Any) -> None:
        if self._pipe is not None:
            with suppress(OSError):  # It has ended, which SIGCHLD reports.
                self._pipe.send(message)
