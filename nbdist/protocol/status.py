"""How a cluster stands and what has happened to it, as plain data for displays.

Fields may be added. Any other change needs a new VERSION.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from nbdist.protocol.options import Options

VERSION = 2
RESULT_DAYS = 30


@dataclass(frozen=True)
class RankStatus:
    """One rank at one moment.

    `state` is starting, idle, running, waiting, paused, failed, unresponsive or dead. A rank is
    paused in the graphical debugger, and failed from when it raises until the cell ends. Sizes are
    bytes, and times seconds.
    """

    rank: int
    state: str
    host: str
    pid: int | None
    device: str
    transport: str
    note: str = ""
    elapsed: float = 0.0  # In the current cell, or the last.
    line: str = ""  # Such as "cell 3, line 2".
    source: str = ""
    call: str = ""  # The one that it waits in.
    waiting_for: Sequence[int] = ()
    waited: float = 0.0
    calls: int = 0
    bytes_moved: int = 0
    memory: int = 0
    gpu_memory: int | None = None
    gpu_utilization: int | None = None  # Percent.


@dataclass(frozen=True)
class JobStatus:
    """One job at one moment."""

    label: str  # Such as "cell 3" or "job 7 (push)".
    state: str
    cell: int | None = None
    error: str = ""  # The name of its exception's class.
    prompts: Sequence[tuple[int, str]] = ()  # Each rank that waits for input, and what it asked.
    background: bool = False
    steps: int = 0
    restarts: int = 0  # So far.


@dataclass(frozen=True)
class ClusterStatus:
    """A whole cluster at one moment."""

    name: str
    state: str
    options: Options
    ranks: Sequence[RankStatus] = ()
    hosts: Sequence[Sequence[int]] = ()  # The ranks on each.
    nearby: bool = True  # Whether all are on the coordinator's host.
    age: float = 0.0
    idle: float = 0.0  # Since the last job ended; 0 while one runs.
    idle_timeout: float | None = None  # None if it ends with the process that started it.
    clients: int = 0
    job: JobStatus | None = None
    queued: int = 0
    last_cell: JobStatus | None = None
    cell_ranks: Sequence[int] = ()  # Those that ran it,
    raised: Sequence[int] = ()  # and those that raised in it or in a later call.
    failure: str | None = None  # Why nothing more can be run.
    can_replace: bool = True
    background: JobStatus | None = None  # The last such job, running or not.
    unwritten: str = ""  # Once it has a snapshot: the trained state that no folder holds.
    folder: str | None = None  # The user's, for snapshots.
    reprieve: str = ""  # Why its idle timeout has not ended it.
    version: int = VERSION


@dataclass(frozen=True)
class HistoryEvent:
    """One transition or decision of the coordinator's."""

    time: float  # Seconds since the epoch.
    subject: str  # Such as "cluster", "ranks 0-3" or "cell 3".
    change: str
    cause: str
    version: int = VERSION


@dataclass(frozen=True)
class Result:
    """What a cluster has left on disk, as it ended by itself or on a signal."""

    name: str
    folder: str
    time: float
    ranks: int
    cause: str
    resumable: bool  # A cell can go on from it.
    expires: bool  # The folder is ours, and not the user's.

    def advice(self) -> str:
        command = f"%dist {'resume' if self.resumable else 'restore'} --dir"
        ranks = f"{self.ranks} new rank{'' if self.ranks == 1 else 's'}"
        kept = f", which is removed after {RESULT_DAYS} days" if self.expires else ""
        return (
            f"Its state is in {self.folder}{kept}. "
            f"On {ranks}, `{command} {shlex.quote(self.folder)}` brings it back."
        )
