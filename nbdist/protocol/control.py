"""What travels over the control channel, which a rank hears even while it is busy."""

import os
import signal
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbdist.protocol.debugging import Command, Debug
from nbdist.protocol.reports import Report, Site
from nbdist.protocol.scripts import Script
from nbdist.protocol.syncing import Write
from nbdist.protocol.tasks import Finished, Pong, Prompt, Task

ORPHAN_SECONDS = 60  # Remote ranks end once the coordinator is out of reach this long.
DEAF_SECONDS = 2.0  # An abort goes ahead without a rank that has been silent for this long.
REACH_SECONDS = 5.0  # For one host to answer another.
PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
GRACE_VARIABLE = "NBDIST_GRACE_SECONDS"  # `nbdist run` sets it, for --shutdown-timeout.
GRACE_SECONDS = float(os.environ.get(GRACE_VARIABLE, 30))  # From a SIGTERM to the end.
CONFIG_VARIABLE = "NBDIST_AGENT"
LOCAL_AGENT = "local"  # The name of one that is the coordinator's own child.

# Between the coordinator and a rank's link.


@dataclass(frozen=True)
class Hello:
    pid: int


@dataclass(frozen=True)
class Probe:
    """Asks for a report at once, or for Unchanged."""

    number: int


class Unchanged(NamedTuple):
    """Says that, since a probe, the rank's calls are as in its report of that serial."""

    probe: int
    serial: int


@dataclass(frozen=True)
class Abort:
    """Fail these groups' calls. A GPU rank answers with Frozen, and its kernels await Release."""

    generation: int
    groups: Collection[str] | None = None  # By their names in the ledger. None means all.
    round: int = 0  # Numbers those that want an answer.
    after_death: bool = False  # So even calls that every member has made may never complete.
    only_nccl: bool = False  # A member has aborted its transport, and the groups are not at fault.


@dataclass(frozen=True)
class Frozen:
    """Says that no NCCL call on these groups can now pass for complete on this rank."""

    order: Abort
    groups: Collection[str]  # With any whose calls stood behind those of the order's.
    had_stuck_step: bool = False  # An optimiser's step was queued behind one of them.


@dataclass(frozen=True)
class Release:
    """Every rank has answered that round, so what was frozen by then can be aborted."""

    round: int
    exposed: Collection[int] = ()  # Ranks that never did, and whose queued steps may get garbage.


@dataclass(frozen=True)
class AskMembers:
    """Asks all of a group's members to connect its NCCL transport, or to abort it."""

    action: Literal["connect", "abort"]
    generation: int
    group: str


@dataclass(frozen=True)
class Hold:
    """Begin a halt: answer with a Position, and go no further until an order comes.

    It takes the place of any earlier halt of that cell.
    """

    halt: int  # Its number, which every later message of this halt bears.
    cell: int  # The task in which the cell began. It keeps that name through its Resumes.
    then: Literal["stop", "serve"]


@dataclass(frozen=True)
class Position:
    """How far a rank had got when it heard a Hold."""

    halt: int
    reachable: int  # The first safe point at which it can still halt, counted in steps.
    training: bool  # Whether that can be expected soon.
    issued: Mapping[str, int]  # Each group's collectives.


@dataclass(frozen=True)
class HaltAt:
    """Run on to the safe point that follows this many steps. Stop there, or else say Arrived."""

    halt: int
    steps: int


@dataclass(frozen=True)
class Arrived:
    """The rank stands at the safe point, and waits for a Decision."""

    halt: int
    report: Report


@dataclass(frozen=True)
class Decision:
    """Serve other tasks at the safe point, or else forget the halt, however far it has got."""

    halt: int
    serve: bool


@dataclass(frozen=True)
class Interrupt:
    task: int
    press: int = 1
    # Collectives that peers have made. If the rank makes them at once, nothing need be aborted.
    issued: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    task: int
    text: str | None  # None: the client cannot take input.


@dataclass(frozen=True)
class Signalled:
    """A rank or an agent was signalled. It goes on until it may Leave, or its grace is over."""

    number: int = signal.SIGTERM  # Only a node's own command passes on another.


@dataclass(frozen=True)
class PassOn:
    """Have the user's handler run, for a signal that another process was sent."""

    number: int = signal.SIGTERM


@dataclass(frozen=True)
class Leave:
    """All is saved that can be, so the signal may take its course."""


class StoreCall(NamedTuple):
    """Asks the coordinator for an operation of torch's key-value store."""

    operation: str
    arguments: tuple[object, ...]


class Meet(NamedTuple):
    """Asks the coordinator to reply when so many ranks have come with this key."""

    key: Hashable
    size: int


@dataclass(frozen=True)
class GetTime:
    """Asks for the coordinator's clock."""


class GetStack(NamedTuple):
    """Asks a rank for its Stack, or an agent for those of these engines, which are silent."""

    engines: Sequence[str] = ()


class GetReach(NamedTuple):
    """Asks an agent whether another host answers at this address, if only to refuse."""

    url: str


@dataclass(frozen=True)
class Ask:
    """A question that wants a Reply with its ticket."""

    ticket: int
    question: StoreCall | Meet | GetTime | GetStack | GetReach | Command


@dataclass(frozen=True)
class Reply:
    """The answer to an Ask, or to a concurrent Task, whose id is then the ticket."""

    ticket: int
    value: object


@dataclass(frozen=True)
class Stack:
    """Each thread's frames, outermost first. The main thread is "main"."""

    threads: Mapping[str, Sequence[Site]]
    current: str | None = None  # In a crash, the thread that had it, if that runs Python.


HaltOrder = Hold | HaltAt | Decision | Interrupt
ToRank = (
    Task | HaltOrder | Probe | Abort | Release | AskMembers | Answer | Ask | Reply | PassOn | Leave
    | Debug
)  # fmt: skip
FromRank = (
    Hello | Report | Unchanged | Frozen | AskMembers | Position | Arrived | Ask | Reply
    | Pong | Finished | Prompt | Signalled
)  # fmt: skip

# Between the coordinator and a host's agent.


@dataclass(frozen=True)
class AgentConfig:
    """Given on standard input or in CONFIG_VARIABLE, since it holds the ranks' key."""

    urls: Sequence[str]  # The coordinator's addresses, of which one must be reachable.
    key: str = field(repr=False)
    name: str
    env: Mapping[str, str] = field(default_factory=dict)
    logs: str | None = None  # The cluster's folder, which another host may not have.
    forks_ranks: bool = True
    parent: int | None = None  # The coordinator's process, if it started this agent itself.
    launcher: str = "local"  # Under mpi and slurm, the task's rank is added to `name`.
    orphan_seconds: float = ORPHAN_SECONDS
    parting: Sequence[str] = ()  # A command to run if the coordinator is killed,
    leftovers: Sequence[str] = ()  # and folders to remove then.
    follower: int | None = None  # A pipe to the command that started it, with which it ends.


@dataclass(frozen=True)
class LaunchedTask:
    """An agent's place among those of one mpiexec or srun."""

    rank: int
    size: int
    node: str = ""  # Slurm's name for its host.


@dataclass(frozen=True)
class HostReady:
    hostname: str
    address: str  # The one from which it reaches the coordinator, or else its likeliest.
    interface: str
    free_port: int
    cores: int
    gpus: Sequence[str]
    versions: Mapping[str, str]
    task: LaunchedTask | None = None
    # Its address and interface towards each of the coordinator's that it reaches, and on each of
    # its networks.
    routes: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    loopback: str = "lo"
    first_core: int = 0  # Agents that are bound to different cores differ in this.
    own_variables: Sequence[str] = ()  # Which of those that we would set are set there already.
    tunnelled: bool = False  # It cannot connect to the coordinator, so ssh carries its connections.


@dataclass(frozen=True)
class HostFailed:
    log: str


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Leaving:
    """The agent ends, since it was signalled to, as Slurm does at a time limit."""


@dataclass(frozen=True)
class Spawn:
    engine: str  # Its name on the coordinator's sockets. A replacement has a new one.
    rank: int
    size: int
    local_rank: int
    device: str
    backend: str
    threads: int | None
    env: Mapping[str, str]
    ports: tuple[int, int]  # The coordinator's, for tasks and for output.
    beside_coordinator: bool
    memory: str  # The address of the keeper, which holds the snapshots.
    gpus: Sequence[int] = ()  # The host's that the user chose. The rank sees only those.
    script: Script | None = None


@dataclass(frozen=True)
class Kill:
    engine: str


@dataclass(frozen=True)
class Exited:
    engine: str
    code: int  # Negative for a signal.
    log: str
    stack: Stack | None = None
    lost: str | None = None  # What became of its host or job, if that is all we know.


@dataclass(frozen=True)
class Shutdown:
    keep_snapshots: bool = False  # The next agent, or else the coordinator, frees them.


ToAgent = Heartbeat | Spawn | Kill | Shutdown | Ask | Write | Leave
FromAgent = Heartbeat | HostReady | HostFailed | Signalled | Leaving | Exited | Reply

# For `doctor`.


@dataclass(frozen=True)
class Checkup:
    """One host, as a process with torch sees it."""

    hostname: str
    versions: Mapping[str, str]
    cuda: str | None  # The version that torch was built for.
    driver: bool  # Whether NVIDIA's is loaded.
    visible: str | None  # CUDA_VISIBLE_DEVICES.
    gpus: Sequence[str]
    no_peer_access: Sequence[tuple[int, int]]
    nccl: Sequence[int] | None
    extension_missing: str | None
    extension_has_cuda: bool
    shm_free: int | None
    interfaces: Mapping[str, str]
    named_interfaces: Mapping[str, str]  # The *_SOCKET_IFNAME that are set.
    resolves: bool  # Whether its own name does.
    failed_probes: Sequence[tuple[str, str]] = ()  # Each one's kind, and what to say of it.
