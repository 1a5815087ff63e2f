"""What is known of the cluster and its ranks, and how what the hosts say changes it.

Nothing here touches a socket, a process or the time of day. Whatever should happen outside is
appended to `commands`.
"""

import itertools
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from nbdist import ranksets
from nbdist.coordinator import events
from nbdist.coordinator.cluster.aborts import AbortRounds
from nbdist.coordinator.cluster.checkpoint_state import CheckpointState
from nbdist.coordinator.cluster.history import History
from nbdist.coordinator.cluster.metrics import Metrics
from nbdist.coordinator.cluster.phases import (
    CLUSTER_TRANSITIONS,
    RANK_TRANSITIONS,
    ClusterPhase,
    RankPhase,
)
from nbdist.coordinator.cluster.records import Deployment, RankState, TaskState
from nbdist.coordinator.cluster.store import Store
from nbdist.coordinator.placement import Place
from nbdist.diagnostics import wording
from nbdist.protocol import control, tasks
from nbdist.protocol.options import Options
from nbdist.protocol.reports import Report
from nbdist.protocol.requests import JobError
from nbdist.protocol.status import HistoryEvent
from nbdist.protocol.syncing import File

LOST_SECONDS = 10
SILENCE_SECONDS = 2.0
_UNKNOWN_CODE = 255
_RUNNING = (ClusterPhase.READY, ClusterPhase.DEGRADED)

T = TypeVar("T")
Steps = Generator[None, None, T]
"""A procedure that yields whenever it must wait. It is resumed after every batch of events."""


class Clock(Protocol):
    """The `time` module, or a test's stand-in."""

    def monotonic(self) -> float: ...

    def time(self) -> float: ...


class ClusterState:
    """All that is known of the hosts and ranks. The coordinator's thread owns it.

    A phase changes only along its table of transitions, and each change enters the history.
    """

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.commands: list[events.Command] = []
        self.history = History()
        self.phase = ClusterPhase.NEW
        self.options = Options()
        self.idle_timeout: float | None = None  # None if it ends with its owner instead.
        self.prepared: list[events.LauncherTraits | JobError] = []  # Answers to PrepareLauncher.
        self.deployment = Deployment()
        self.ranks: list[RankState] = []
        self.store = Store()
        self.generation = 0
        # In this generation, though the ranks may not have heard yet: every group, or these.
        self.all_aborted = False
        self.aborted_groups: set[str] = set()
        self.abort_rounds = AbortRounds(self.tell, clock.monotonic)
        self.failed_task: int | None = None  # While recovery from it has to wait.
        # While ranks' models disagree: the optimisers that a fault has put at different steps.
        self.disagreement: frozenset[str] | None = None
        self.newcomers: set[int] = set()  # Ranks that have been replaced since the start.
        self.task: TaskState | None = None
        self.last_task = self.last_probe = self._last_cell = 0
        self.revision = 0  # Changes whenever a rank's report or phase does.
        self.cell_ranks: Sequence[int] = ()  # Those that ran the last cell,
        self.raised: Sequence[int] = ()  # and those that raised in it.
        self.side_steps: list[Steps[None]] = []  # Those that run beside the jobs.
        self.checkpoints = CheckpointState()
        self.metrics = Metrics()
        self.synced: dict[str, dict[str, File]] = {}  # Each --sync folder, as it was last read.
        self.replies: dict[int, Any] = {}  # To our questions that are still open, by ticket.
        self._by_engine: dict[str, RankState] = {}
        self._serials = itertools.count(1)
        self._checked_at = clock.monotonic()

    # Questions.

    @property
    def failure(self) -> str | None:
        """Why nothing more can be run, if that is so."""
        own, launchers = self.deployment.failure, self.deployment.status.failure
        # A remote launcher knows the cause, where we saw effects.
        return launchers or own if self.deployment.traits.remote else own or launchers

    @property
    def aborted(self) -> bool:
        return self.all_aborted or bool(self.aborted_groups)

    @property
    def awaits_launcher(self) -> bool:
        """Whether it has yet to say what it knows of the latest death."""
        return self.deployment.status.inquiry < self.deployment.inquiries

    def cannot_replace(self) -> str | None:
        """Why a dead rank would stay dead."""
        if not self.deployment.traits.can_replace:
            return f"The {self.options.launcher} launcher cannot replace a single rank."
        if self.deployment.lost:
            return (
                "A lost host's ranks cannot be replaced. They carry on if it answers within "
                f"{self.deployment.traits.orphan_seconds} s of going silent, and else end by "
                "themselves."
            )
        return None

    def silence(self, rank: RankState) -> float:
        return self.clock.monotonic() - rank.heard_at

    def rank_of(self, engine: str) -> RankState | None:
        return self._by_engine.get(engine)

    # What jobs do.

    def record(self, subject: str | int, change: str, cause: str, routine: bool = False) -> None:
        """The cause is logged, so it must not quote the user's code or data."""
        now = self.clock.time()
        self.history.add(now, subject, change, cause, routine)
        if not routine:
            whom = ranksets.named([subject]) if isinstance(subject, int) else subject
            self.commands.append(events.Log(HistoryEvent(now, whom, change, cause)))

    def move(self, phase: ClusterPhase, cause: str) -> None:
        if phase is not self.phase:
            assert (self.phase, phase) in CLUSTER_TRANSITIONS, (self.phase, phase)
            self.record("cluster", f"{self.phase} → {phase}", cause)
            self.phase = phase

    def add_ranks(self, places: Sequence[Place], cause: str) -> list[RankState]:
        """New processes for these places, instead of any that held them."""
        now = self.clock.monotonic()
        fresh = [
            RankState(p, f"rank{p.rank}-{next(self._serials)}", Report(p.rank), now) for p in places
        ]
        self.ranks = list({rank.rank: rank for rank in (*self.ranks, *fresh)}.values())
        self._by_engine = {rank.engine: rank for rank in self.ranks}
        for rank in fresh:
            self.record(rank.rank, f"new → {rank.phase}", cause)
        return fresh

    def forget_ranks(self, cause: str) -> None:
        for rank in self.ranks:
            if rank.phase is not RankPhase.DEAD:
                self._move_rank(rank, RankPhase.DEAD, cause)
        self.ranks, self._by_engine, self.store = [], {}, Store()
        self.generation, self.all_aborted, self.failed_task = 0, False, None
        self.aborted_groups, self.newcomers, self.disagreement = set(), set(), None
        self.cell_ranks = self.raised = ()
        self.checkpoints.groups.clear()

    def number_cell(self, wanted: int) -> int:
        """Numbers must not repeat, whoever's notebook they are from."""
        self._last_cell = max(wanted, self._last_cell + 1)
        return self._last_cell

    def submit(
        self,
        work: Mapping[int, Any],
        frames: Sequence[Any] = (),
        directory: str | None = None,
        path: Sequence[str] | None = None,
    ) -> TaskState:
        self.last_task += 1
        task = self.task = TaskState(self.last_task)
        for number, own in work.items():
            rank = self.ranks[number]
            # Only changes, so that a rank's own `cd` lasts until the client makes one.
            message = tasks.Task(
                task.id,
                own,
                None if directory == rank.directory else directory,
                None if path == rank.path else path,
            )
            rank.directory, rank.path = directory or rank.directory, path or rank.path
            rank.submitted = task.id
            if rank.paused:
                self.tell(control.Visit(message, [bytes(frame) for frame in frames]), [number])
                rank.paused = not isinstance(own, tasks.Resume)
            else:
                self.commands.append(events.ToEngine(rank.engine, message, frames))
            if rank.phase is RankPhase.IDLE:
                self._move_rank(rank, RankPhase.BUSY, f"task {task.id}, {type(own).__name__}")
        return task

    def abandon(self, ranks: Iterable[RankState]) -> None:
        """End any paused cell of theirs, for which no job waits any longer."""
        for rank in (rank for rank in ranks if rank.paused and rank.exit is None):
            rank.paused = False
            self.tell(control.Visit(tasks.Task(rank.report.task, tasks.Resume(True))), [rank.rank])

    def tell(self, message: Any, ranks: Iterable[int] | None = None) -> None:
        for rank in self.ranks if ranks is None else [self.ranks[number] for number in ranks]:
            self.commands.append(events.ToHost(rank.engine, message))

    def new_ticket(self) -> int:
        """The answer that bears it takes the place of None in `replies`."""
        self.replies[ticket := next(self._serials)] = None
        return ticket

    def ask(self, name: str, what: str, args: tuple[Any, ...] = ()) -> int:
        ticket = self.new_ticket()
        self.commands.append(events.ToHost(name, control.Ask(ticket, what, args)))
        return ticket

    def abort(self, cause: str, groups: Collection[str] | None = None) -> None:
        """Release every wait on these groups. With none named, on all, and tell new ranks too."""
        if groups is None or self.options.backend == "none":
            if not self.all_aborted:
                self.record(f"generation {self.generation}", "aborted", cause)
            self.all_aborted = True
            self._order_abort(control.Abort(self.generation))
        elif new := set(groups) - self.aborted_groups:
            self.record(f"group {', '.join(sorted(new))}", "aborted", cause)
            self.aborted_groups |= new
            self.revision += 1
            self._order_abort(control.Abort(self.generation, new))

    def _order_abort(self, order: control.Abort) -> None:
        on_gpus = any(rank.place.device != "cpu" for rank in self.ranks)
        if on_gpus and self.options.backend != "none":
            self.abort_rounds.begin(replace(order, after_death=any(r.exit for r in self.ranks)))
        else:
            self.tell(order)

    def next_generation(self, cause: str, intact: Collection[str]) -> None:
        self.generation, self.all_aborted, self.aborted_groups = self.generation + 1, False, set()
        self.store.forget_before(self.generation, intact)
        self.record(f"generation {self.generation}", "forming", cause)

    # What the hosts, the launcher and the passing of time do.

    def receive(self, sender: str, message: Any, frames: Sequence[Any] = ()) -> None:
        rank = self._by_engine.get(sender)
        if rank is not None:
            rank.heard_at = self.clock.monotonic()
        match message:
            case Report():
                if rank is not None:
                    self._reported(rank, message)
            case control.Unchanged(probe, serial):
                if rank is not None and rank.report.serial == serial:
                    rank.probe = probe
            case control.Ask(ticket, what, args):

                def reply(value: Any) -> None:
                    self.commands.append(events.ToHost(sender, control.Reply(ticket, value)))

                if what == "clock":
                    reply(self.clock.time())
                elif what == "meet":
                    self.store.meet(args[0], args[1], sender, reply)
                else:
                    self.store.serve(what, args, reply)
            case control.Reply(ticket, value):
                if ticket in self.replies:
                    self.replies[ticket] = value
            case _ if rank is not None:
                self._from_rank(rank, message, frames)
            case _ if self.deployment.launched and not self.deployment.stopping:
                self._from_agent(sender, message)

    def launcher_says(self, status: events.LauncherStatus) -> None:
        deployment = self.deployment
        news = status.failure is not None and deployment.status.failure is None
        deployment.status = status
        if news and deployment.traits.remote:  # For good, whatever is heard of them later.
            deployment.silent.clear()
            for rank in self.ranks:
                rank.exit = control.Exited(rank.engine, _UNKNOWN_CODE, "", lost=status.failure)
                if rank.phase is not RankPhase.DEAD:
                    self._move_rank(rank, RankPhase.DEAD, _headline(status.failure))

    def check_hosts(self) -> None:
        """Give up on those that have long been silent."""
        now, deployment = self.clock.monotonic(), self.deployment
        pause, self._checked_at = now - self._checked_at, now
        heard = deployment.heard_at
        if pause > SILENCE_SECONDS:  # It is we who were suspended.
            heard.update({agent: min(now, at + pause) for agent, at in heard.items()})
            for rank in self.ranks:
                rank.heard_at = min(now, rank.heard_at + pause)
        if deployment.traits.nearby or deployment.stopping:
            return
        for agent in [agent for agent, at in heard.items() if now - at > LOST_SECONDS]:
            if agent not in deployment.lost and agent != control.LOCAL_AGENT:
                deployment.silent.add(agent)
                self._lose(agent, f"has not answered for {LOST_SECONDS} s")

    def check_aborts(self) -> None:
        patience = control.DEAF_SECONDS if self.deployment.traits.nearby else LOST_SECONDS
        self.abort_rounds.attend(self.ranks, patience)

    def check_health(self) -> None:
        """Move between ready, degraded and broken."""
        if self.phase not in _RUNNING:
            return
        if failure := self.failure:
            self.move(ClusterPhase.BROKEN, _headline(failure))
        elif gone := [rank.rank for rank in self.ranks if rank.exit]:
            self.move(ClusterPhase.DEGRADED, f"{ranksets.named(gone, 'has', 'have')} gone")
        elif self.failed_task is not None:
            self.move(ClusterPhase.DEGRADED, f"task {self.failed_task} has failed")
        else:
            self.move(ClusterPhase.READY, "it has recovered")

    def _move_rank(self, rank: RankState, phase: RankPhase, cause: str) -> None:
        assert (rank.phase, phase) in RANK_TRANSITIONS, (rank.phase, phase)
        routine = {rank.phase, phase} == {RankPhase.IDLE, RankPhase.BUSY}
        self.record(rank.rank, f"{rank.phase} → {phase}", cause, routine)
        rank.phase = phase
        self.revision += 1

    def _reported(self, rank: RankState, report: Report) -> None:
        if report.serial > rank.report.serial:
            rank.report, rank.probe = report, report.probe
            self.revision += 1
            if rank.busy and not _has_work(rank):
                self._move_rank(rank, RankPhase.IDLE, f"task {report.task} ended: {report.ending}")

    def _from_rank(self, rank: RankState, message: Any, frames: Sequence[Any]) -> None:
        task = self.task
        match message:
            case control.Hello(pid):
                rank.pid = pid
            case tasks.Pong():
                rank.connected = True
                if rank.phase is RankPhase.STARTING:
                    self._move_rank(rank, RankPhase.IDLE, "it takes tasks")
            case tasks.Finished(report):
                self._reported(rank, report)
                rank.paused |= isinstance(message.value, tasks.Paused)
                if task is not None and task.id == report.task:
                    task.finished[rank.rank], task.frames[rank.rank] = message, list(frames)
                    task.prompts.pop(rank.rank, None)
                elif isinstance(message.value, tasks.Paused):
                    self.abandon([rank])
            case control.Frozen(order) if more := self.abort_rounds.hear(rank.engine, message):
                if order.only_nccl or order.generation != self.generation:
                    self._order_abort(control.Abort(order.generation, more, only_nccl=True))
                elif not self.all_aborted:
                    self.abort("its calls stood behind an aborted one", more)
            case control.AskMembers("abort", generation, group):
                self._order_abort(control.Abort(generation, [group], only_nccl=True))
            case control.AskMembers("connect"):
                self.tell(message)
            case control.Position(number) if task is not None and task.id == number:
                task.positions[rank.rank] = message
            case control.Arrived(_, report) if task is not None and task.id == report.task:
                task.arrivals[rank.rank] = message
            case tasks.Prompt(number) if task is not None and task.id == number:
                task.prompts.setdefault(rank.rank, []).append(message)

    def _from_agent(self, agent: str, message: Any) -> None:
        deployment = self.deployment
        match message:
            case control.Heartbeat():
                deployment.heard_at[agent] = self.clock.monotonic()
                self.commands.append(events.ToHost(agent, message))
                if agent in deployment.silent:
                    self._welcome_back(agent)
            case control.Leaving():
                self._lose(agent, "ended its ranks on a signal")
            case control.HostReady():
                deployment.hosts[agent] = message
                self.commands.append(events.HostsReady(dict(deployment.hosts)))
            case control.Exited(engine) if rank := self._by_engine.get(engine):
                if rank.phase is not RankPhase.DEAD:
                    rank.exit = message
                    self._move_rank(rank, RankPhase.DEAD, f"it {wording.death(message.code)}")
                    self._inquire()
            case control.HostFailed(log):
                name = deployment.traits.host_names.get(agent)
                died = f"The process that starts ranks{f' on {name}' if name else ''} has died."
                deployment.failure = deployment.failure or f"{died}\n{log}"
                self._inquire()

    def _inquire(self) -> None:
        if self.deployment.traits.remote:
            self.deployment.inquiries += 1
            self.commands.append(events.Inquire(self.deployment.inquiries))

    def _lose(self, agent: str, what: str) -> None:
        deployment = self.deployment
        host = deployment.hosts.get(agent)
        name = deployment.traits.host_names.get(agent) or (host and host.hostname)
        why = deployment.lost[agent] = f"The host {name} {what}." if name else f"A host {what}."
        for rank in self.ranks:
            if rank.place.agent == agent and rank.exit is None:
                rank.exit = control.Exited(rank.engine, _UNKNOWN_CODE, "", lost=why)
                self._move_rank(rank, RankPhase.LOST, why)
        self._inquire()

    def _welcome_back(self, agent: str) -> None:
        """Its ranks still have their variables, and the next job re-forms their groups."""
        self.deployment.silent.remove(agent)
        del self.deployment.lost[agent]
        for rank in self.ranks:
            if rank.place.agent == agent and rank.phase is RankPhase.LOST:
                rank.exit, rank.death_reported, rank.heard_at = None, False, self.clock.monotonic()
                phase = RankPhase.BUSY if _has_work(rank) else RankPhase.IDLE
                phase = phase if rank.connected else RankPhase.STARTING
                self._move_rank(rank, phase, "its host answers again")
                self.abandon([rank])


def _has_work(rank: RankState) -> bool:
    if not rank.submitted:  # A new one may not have reported yet.
        return False
    return rank.report.task < rank.submitted or not rank.report.ending


def _headline(text: str | None) -> str:
    """The rest is what some process printed, which is not for the log."""
    return (text or "").partition("\n")[0]
