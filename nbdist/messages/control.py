"""What must get through while a rank is busy. These travel over the link."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdist.messages.reports import Site

ORPHAN_SECONDS = 60  # Remote ranks end by themselves once the notebook has been silent this long.

# Between the notebook and a rank's reporter.


@dataclass(frozen=True)
class Hello:
    pid: int


@dataclass(frozen=True)
class Probe:
    """Asks for a report at once."""

    number: int


@dataclass(frozen=True)
class Abort:
    generation: int


@dataclass(frozen=True)
class Interrupt:
    task: int


@dataclass(frozen=True)
class Answer:
    task: int
    text: str | None  # None: the notebook cannot take input.


@dataclass(frozen=True)
class Ask:
    """Wants a Reply with the same ticket. `what` is a store operation, "clock" or "stack"."""

    ticket: int
    what: str
    args: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Reply:
    ticket: int
    value: Any


@dataclass(frozen=True)
class Stack:
    """Each thread's frames, outermost first. The main thread is "main"."""

    threads: Mapping[str, Sequence[Site]]


# Between the notebook and a host's agent.


@dataclass(frozen=True)
class AgentConfig:
    """Given on standard input or in a private file, since it holds the link's key."""

    urls: Sequence[str]  # The notebook's addresses, of which one must be reachable.
    key: str
    name: str
    env: Mapping[str, str] = field(default_factory=dict)
    controller_ip: str | None = None  # Run the controller here, listening on this address.
    controller_ports: Sequence[int] = ()
    forks_ranks: bool = True
    parent: int | None = None  # The notebook's process, if on this host.


@dataclass(frozen=True)
class ControllerReady:
    client: Mapping[str, Any]
    engine: Mapping[str, Any]


@dataclass(frozen=True)
class ControllerExited:
    log: str


@dataclass(frozen=True)
class HostReady:
    hostname: str
    address: str  # The one from which it reaches the notebook.
    interface: str
    free_port: int
    cores: int
    gpus: Sequence[str]
    versions: Mapping[str, str]
    has_nccl: bool = False
    extension_missing: str | None = None
    task_rank: int | None = None  # Its rank by mpiexec.


@dataclass(frozen=True)
class HostFailed:
    log: str


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Spawn:
    engine: str  # Its name on the link and to the controller. A replacement has a new one.
    rank: int
    size: int
    local_rank: int
    device: str
    backend: str
    threads: int | None
    env: Mapping[str, str]
    connection: Mapping[str, Any]
    beside_notebook: bool


@dataclass(frozen=True)
class Kill:
    engine: str


@dataclass(frozen=True)
class Exited:
    engine: str
    code: int  # Negative for a signal.
    log: str
    stack: Stack | None = None


@dataclass(frozen=True)
class Shutdown:
    pass
