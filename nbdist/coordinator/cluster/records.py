"""What the coordinator keeps about a rank, a task and a launcher's run. Its thread owns them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nbdist.coordinator import events
from nbdist.coordinator.cluster.phases import DeploymentPhase, RankPhase
from nbdist.coordinator.halt import Halt
from nbdist.coordinator.placement import Place
from nbdist.protocol import control, tasks
from nbdist.protocol.debugging import Pause
from nbdist.protocol.reports import Report
from nbdist.protocol.requests import Environment
from nbdist.protocol.syncing import File
from nbdist.protocol.work import Frames


@dataclass(eq=False)
class RankState:
    """One process that holds a rank; its replacement is another. `ClusterState` changes it."""

    place: Place
    engine: str  # Its identity, which no other process ever has.
    report: Report
    heard_at: float = 0.0
    phase: RankPhase = RankPhase.STARTING
    pid: int | None = None
    connected: bool = False  # It has answered a ping, so tasks reach it and output comes back.
    configured: tasks.Configured | None = None
    submitted: int = 0  # The last task that it was sent.
    probe: int = 0  # The last at which `report` is known to have held.
    trained_at: float = float("-inf")  # When it last reported a step, by the time of day.
    exit: control.Exited | None = None  # While it is lost or dead.
    death_reported: bool = False  # The user knows that it has gone and cannot be replaced.
    directory: str | None = None  # As it was last told,
    path: Sequence[str] | None = None  # and likewise.

    @property
    def rank(self) -> int:
        return self.place.rank

    @property
    def busy(self) -> bool:
        return self.phase is RankPhase.BUSY

    @property
    def pause(self) -> Pause | None:
        """Its stay in the graphical debugger, while that lasts."""
        return self.report.pause if self.busy else None

    @property
    def free(self) -> bool:
        """Whether it would begin a task at once."""
        return self.phase in (RankPhase.IDLE, RankPhase.HALTED)

    def phase_at_work(self) -> RankPhase:
        """Give the phase that its last report shows."""
        report = self.report
        if self.submitted and (report.task < self.submitted or not report.ending):
            return RankPhase.BUSY
        return RankPhase.HALTED if report.halted else RankPhase.IDLE


@dataclass
class TaskState:
    """What has come so far of the task that the current job waits for."""

    id: int
    cell: int  # The task in which its cell began: itself, unless it is a Resume.
    finished: dict[int, tasks.Finished] = field(default_factory=dict)
    frames: dict[int, Frames] = field(default_factory=dict)
    prompts: dict[int, list[tasks.Prompt]] = field(default_factory=dict)  # Unanswered, by rank.
    halt: Halt | None = None  # The latest.
    debugger: str | None = None  # The client at whose breakpoints it stops.


@dataclass
class Deployment:
    """One run of a launcher, and its agents. A restart keeps it if it can."""

    traits: events.LauncherTraits = field(default_factory=events.LauncherTraits)
    environment: Environment = field(default_factory=Environment)
    phase: DeploymentPhase = DeploymentPhase.STOPPED
    ports: tuple[int, int] = (0, 0)
    status: events.LauncherStatus = field(default_factory=events.LauncherStatus)
    hosts: dict[str, control.HostReady] = field(default_factory=dict)
    heard_at: dict[str, float] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)  # What became of each agent that is gone.
    silent: set[str] = field(default_factory=set)  # Those of the lost that may come back.
    failure: str | None = None  # Of a fork server.
    inquiries: int = 0
    copies: dict[str, dict[str, File]] = field(default_factory=dict)  # Agents' --sync folders.
