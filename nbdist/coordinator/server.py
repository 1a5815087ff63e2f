"""The coordinator's process: one loop that feeds the state machine and obeys it."""

import gc
import json
import linecache
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq

from nbdist import __version__, gc_pause, logs
from nbdist.coordinator import events
from nbdist.coordinator.launchers.base import Contact
from nbdist.coordinator.launchers.thread import LauncherThread
from nbdist.coordinator.machine import StateMachine
from nbdist.coordinator.sockets import Authenticator, ClientServer, HostServer
from nbdist.errors import StartError
from nbdist.logs import log
from nbdist.protocol import channel, keeping, registry, requests, results

_BUSY_TICK_MILLISECONDS, _IDLE_TICK_MILLISECONDS = 20, 250
_FAREWELL_MILLISECONDS = 1000
_MAX_SOURCES = 500


def main() -> None:
    config = requests.CoordinatorConfig(**json.loads(sys.stdin.readline()))
    os.set_inheritable(config.lock, False)
    if config.owner is None and os.fork():  # So that it is nobody's child to tidy away.
        os._exit(0)
    logs.start(Path(config.folder, "coordinator.log"))
    log.info("Coordinator of %r, process %d, nbdist %s.", config.name, os.getpid(), __version__)
    gc.freeze()
    try:
        Server(config).serve()
    except BaseException as error:
        _log_error("It cannot go on", error)
        raise
    os._exit(0)  # Whoever stopped it is waiting.


class Server:
    """Turns what arrives into events, and commands into sends. It is the coordinator's thread.

    It decides nothing, and never blocks except in its poll.
    """

    def __init__(self, config: requests.CoordinatorConfig) -> None:
        self._config, self._folder = config, Path(config.folder)
        self._machine = StateMachine(config.name, config.owner is None, time)
        if note := keeping.read_note(self._folder):
            self._machine.cluster.checkpoints.inherit(*note)
        self._posted = channel.Outbox()  # From the launcher's thread, and from signals.
        self._launcher = LauncherThread(self._posted.put)
        self._authenticator = Authenticator()
        self._clients = ClientServer(self._authenticator)
        self._hosts: HostServer | None = None
        self._poller = zmq.Poller()
        self._readers: dict[Any, Callable[[], Iterable[events.Event] | None]] = {}
        self._events: list[events.Event] = []
        self._sources: deque[str] = deque()
        self._exiting = False
        self._watch(self._authenticator.socket, self._authenticator.answer)
        self._watch(self._clients.socket, self._clients.receive)
        self._watch(self._posted.fd, self._posted.take)

    def serve(self) -> None:
        config, clients = self._config, self._clients
        signal.signal(signal.SIGTERM, lambda *_: self._posted.put(events.Terminate()))
        for number in (signal.SIGINT, signal.SIGHUP):  # Not SIG_IGN, which children would inherit.
            signal.signal(number, lambda *_: None)
        public = channel.public_half(clients.key).decode()
        record = registry.Record(config.name, os.getpid(), clients.port, public, config.owner)
        registry.publish(self._folder, record, clients.key)
        beaten = 0.0
        while not self._exiting:
            tick = _BUSY_TICK_MILLISECONDS if self._machine.busy else _IDLE_TICK_MILLISECONDS
            ready = self._poller.poll(0 if self._events else tick)
            if time.monotonic() - beaten >= requests.HEARTBEAT_SECONDS:
                beaten = time.monotonic()
                self._events += clients.beat()
                if config.owner not in (None, os.getppid()):
                    self._events.append(events.Terminate(orphaned=True))
            with gc_pause.paused():  # Reports are many small objects, and hold no cycles.
                self._step(source for source, _ in ready)
        clients.socket.close(_FAREWELL_MILLISECONDS)
        self._authenticator.context.destroy()

    def _step(self, ready: Iterable[Any]) -> None:
        happened, self._events = self._events, []
        for source in ready:
            try:
                for event in self._readers[source]() or ():
                    happened.append(event)
            except Exception as error:  # User code can send anything on a rank's sockets.
                _log_error("A message could not be read", error)
        for command in self._machine.handle(*happened):
            self._obey(command)

    def _obey(self, command: events.Command) -> None:
        match command:
            case events.ToWidget() | events.ToHost() if self._hosts is None:
                pass
            case events.ToWidget() if self._hosts:
                self._hosts.send_to_widget(command)
            case events.ToHost() if self._hosts:
                self._hosts.send_control(command)
            case events.ToClient():
                self._events += self._clients.send(command)
            case events.Log(event):
                log.info("%s: %s (%s)", event.subject, event.change, event.cause)
            case events.RememberSource(file, text):
                self._remember(file, text)
            case events.Launch(traits):
                self._launch(traits)
            case events.Bequeath(memory, nearby, contents):
                keeping.leave_note(self._folder, memory, nearby, contents)
            case events.PrepareResult(ticket, run):
                try:
                    self._events.append(events.ResultPrepared(ticket, results.prepare(run)))
                except OSError as error:
                    self._events.append(events.ResultPrepared(ticket, error))
            case events.NoteResult(run, result):
                log.info("Its state is in %s.", result.folder)
                with suppress(OSError):
                    results.note(run, result)
            case events.Exit(memory):
                if not self._machine.cluster.checkpoints.spared:
                    keeping.free(memory)
                    keeping.free_noted(self._folder)
                registry.withdraw(self._folder)
                os.close(self._config.lock)
                self._exiting = True
            case _:
                assert isinstance(command, events.LauncherCommand)
                self._launcher.put(command)

    def _watch(self, source: Any, read: Callable[[], Iterable[events.Event] | None]) -> None:
        self._poller.register(source, zmq.POLLIN)
        self._readers[source] = read

    def _launch(self, traits: events.LauncherTraits) -> None:
        if (old := self._hosts) is not None:
            for socket in (old.control, old.iopub):
                self._poller.unregister(socket)
                del self._readers[socket]
            old.close()
            self._hosts = None
        try:
            hosts = self._hosts = HostServer(self._authenticator, traits)
        except StartError as error:
            self._events.append(events.LauncherStatus(error=requests.JobError.of(error)))
            return
        self._watch(hosts.control, hosts.receive_control)
        self._watch(hosts.iopub, hosts.receive_output)
        self._events.append(events.Listening(hosts.engine_ports))
        folder, outlast = str(self._folder), traits.orphan_seconds
        self._launcher.put(Contact(hosts.port, hosts.key, folder, outlast, hosts.engine_ports))

    def _remember(self, file: str, text: str) -> None:
        """Keep a cell's source, for a stack from a crash or from a rank that cannot answer."""
        if len(linecache.cache) > len(self._sources):
            linecache.checkcache()  # It holds real files too, which may have been edited.
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        self._sources.append(file)
        if len(self._sources) > _MAX_SOURCES:
            linecache.cache.pop(self._sources.popleft(), None)


def _log_error(what: str, error: BaseException) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    places = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    log.error("%s: %s at %s.", what, type(error).__name__, places)
