"""What goes into the state machine, and what comes out of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from nbdist.coordinator.placement import Offer
from nbdist.protocol import control, requests
from nbdist.protocol.control import ORPHAN_SECONDS, HostReady
from nbdist.protocol.metrics import Logged
from nbdist.protocol.options import Options
from nbdist.protocol.requests import Environment, JobError
from nbdist.protocol.status import HistoryEvent, Result
from nbdist.protocol.work import Frames

# Events: what has happened.


@dataclass(slots=True)
class FromHost:
    """A message from a rank or an agent."""

    sender: str
    message: control.FromRank | control.FromAgent | Logged | requests.Comm
    frames: Frames = ()


@dataclass(slots=True)
class RankOutput:
    engine: str
    task: int
    data: bytes


@dataclass(slots=True)
class FromClient:
    client: str
    ticket: int
    message: requests.FromClient
    frames: Frames = ()


@dataclass(frozen=True)
class ClientGone:
    client: str


@dataclass(frozen=True)
class LauncherTraits:
    """What the state machine and the sockets need to know of a launcher."""

    listen_on: str = "127.0.0.1"
    ports: Sequence[int] = ()  # Empty for any.
    remote: bool = False  # Its hosts can be lost, and it may know why a rank has ended.
    nearby: bool = True  # Its ranks are on this host.
    can_replace: bool = True
    host_names: Mapping[str, str] = field(default_factory=dict)  # The user's, by agent.
    orphan_seconds: int = ORPHAN_SECONDS


@dataclass(frozen=True)
class LauncherPrepared:
    result: LauncherTraits | JobError


@dataclass(frozen=True)
class Listening:
    ports: tuple[int, int]  # For tasks, and for output.


@dataclass(frozen=True)
class LauncherStatus:
    progress: str = "starting the launcher"
    offers: Sequence[Offer] | None = None  # Once every agent is ready.
    failure: str | None = None  # Why its processes have ended.
    error: JobError | None = None  # Why it could not start them.
    inquiry: int = 0  # The last that it has answered.


@dataclass(frozen=True)
class LauncherStopped:
    pass


@dataclass(frozen=True)
class Terminate:
    """The coordinator was sent SIGTERM, or else is `orphaned` by the process that it ends with."""

    orphaned: bool = False


@dataclass(frozen=True)
class ResultPrepared:
    ticket: int
    folder: str | OSError


Event = (
    FromHost | RankOutput | FromClient | ClientGone | Terminate | ResultPrepared
    | LauncherPrepared | Listening | LauncherStatus | LauncherStopped
)  # fmt: skip

# Commands: what is to be done.


@dataclass(slots=True)
class ToHost:
    """Send this over the control channel, to a rank or an agent."""

    name: str
    message: control.ToRank | control.ToAgent
    frames: Frames = ()


@dataclass(slots=True)
class ToWidget:
    """Send this to a rank's kernel, which hears it between tasks."""

    comm: requests.Comm
    frames: Frames = ()


@dataclass(slots=True)
class ToClient:
    client: str
    ticket: int
    message: requests.ToClient
    frames: Frames = ()


@dataclass(frozen=True)
class PrepareLauncher:
    """Check that these options could be launched, and start nothing."""

    options: Options
    environment: Environment
    orphan_seconds: int  # Unless the options name another time.


@dataclass(frozen=True)
class Launch:
    """Open new sockets, and start the launcher that was last prepared."""

    traits: LauncherTraits


@dataclass(frozen=True)
class HostsReady:
    hosts: Mapping[str, HostReady]


@dataclass(frozen=True)
class Inquire:
    """Something has ended. Does the launcher know why?"""

    number: int


@dataclass(frozen=True)
class StopLauncher:
    told: Collection[str]  # The agents that were told to go.
    farewell: requests.Farewell | None = None  # None in a restart.


@dataclass(frozen=True)
class RememberSource:
    file: str
    text: str


@dataclass(frozen=True)
class Log:
    event: HistoryEvent


@dataclass(frozen=True)
class Bequeath:
    """Leave word of the snapshots, for the cluster that follows if this coordinator is killed."""

    memory: str
    nearby: bool
    contents: bytes


@dataclass(frozen=True)
class PrepareResult:
    """Find a place for the trained state of a cluster that has no folder for it."""

    ticket: int
    run: str


@dataclass(frozen=True)
class NoteResult:
    run: str
    result: Result


@dataclass(frozen=True)
class Exit:
    """Give up the cluster's name. The commands after this one are the last."""

    memory: str  # The snapshots' keeper, which no agent may be left to end.


LauncherCommand = PrepareLauncher | HostsReady | Inquire | StopLauncher
Command = (
    ToHost | ToWidget | ToClient | Launch | LauncherCommand | RememberSource | Log | PrepareResult
    | NoteResult | Bequeath | Exit
)  # fmt: skip
