"""The processes behind a cluster: starting them, replacing them, and ending them."""

import itertools
import os
import site
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbdist import ranksets
from nbdist.client.interrupt_guard import InterruptGuard, plain
from nbdist.client.observer import Observer
from nbdist.coordinator import launchers, placement
from nbdist.coordinator.launchers import addresses, local, remote
from nbdist.coordinator.monitor import Inbox, Member, Monitor
from nbdist.coordinator.switchboard import Switchboard
from nbdist.errors import StartError
from nbdist.protocol import control, tasks
from nbdist.protocol.options import Options
from nbdist.protocol.reports import Report

if TYPE_CHECKING:
    from nbdist.coordinator.ipyparallel_internals import EngineClient

_PING_SECONDS = 0.01


class Fleet:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.generation = 0
        self.aborted = False  # This generation. The ranks may not have heard yet.
        self.launcher = launchers.for_options(options)
        self.monitor = Monitor(self.launcher.name_of)
        self.on_comm: Callable[[str, dict[str, Any]], None] = lambda engine, message: None
        self.client: EngineClient | None = None
        self.switchboard = Switchboard(
            self.launcher.listen_on,
            self.monitor.receive,
            addresses.for_link(options.ports, self.launcher.listen_on),
            None if options.launcher == "local" else self._call_roll,
        )
        self._troubles = 0
        self._tasks = itertools.count(1)
        self._surroundings = _surroundings()
        self._told: dict[str, tuple[str | None, list[str]]] = {}

    @property
    def members(self) -> list[Member]:
        return self.monitor.members

    def failure(self) -> str | None:
        """Why nothing more can be run, if that is so."""
        monitor, launcher = self.monitor, self.launcher
        if self.options.launcher == "local":
            return monitor.broken or launcher.failure()
        broken = monitor.broken
        if self._troubles != monitor.troubles:
            self._troubles = monitor.troubles
            launcher.inquire()
        if failure := launcher.failure():  # It knows the cause, where the monitor saw effects.
            monitor.lose_everyone(failure)
        return failure or broken

    def deaths(self) -> dict[int, control.Exited]:
        """Those that the user has yet to hear of, with the launcher's account if it has one."""
        if any(member.exit for member in self.members):
            self.failure()
            return {m.rank: m.exit for m in self.members if m.exit and not m.mourned}
        return {}

    def cannot_replace(self) -> str | None:
        """Why a dead rank would stay dead."""
        if not self.launcher.can_replace:
            return f"The {self.options.launcher} launcher cannot replace a single rank."
        if self.monitor.lost:
            return (
                "A lost host's ranks cannot be replaced. They carry on if it answers within "
                f"{self.options.orphan_seconds} s of going silent, and else end by themselves."
            )
        return None

    def same_hosts(self, options: Options) -> bool:
        """Whether the agents that run now have what these options would be given."""
        if options.launcher == self.options.launcher == "local":
            return options.env == self.options.env
        return replace(options, backend="auto") == replace(self.options, backend="auto")

    def suits(self, options: Options) -> bool:
        """Whether ranks forked from what runs now would be as good as a cold start's."""
        return (
            self.cannot_replace() is None
            and self.failure() is None
            and self.same_hosts(options)
            and _surroundings() == self._surroundings
        )

    def launch(self, stop: InterruptGuard, observer: Observer) -> None:
        monitor = self.monitor
        self.launcher.launch(self.switchboard.port, self.switchboard.key)
        observer.notice("Starting the controller…")
        from nbdist.coordinator.ipyparallel_internals import EngineClient  # While the agent starts.

        self._until(lambda: monitor.controller, "starting the controller", stop, observer)
        assert monitor.controller is not None
        self.client = EngineClient(
            monitor.controller.client, monitor.receive, lambda *comm: self.on_comm(*comm)
        )
        launcher = self.launcher
        self._until(lambda: launcher.offers(monitor.hosts), launcher.progress, stop, observer)
        if self.options.launcher != "local":
            remote.check_torch([offer.host for offer in launcher.offers(monitor.hosts) or ()])

    def place(self, options: Options) -> list[placement.Place]:
        offers = self.launcher.offers(self.monitor.hosts)
        assert offers is not None
        return placement.place(offers, options)

    def spawn(
        self, places: Sequence[placement.Place], stop: InterruptGuard, observer: Observer
    ) -> None:
        """Give each place a new process. Returns when all take tasks, or one has ended."""
        assert self.client is not None and self.monitor.controller is not None
        fresh = {
            p.rank: Member(p, f"rank{p.rank}-{uuid.uuid4().hex}", Report(p.rank)) for p in places
        }
        for old in self.members:
            if old.rank in fresh:
                self._retire(old)
        self.monitor.seat(list(({m.rank: m for m in self.members} | fresh).values()))
        for member in fresh.values():
            place = member.place
            order = control.Spawn(
                member.engine,
                place.rank,
                len(self.members),
                place.local_rank,
                place.device,
                self.options.backend,
                place.threads,
                place.env,
                self.monitor.controller.engine,
                self.launcher.beside_notebook(place.agent),
            )
            self.switchboard.send(place.agent, order)
        self.connect(stop, observer)

    def connect(self, stop: InterruptGuard, observer: Observer) -> None:
        first: dict[str, float] = {}
        due: dict[str, float] = {}

        def connected() -> bool:
            assert self.client is not None
            waiting, now = [m for m in self.members if not m.connected], time.monotonic()
            # ZeroMQ drops what is sent before a route is complete, and says nothing when it is.
            for engine in (m.engine for m in waiting if m.pid and due.get(m.engine, 0) <= now):
                # Ever more rarely: at a fixed rate, answers pile up faster than they are read.
                due[engine] = now + max(_PING_SECONDS, (now - first.setdefault(engine, now)) / 4)
                self.client.submit([engine], tasks.Ping())
            return not waiting or any(member.exit for member in waiting)

        def stage() -> str:
            ready = sum(member.connected for member in self.members)
            return f"starting the ranks ({ready} of {len(self.members)} ready)"

        self._until(connected, stage, stop, observer)

    def kill(self, ranks: Iterable[int], stop: InterruptGuard, observer: Observer) -> None:
        doomed = [self.members[rank] for rank in ranks]
        for member in doomed:
            self.switchboard.send(member.place.agent, control.Kill(member.engine))
        self._until(lambda: all(m.exit for m in doomed), "ending the old ranks", stop, observer)

    def clear(self, stop: InterruptGuard, observer: Observer) -> None:
        self.kill(range(len(self.members)), stop, observer)
        for member in self.members:
            self._retire(member)
        self.monitor.seat([])
        self.switchboard.empty_store()
        self.generation = 0

    def submit(
        self, work: dict[int, Any], frames: Sequence[Any] = (), observer: Observer | None = None
    ) -> Inbox:
        assert self.client is not None
        inbox = self.monitor.inbox = Inbox(next(self._tasks))
        if observer is not None:
            self.monitor.observe(inbox.task, observer)
        directory, path = _directory(), [str(entry) for entry in sys.path]
        if self.options.launcher != "local":  # Another Python has its own library and packages.
            installed = (sys.prefix, sys.base_prefix, site.getuserbase())
            path = [e for e in path if not e.startswith(tuple(f"{p}/lib" for p in installed))]
        for rank, own in work.items():
            member = self.members[rank]
            member.submitted = inbox.task
            # Only changes, so that a rank's own `cd` lasts until the notebook makes one.
            told_directory, told_path = self._told.get(member.engine, (None, []))
            self._told[member.engine] = directory, path
            task = tasks.Task(
                inbox.task,
                own,
                None if directory == told_directory else directory,
                None if path == told_path else path,
            )
            self.client.submit([member.engine], task, frames)
        return inbox

    def abort(self) -> None:
        self.aborted = True
        self.tell(control.Abort(self.generation))

    def tell(self, message: Any, ranks: Iterable[int] | None = None) -> None:
        for rank in range(len(self.members)) if ranks is None else ranks:
            self.switchboard.send(self.members[rank].engine, message)

    def close(self) -> None:
        agents = list(self.monitor.agents_heard_at)
        for agent in agents:
            self.switchboard.send(agent, control.Shutdown())
        self.launcher.told = set(agents) - set(self.monitor.lost)
        self.launcher.all_told = bool(remote.tasks(self.monitor.hosts)) and not self.monitor.lost
        try:
            self.launcher.stop()
        finally:
            client, self.client = self.client, None
            if client is not None:
                client.shut()
            self.switchboard.close()

    def _call_roll(self) -> None:
        beside = self.launcher.beside_notebook
        self.monitor.call_roll(lambda agent: agent == local.AGENT or beside(agent))

    def _retire(self, member: Member) -> None:
        self._told.pop(member.engine, None)
        if self.client is not None:
            self.client.unregister(member.engine)

    def _until(
        self,
        done: Callable[[], object],
        stage: str | Callable[[], str],
        stop: InterruptGuard,
        observer: Observer,
    ) -> None:
        while not done():
            text = stage if isinstance(stage, str) else stage()
            if failure := self.failure() or next(iter(list(self.monitor.lost.values())), None):
                raise StartError(f"The ranks could not be started. {failure}")
            if stop.newly_pressed():
                late = [member.rank for member in self.members if not member.connected]
                who = f": {ranksets.named(late, 'was', 'were')} not ready yet" if late else ""
                raise plain(KeyboardInterrupt(f"Stopped while {text}{who}."))
            observer.notice(f"{text[0].upper()}{text[1:]}…")
            observer.tick()
            self.monitor.wait(_PING_SECONDS)


def _directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _surroundings() -> object:
    """Changes when the environment does, or when a package is installed or removed."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    changed = [os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)]
    return dict(os.environ), changed
