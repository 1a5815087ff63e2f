"""Work for a rank's main thread, and what comes of it. These travel through ipyparallel."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdist.protocol.models import ModelKey, Repair
from nbdist.protocol.reports import Entry, GroupSpec, Report, Site
from nbdist.protocol.timestamps import Timestamp

MESSAGE_TYPE = "nbdist"
DIGEST = "nbdist_digest"  # In a display's metadata: of the whole value, which its text may shorten.

Autoreload = Sequence[tuple[str, str]]  # The notebook's setting, as magics and their lines.


@dataclass(frozen=True)
class Address:
    """Where one of this user's other processes finds its pipe."""

    pid: int
    descriptor: int
    inode: int


@dataclass(frozen=True)
class Payload:
    """Describes a run of bytes: a manifest, a skeleton, then the blocks.

    They come from `address` if there is one, and else as frames beside the payload.
    """

    nbytes: int
    manifest_bytes: int
    skeleton_bytes: int
    name: str
    address: Address | None = None


@dataclass(frozen=True)
class Ping:
    """Answered with Pong, which shows that both of ipyparallel's routes are connected."""


@dataclass(frozen=True)
class Pong:
    pass


@dataclass(frozen=True)
class RunCell:
    code: str
    number: int
    first_line: int = 1
    trace: bool = False
    autoreload: Autoreload = ()
    setup: bool = False


@dataclass(frozen=True)
class Paused:
    """The value of a task that stands at a safe point. Its cell goes on in a Resume."""


@dataclass(frozen=True)
class Resume:
    abandon: bool = False  # End the cell there instead, as if it had been released.


@dataclass(frozen=True)
class CallFunction:
    payload: Payload  # (function, args, kwargs)
    autoreload: Autoreload = ()


@dataclass(frozen=True)
class Push:
    """Unpack variables and hold them back, so that all ranks get them or none does."""

    payload: Payload
    autoreload: Autoreload = ()


@dataclass(frozen=True)
class Deliver:
    """Keep these frames for a Push or CallFunction that will come with none of its own."""

    first: bool  # Drop any that an abandoned transfer has left.


@dataclass(frozen=True)
class Continue:
    """Send the next frames of the last Pull's or CallFunction's payload."""


@dataclass(frozen=True)
class Commit:
    """Bind what Push holds, or drop it. Also frees what a pull lent to the notebook."""

    keep: bool


@dataclass(frozen=True)
class Look:
    """For each name: None if it is missing, else whether it is sharded."""

    names: Sequence[str]


@dataclass(frozen=True)
class Pull:
    name: str
    send: bool  # Otherwise the rank only takes part in gathering shards.
    evaluated: bool = False  # Take what Evaluate holds, and not a variable.


@dataclass(frozen=True)
class Evaluate:
    """Hold its value for a Pull. Answered with whether it is sharded, or with a Failure."""

    expression: str


@dataclass(frozen=True)
class Show:
    """Answered with a pickled Summary. The value is held for FetchChunks."""

    expression: str


@dataclass(frozen=True)
class FetchChunks:
    """Answered with a pickled dict: a Chunk for each of these that the rank still has."""

    chunks: Sequence[tuple[tuple[str, ...], int]]  # A part's path, and the chunk's number.
    last: bool  # Let go of the value.


@dataclass(frozen=True)
class ListMemory:
    """Answered with Holdings."""


@dataclass(frozen=True)
class FreeMemory:
    """Answered with Freed."""


@dataclass(frozen=True)
class Assist:
    """Tab completion, or help for the name at the cursor."""

    code: str
    cursor: int
    detail: int | None = None  # None completes.


@dataclass(frozen=True)
class PostMortem:
    """Answered with whether the rank had anything to debug."""


@dataclass(frozen=True)
class FetchTrace:
    """Answered with a pickled Trace, which is too large for the coordinator to open."""


@dataclass(frozen=True)
class QueryState:
    """Answered with StateReply."""

    failed_task: int


@dataclass(frozen=True)
class StateReply:
    groups: Sequence[GroupSpec]
    group_count: int
    own_calls: Sequence[Entry] = ()  # Those of the failed task's that may have no match.
    gpu_calls: Sequence[Entry] = ()  # Open calls of any task whose kernels may be stuck.


@dataclass(frozen=True)
class Reconfigure:
    """Join, or rejoin, exactly these groups. Answered with Configured."""

    generation: int
    groups: Sequence[GroupSpec]
    group_count: int
    intact: Collection[str] = ()  # Those of them that are left as they are.
    # For the others, by their names in the ledger: the last collective on which all ranks agreed.
    matched: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Configured:
    transport: str
    note: str = ""


@dataclass(frozen=True)
class Inspect:
    """Answered with an Inventory."""

    names: Collection[str] = ()  # Variables that some rank lacks.
    checksums: bool = True  # These read every weight.


@dataclass(frozen=True)
class RepairModels:
    """Answered with what went wrong, by model."""

    repairs: Mapping[ModelKey, Repair]


@dataclass(frozen=True)
class Task:
    id: int
    work: Any
    directory: str | None = None  # The notebook's, when it has changed.
    path: Sequence[str] | None = None


@dataclass(frozen=True)
class Failure:
    summary: str
    traceback: str
    missing_name: str | None = None
    fatal: bool = False  # Only a new process helps.
    whole_traceback: str = ""  # With the libraries' frames.


@dataclass(frozen=True)
class Finished:
    report: Report
    value: Any = None
    failure: Failure | None = None
    where: Site | None = None  # The user's line at which it was cut short.


@dataclass(frozen=True)
class Printed:
    """Each piece is one print or part of one, so that a table's lines stay together."""

    task: int
    pieces: Sequence[str]
    timestamps: Sequence[Timestamp] = ()  # One for each piece.
    digests: Mapping[int, str] = field(default_factory=dict)  # Of the tensors that a piece cuts.


@dataclass(frozen=True)
class Displayed:
    task: int
    data: Mapping[str, Any]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    update: bool = False
    timestamp: Timestamp | None = None


@dataclass(frozen=True)
class Cleared:
    task: int
    wait: bool = False


@dataclass(frozen=True)
class Prompt:
    task: int
    text: str
    password: bool = False


Output = Printed | Displayed | Cleared
