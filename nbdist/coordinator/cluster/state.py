"""What is known of the cluster and its ranks, and what jobs can do to them.

Nothing here touches a socket, a process or the time of day. Whatever should happen outside is
appended to `commands`.
"""

import itertools
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Protocol, TypeVar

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
from nbdist.coordinator.cluster.setup_cells import SetupCells
from nbdist.coordinator.cluster.store import Store
from nbdist.coordinator.cluster.trained import Trained
from nbdist.coordinator.halt import Halt
from nbdist.coordinator.placement import Place
from nbdist.protocol import control, tasks
from nbdist.protocol.debugging import Breakpoints, Command
from nbdist.protocol.options import Options
from nbdist.protocol.reports import Report
from nbdist.protocol.requests import Farewell, JobError
from nbdist.protocol.status import HistoryEvent
from nbdist.protocol.syncing import File
from nbdist.protocol.work import Frames, Work

LOST_SECONDS = 10
SILENCE_SECONDS = 2.0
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
        self.farewell: Farewell | None = None
        self.ranks: list[RankState] = []
        self.store = Store()
        self.breakpoints: dict[str, Breakpoints] = {}  # Of each client whose debugger is on.
        self.was_signalled = False  # In any of its processes, since its script began.
        self.generation = 0
        # In this generation, though the ranks may not have heard yet: every group, or these.
        self.all_aborted = False
        self.aborted_groups: set[str] = set()
        self.abort_rounds = AbortRounds(self.tell, clock.monotonic)
        self.failed_task: int | None = None  # While recovery from it has to wait.
        self.abandoned_task = 0  # The last that was given up while a rank was still at it.
        # While ranks' models disagree: the optimisers that a fault has put at different steps.
        self.disagreement: frozenset[str] | None = None
        self.newcomers: set[int] = set()  # Ranks that have been replaced since the start.
        self.trained_at = float("-inf")  # When any rank last reported a step, by the time of day.
        self.task: TaskState | None = None
        self.last_task = self.last_probe = self._last_cell = 0
        self.revision = 0  # Changes whenever a rank's report or phase does.
        self.cell_ranks: Sequence[int] = ()  # Those that ran the last cell,
        self.raised: Sequence[int] = ()  # and those that raised in it.
        self.side_steps: list[Steps[None]] = []  # Those that run beside the jobs.
        self.checkpoints = CheckpointState(clock.monotonic, clock.time)
        self.setup = SetupCells()
        self.trained = Trained()
        self.metrics = Metrics()
        self.synced: dict[str, dict[str, File]] = {}  # Each --sync folder, as it was last read.
        self.replies: dict[int, Any] = {}  # To our questions that are still open, by ticket.
        self._by_engine: dict[str, RankState] = {}
        self._serials = itertools.count(1)

    # Questions.

    @property
    def failure(self) -> str | None:
        """Why nothing more can be run, if that is so."""
        own, launchers = self.deployment.failure, self.deployment.status.failure
        # A remote launcher knows the cause, where we saw effects.
        return launchers or own if self.deployment.traits.remote else own or launchers

    @property
    def engines(self) -> Collection[str]:
        return set(self._by_engine)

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

    def post(self, command: events.Command) -> None:
        self.commands.append(command)

    def record(self, subject: str | int, change: str, cause: str, routine: bool = False) -> None:
        """Add to the history. The cause is logged, so it must not quote the user's code or data."""
        now = self.clock.time()
        self.history.add(now, subject, change, cause, routine)
        if not routine:
            whom = ranksets.named([subject]) if isinstance(subject, int) else subject
            self.post(events.Log(HistoryEvent(now, whom, change, cause)))

    def move(self, phase: ClusterPhase, cause: str) -> None:
        if phase is not self.phase:
            assert (self.phase, phase) in CLUSTER_TRANSITIONS, (self.phase, phase)
            self.record("cluster", f"{self.phase} → {phase}", cause)
            self.phase = phase

    def add_ranks(self, places: Sequence[Place], cause: str) -> list[RankState]:
        """Note new processes for these places, instead of any that held them."""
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
                self.move_rank(rank, RankPhase.DEAD, cause)
        self.ranks, self._by_engine, self.store = [], {}, Store()
        self.generation, self.all_aborted, self.failed_task = 0, False, None
        self.aborted_groups, self.newcomers, self.disagreement = set(), set(), None
        self.cell_ranks = self.raised = ()
        self.setup.forget_runs()

    def number_cell(self, wanted: int) -> int:
        """Give a cell its number. Numbers never repeat, whoever's notebook they are from."""
        self._last_cell = max(wanted, self._last_cell + 1)
        return self._last_cell

    def open_task(self, cell: int | None = None) -> TaskState:
        """Begin the task that the current job will wait for. `cell` names one that it resumes."""
        self.last_task += 1
        self.task = TaskState(self.last_task, cell or self.last_task)
        return self.task

    def send(
        self,
        task: int,
        work: Mapping[int, Work[object]],
        frames: Frames = (),
        directory: str | None = None,
        path: Sequence[str] | None = None,
    ) -> None:
        """Put a task in the inbox of each of these ranks."""
        for number, own in work.items():
            rank = self.ranks[number]
            # Only changes, so that a rank's own `cd` lasts until the client makes one.
            message = tasks.Task(
                task,
                own,
                None if directory == rank.directory else directory,
                None if path == rank.path else path,
            )
            rank.directory, rank.path = directory or rank.directory, path or rank.path
            rank.submitted = task
            self.post(events.ToHost(rank.engine, message, frames))
            if rank.free:
                self.move_rank(rank, RankPhase.BUSY, f"task {task}, {type(own).__name__}")

    def halt(self, task: TaskState, then: Literal["stop", "serve"], ranks: Sequence[int]) -> Halt:
        """Begin to halt a task, in place of any earlier attempt."""
        order = control.Hold(next(self._serials), task.cell, then)
        task.halt = Halt(order, ranks, self.tell, self.clock.monotonic)
        return task.halt

    def abandon_halted(self, wanted: int | None) -> None:
        """End each halted cell that did not begin in the `wanted` task: no job waits for it."""
        halted = (rank for rank in self.ranks if rank.phase is RankPhase.HALTED)
        if orphans := [rank.rank for rank in halted if rank.report.halted != wanted]:
            self.last_task += 1
            self.send(self.last_task, dict.fromkeys(orphans, tasks.Resume(abandon=True)))

    def tell(self, message: control.ToRank, ranks: Iterable[int] | None = None) -> None:
        for rank in self.ranks if ranks is None else [self.ranks[number] for number in ranks]:
            self.post(events.ToHost(rank.engine, message))

    def new_ticket(self) -> int:
        """Give a ticket, whose answer will take the place of None in `replies`."""
        self.replies[ticket := next(self._serials)] = None
        return ticket

    def ask(
        self, name: str, question: control.GetStack | control.GetReach | Command | Work[object]
    ) -> int:
        """Put a question, or concurrent work, to a rank or an agent, and give its ticket."""
        ticket = self.new_ticket()
        if isinstance(question, Work):
            self.post(events.ToHost(name, tasks.Task(ticket, question)))
        else:
            self.post(events.ToHost(name, control.Ask(ticket, question)))
        return ticket

    def answers(self, tickets: Collection[int], seconds: float) -> Steps[list[Any]]:
        """Wait for the answers to these tickets. One that does not come in time is None."""
        deadline = self.clock.monotonic() + seconds
        while self.clock.monotonic() < deadline and any(self.replies[t] is None for t in tickets):
            yield
        return [self.replies.pop(ticket) for ticket in tickets]

    def abort(self, cause: str, groups: Collection[str] | None = None) -> None:
        """Release every wait on these groups. With none named, on all, and tell new ranks too."""
        if groups is None or self.options.backend == "none":
            if not self.all_aborted:
                self.record(f"generation {self.generation}", "aborted", cause)
            self.all_aborted = True
            self.order_abort(control.Abort(self.generation))
        elif new := set(groups) - self.aborted_groups:
            self.record(f"group {', '.join(sorted(new))}", "aborted", cause)
            self.aborted_groups |= new
            self.revision += 1
            self.order_abort(control.Abort(self.generation, new))

    def order_abort(self, order: control.Abort) -> None:
        on_gpus = any(rank.place.device != "cpu" for rank in self.ranks)
        if on_gpus and self.options.backend != "none":
            self.abort_rounds.begin(replace(order, after_death=any(r.exit for r in self.ranks)))
        else:
            self.tell(order)

    def next_generation(self, cause: str, intact: Collection[str]) -> None:
        self.generation, self.all_aborted, self.aborted_groups = self.generation + 1, False, set()
        self.store.forget_before(self.generation, intact)
        self.record(f"generation {self.generation}", "forming", cause)

    def check_aborts(self) -> None:
        patience = control.DEAF_SECONDS if self.deployment.traits.nearby else LOST_SECONDS
        self.abort_rounds.attend(self.ranks, patience)

    def check_health(self) -> None:
        """Move between ready, degraded and broken."""
        if self.phase not in _RUNNING:
            return
        if failure := self.failure:
            self.move(ClusterPhase.BROKEN, headline(failure))
        elif gone := [rank.rank for rank in self.ranks if rank.exit]:
            self.move(ClusterPhase.DEGRADED, f"{ranksets.named(gone, 'has', 'have')} gone")
        elif self.failed_task is not None:
            self.move(ClusterPhase.DEGRADED, f"task {self.failed_task} has failed")
        else:
            self.move(ClusterPhase.READY, "it has recovered")

    def move_rank(self, rank: RankState, phase: RankPhase, cause: str) -> None:
        assert (rank.phase, phase) in RANK_TRANSITIONS, (rank.phase, phase)
        routine = {rank.phase, phase} <= {RankPhase.IDLE, RankPhase.BUSY, RankPhase.HALTED}
        self.record(rank.rank, f"{rank.phase} → {phase}", cause, routine)
        rank.phase = phase
        self.revision += 1


def headline(text: str | None) -> str:
    """Give the first line. The rest is what some process printed, which is not for the log."""
    return (text or "").partition("\n")[0]
