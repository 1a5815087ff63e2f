"""What a rank says about itself. Ranks here are global."""

import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from nbdist.protocol.debugging import Pause

WORLD = "0"  # torch's name for the default group.

# `released`: it was in a call that could not complete, through no exception of its own.
Ending = Literal["ok", "raised", "released", "interrupted"]

_CELL_FILE = re.compile(r"<distributed cell (\d+)>")


def group_name(log_name: str) -> str:
    """A name that comes back after its group was destroyed is `name#1` in the ledger, and so on."""
    return log_name.partition("#")[0]


def cell_file(number: int) -> str:
    return f"<distributed cell {number}>"


def cell_number(file: str) -> int | None:
    match = _CELL_FILE.fullmatch(file)
    return int(match[1]) if match else None


class Site(NamedTuple):
    """A line of code."""

    file: str
    line: int
    function: str = ""
    source: str = ""


class Signature(NamedTuple):
    """The parts of a call on which its ranks must agree."""

    name: str
    dtype: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()
    op: str = ""
    root: int | None = None
    on_gpu: bool = False
    label: str = ""  # What the user called, where that is not `name`: "broadcast_object".
    batched: bool = False  # A transfer in a batch, on a transport that keeps those apart.
    # The elements in a row of all_to_all_single's input and of its output. Ranks need not agree.
    row_sizes: tuple[int, ...] = ()

    def compared(self) -> "Signature":
        """Give it without the parts that are only for messages."""
        return self._replace(row_sizes=())


class Entry(NamedTuple):
    """One call in a rank's ledger."""

    group: str
    seq: int  # Counts the group's collectives from 1. Sends and receives have 0.
    digest: int  # Covers every collective up to this one; a send or receive alone.
    signature: Signature
    site: Site | None = None
    splits: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # Sent, received.
    peer: int | None = None  # None for a receive from any source.
    tag: int = 0
    refused: bool = False  # The transport found that the peer's call differs.
    by_model: bool = False  # Made by a model's forward or backward pass, not by the user's line.
    checked: bool = True  # Its transport compares calls before it moves data.
    writes: bool = False  # It was under way, and has tensors to write.
    batch: int = 0  # Equal for a rank's calls that complete only together.
    thread: str = ""  # The user's thread that made it, if the cell itself did not.
    in_backward: bool = False  # Made by a backward pass.


class Entries(dict[int, Entry]):
    """Entries by `seq`, which never change. However often they are sent, they are pickled once."""

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


class Tally(NamedTuple):
    """The completed sends to one peer, or receives from one."""

    number: int = 0
    digest: int = 0
    last: Entry | None = None
    awaited: int = 0  # `number` as of the last one that the rank waited for.


@dataclass(frozen=True)
class GroupSpec:
    """All that a rank needs to join a group."""

    name: str
    ranks: Sequence[int]
    backend: str
    description: str = "undefined"
    timeout: float | None = None
    tag: str | None = None


@dataclass(frozen=True)
class GroupReport:
    """A rank's ledger for one group."""

    ranks: Sequence[int]
    issued: int = 0
    reached: int = 0  # Less than `issued` while calls stand behind the rank's wait in its stream.
    awaited: int = 0  # The last collective that the rank waited for.
    entries: Mapping[int, Entry] = field(default_factory=dict)  # Recent and open, by `seq`.
    transfers: tuple[Entry, ...] = ()  # Open sends and receives that a peer can match.
    sent: Mapping[int, Tally] = field(default_factory=dict)
    received: Mapping[int, Tally] = field(default_factory=dict)
    retired: bool = False  # Destroyed here, so a peer may have forgotten it already.
    down: bool = False  # It has failed or been aborted here.
    busy: bool = False  # The cell has a call open on it.
    gpu_threads: bool = False  # A thread of the user's has made calls on it with CUDA tensors.


@dataclass(frozen=True)
class Usage:
    calls: int = 0
    bytes_moved: int = 0
    memory: int = 0
    gpu_memory: int | None = None
    gpu_utilization: int | None = None


class SafePoint(NamedTuple):
    """Where a rank stopped: after so many of its task's steps, or calls of `safe_point`."""

    number: int
    explicit: bool = False


@dataclass(frozen=True)
class Repeats:
    """What a rank found when it compared the steps that ran again with their first run."""

    ticket: int  # That of the Recall which began it.
    compared: int = 0  # Steps that matched. Quick ones are only sampled.
    losses: bool = False  # Whether it saw any.
    noise: float = 0.0  # The most that a loss differed, as a share of it, soon after one first did.
    matched: int = 0  # The last of them.
    step: int = 0  # The first that differs,
    difference: str = ""  # and how.
    whole: bool = True  # The cell got to the last of them.
    visit: int | None = None  # After this step a visit may have made the runs differ.


@dataclass(frozen=True)
class Report:
    rank: int
    serial: int = 0  # Orders one process's reports, which travel by two routes.
    task: int = 0
    ending: Ending | None = None  # None while the task runs.
    probe: int = 0  # The last probe that it has seen.
    progress: int = 0  # Changes whenever the ledger does.
    groups: Mapping[str, GroupReport] = field(default_factory=dict)
    wait: Entry | None = None
    # The task's oldest open call that it may be waiting for unseen: one that it has polled or
    # given a timeout, a thread's, or one on a GPU, since CUDA can wait for that to free memory.
    in_flight: Entry | None = None
    waited: float = 0.0  # Seconds in `wait` so far.
    threads_calling: bool = False  # A user's thread makes calls, so more may come at any time.
    threads_running: bool = False  # One runs, and may yet make its first call.
    thread_waits: tuple[Entry, ...] = ()  # The calls in which the user's threads are blocked.
    damaged: bool = False  # A transport has failed or been aborted.
    presses: int = 0  # The last press of the stop button that has reached this task's code,
    handling: bool = False  # and whether that code is in an `except` or `finally` for it.
    safe_point: SafePoint | None = None
    steps: int = 0  # Those of the cell's training loop so far.
    turns: int = 0  # Of all its optimisers, and its marks, since the process began.
    handles: tuple[int, ...] = ()  # The signals to pass on, for which the user has a handler.
    repeats: Repeats | None = None  # Once the last restart's steps have been compared.
    halted: int = 0  # The task in which a cell began that stands at a safe point.
    pause: Pause | None = None  # It stands in the graphical debugger.
    site: Site | None = None
    in_distributed: bool = False  # Its innermost frame is torch.distributed's.
    elapsed: float = 0.0
    usage: Usage = Usage()
    unguarded: tuple[str, ...] = ()  # Each safeguard that is off on this rank, and why.

    def diagnosed_alike(self, other: "Report") -> bool:
        """Whether they differ only in their moment, and in what is just for display."""
        shown = ("serial", "probe", "waited", "steps", "turns", "site", "elapsed", "usage")
        return all(v == vars(other)[k] for k, v in vars(self).items() if k not in shown)


class Span(NamedTuple):
    """One call on the timeline. Times are seconds since the epoch, by the coordinator's clock."""

    group: str
    seq: int
    signature: Signature
    site: Site | None
    nbytes: int
    start: float
    end: float | None  # None if it never completed.
    blocked: tuple[float, float] | None  # When the rank stood waiting for it.
    peer: int | None = None
    tag: int = 0
    before: str | None = None  # Small tensors' values, with --trace.
    after: str | None = None
    by_model: bool = False  # A model made it, in a forward or backward pass.


FORWARD, BACKWARD, OPTIMISER, DATA = "forward", "backward", "optimiser", "data loading"


class Mark(NamedTuple):
    """A phase of a training step, or a range that the user named. Times are as a Span's."""

    name: str
    own: bool  # The user's.
    depth: int  # How many others it lies in.
    start: float
    end: float


class MemorySample(NamedTuple):
    """One reading of a rank's memory, in bytes. Its time is as a Span's."""

    time: float
    held: int
    most: int  # The highest that is known since the reading before.


@dataclass(frozen=True)
class Trace:
    """One rank's calls in a cell."""

    rank: int
    start: float
    end: float
    spans: Sequence[Span]
    groups: Mapping[str, Sequence[int]]
    dropped: int = 0  # Earlier calls, for which there was no room.
    marks: Sequence[Mark] = ()  # With --trace.
    marks_dropped: int = 0
    memory: Sequence[MemorySample] = ()  # With --trace,
    memory_kind: str = ""  # and what was read: "GPU memory".
