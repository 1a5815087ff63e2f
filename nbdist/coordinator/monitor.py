"""The latest word from every process. Other threads write it, and it never blocks them."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbdist.client.observer import Observer
from nbdist.coordinator.placement import Place
from nbdist.protocol import control, tasks
from nbdist.protocol.reports import Report

LOST_SECONDS = 10
_SILENCE_SECONDS = 2.0
_UNKNOWN_CODE = 255
_CELLS_KEPT_FOR_LATE_OUTPUT = 20


@dataclass
class Member:
    """The process that holds a rank. A replacement is a new Member."""

    place: Place
    engine: str
    report: Report
    pid: int | None = None
    connected: bool = False
    formed: tasks.Configured | None = None
    exit: control.Exited | None = None
    submitted: int = 0
    mourned: bool = False  # The user knows that it has gone and cannot be replaced.
    heard_at: float = field(default_factory=time.monotonic)

    @property
    def rank(self) -> int:
        return self.place.rank

    @property
    def busy(self) -> bool:
        if self.exit is not None or not self.submitted:  # A new one may not have reported yet.
            return False
        return self.report.task < self.submitted or not self.report.ending

    @property
    def silence(self) -> float:
        return time.monotonic() - self.heard_at

    @property
    def responsive(self) -> bool:
        return self.silence < _SILENCE_SECONDS


@dataclass
class Inbox:
    """What has come of one task."""

    task: int
    finished: dict[int, tasks.Finished] = field(default_factory=dict)
    frames: dict[int, list[Any]] = field(default_factory=dict)
    prompts: deque[tuple[int, tasks.Prompt]] = field(default_factory=deque)


class Monitor:
    def __init__(self, name_of: Callable[[str], str | None] = lambda agent: None) -> None:
        """`name_of` gives the user's name for an agent's host."""
        self.members: list[Member] = []
        self.hosts: dict[str, control.HostReady] = {}
        self.agents_heard_at: dict[str, float] = {}
        self.controller: control.ControllerReady | None = None
        self.broken: str | None = None
        self.lost: dict[str, str] = {}  # What became of each agent that is gone, or seems so.
        self.troubles = 0  # Counts ends of processes and losses of hosts.
        self.inbox: Inbox | None = None
        self.changed = threading.Event()
        self._by_engine: dict[str, Member] = {}
        self._observers: dict[int, Observer] = {}
        self._name_of = name_of
        self._called_at = time.monotonic()
        self._silent: set[str] = set()
        self._over = False

    def seat(self, members: list[Member]) -> None:
        self.members = members
        self._by_engine = {member.engine: member for member in members}

    def observe(self, task: int, observer: Observer) -> None:
        recent = list(self._observers.items())[-_CELLS_KEPT_FOR_LATE_OUTPUT:]
        self._observers = dict(recent) | {task: observer}

    def wait(self, seconds: float) -> None:
        self.changed.wait(seconds)
        self.changed.clear()

    def call_roll(self, spared: Callable[[str], bool]) -> None:
        """Give up on the hosts that have long been silent."""
        now, heard = time.monotonic(), self.agents_heard_at
        pause, self._called_at = now - self._called_at, now
        if pause > _SILENCE_SECONDS:  # It is we who were suspended, or kept from the GIL.
            heard.update({agent: min(now, at + pause) for agent, at in heard.items()})
        for agent in [agent for agent, at in heard.items() if now - at > LOST_SECONDS]:
            if agent not in self.lost and not spared(agent):
                self._silent.add(agent)
                self._lose(agent, f"has not answered for {LOST_SECONDS} s")

    def lose_everyone(self, why: str) -> None:
        """For good, and whatever else is heard of them later."""
        self._silent.clear()
        self._over = True
        for member in self.members:
            member.exit = control.Exited(member.engine, _UNKNOWN_CODE, "", lost=why)

    def _lose(self, agent: str, what: str) -> None:
        self.troubles += 1  # First, so that whoever sees an exit also looks for its cause.
        host = self.hosts.get(agent)
        name = self._name_of(agent) or (host and host.hostname)
        why = self.lost[agent] = f"The host {name} {what}." if name else f"A host {what}."
        for member in self.members:
            if member.place.agent == agent and member.exit is None:
                member.exit = control.Exited(member.engine, _UNKNOWN_CODE, "", lost=why)
        self.changed.set()

    def _welcome_back(self, agent: str) -> None:
        """Its ranks still have their variables, and the next cell heals their groups."""
        self._silent.remove(agent)
        for member in self.members:
            if member.place.agent == agent and member.exit is not None and member.exit.lost:
                member.exit, member.mourned, member.heard_at = None, False, time.monotonic()
        del self.lost[agent]

    def receive(self, sender: str, message: Any, frames: list[Any] | None = None) -> None:
        if member := self._by_engine.get(sender):
            self._from_rank(member, message, frames or [])
        else:
            self._from_agent(sender, message)
        if not self.changed.is_set():  # Setting takes a lock, and a thousand ranks may report.
            self.changed.set()

    def _from_rank(self, member: Member, message: Any, frames: list[Any]) -> None:
        member.heard_at, inbox = time.monotonic(), self.inbox
        match message:
            case Report() if message.serial > member.report.serial:
                member.report = message
            case control.Hello(pid):
                member.pid = pid
            case tasks.Pong():
                member.connected = True
            case tasks.Finished(report):
                self._from_rank(member, report, [])
                if inbox is not None and inbox.task == report.task:
                    inbox.frames[member.rank] = frames
                    inbox.finished[member.rank] = message
            case tasks.Prompt(task) if inbox is not None and inbox.task == task:
                inbox.prompts.append((member.rank, message))
            case tasks.Printed() | tasks.Displayed() | tasks.Cleared():
                if observer := self._observers.get(message.task):
                    observer.output(member.rank, message)

    def _from_agent(self, agent: str, message: Any) -> None:
        match message:
            case control.Heartbeat():
                self.agents_heard_at[agent] = time.monotonic()
                if agent in self._silent:
                    self._welcome_back(agent)
            case control.Leaving():
                self._lose(agent, "ended its ranks on a signal")
            case control.HostReady():
                self.hosts[agent] = message
            case control.ControllerReady():
                self.controller = message
            case control.Exited(engine) if member := self._by_engine.get(engine):
                self.troubles += 1
                member.exit = member.exit if self._over else message
            case control.ControllerExited(log):
                self.broken = self.broken or f"The ipyparallel controller has died. {log}"
            case control.HostFailed(log):
                where = f" on {name}" if (name := self._name_of(agent)) else ""
                died = f"The process that starts ranks{where} has died.\n{log}"
                self.troubles += 1
                self.broken = self.broken or died
