"""A rank's tasks for snapshots and set-up cells, and its answers.

Bad input is answered with a Refusal, and changes nothing.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbdist.protocol.reports import GroupSpec
from nbdist.protocol.work import Kind, Work


@dataclass(frozen=True)
class Refusal:
    text: str
    later: bool = False  # Only not at this safe point. The next is tried, and nothing is said.


class Buffer(NamedTuple):
    """Names a snapshot in memory."""

    serial: int
    size: int  # How many ranks took it.


class StoredCell(NamedTuple):
    """A set-up cell, as a folder has it."""

    code: str
    ranks: Sequence[int] | None  # None means all.
    names: Collection[str]


class JobCell(NamedTuple):
    """The cell that a snapshot can go on with."""

    code: str
    first_line: int
    ranks: Sequence[int] | None  # None means all.
    restarts: int = 0
    command: str = ""  # That of `nbdist run`, if the code is its script.


@dataclass(frozen=True)
class Save(Work["Saved | Refusal"], kind=Kind.ON_VARIABLES):
    """Copy these variables into memory that outlives the rank."""

    names: Sequence[str]
    buffer: Buffer
    by_user: bool = True
    folder: str | None = None  # It will be written there, and at once if memory is short.
    cell: JobCell | None = None  # That which is halted, or is about to begin.
    must_resume: bool = False  # Refuse a snapshot from which that cell could not go on.
    stopped: bool = False  # That cell has been stopped instead, and may since have been given up.
    halted: bool = False  # A cell stands at a safe point.
    kept: Sequence[Buffer] = ()  # Those that must stand, newest first. It replaces any other.
    continues: str = ""  # Its run, if the job has one. Else the variables tell,
    new_run: str = ""  # or they begin this one.


@dataclass(frozen=True)
class Saved:
    nbytes: int
    built: Collection[str]  # Those of the names that only a cell can make.
    absent: Collection[str]  # Those that this rank does not have.
    names: Sequence[str] = ()  # Those that it chose, if it was given none.
    unresumable: str = ""  # Why the cell could not go on from it.
    run: str = ""


class Health(NamedTuple):
    """The signs by which a snapshot is suspected of a divergence."""

    peak: float = 0.0  # The largest magnitude of a weight.
    nans: int = 0  # How many of its variables' tensors hold NaN.


@dataclass(frozen=True)
class Seal(Work["Sealed"], kind=Kind.CONCURRENT):
    """Finish and check the snapshot that was last saved, while the cell may go on."""

    folder: str | None  # It is to be written there, if that is free or holds one of `runs`.
    runs: Collection[str]


@dataclass(frozen=True)
class Sealed:
    health: Health = field(default_factory=Health)
    nan: str = ""  # The key of a weight that holds NaN.
    obstacle: str = ""  # Why it may not be written to that folder.
    has_gradients: bool = False
    void: bool = False  # It is not as the variables were. The next will be.


@dataclass(frozen=True)
class Discard(Work[None], kind=Kind.ON_VARIABLES):
    """Free every snapshot in memory."""


@dataclass(frozen=True)
class Locate(Work["Found | Refusal"], kind=Kind.ON_VARIABLES):
    """Open a snapshot, and check that it is whole."""

    source: Buffer | str
    back: int = 0  # In a folder, so many before its last.


@dataclass(frozen=True)
class Found:
    names: Sequence[str]
    lacking: Collection[str]  # Those that a cell has yet to make here.
    size: int
    time: float
    run: str = ""
    setup: Sequence[StoredCell] = ()
    obstacle: str = ""  # Why its image cannot be read, so that only its named variables can.
    groups: Sequence[GroupSpec] = ()  # Those that its image refers to.
    needs_set_up: bool = False  # Its image refers to objects that only a set-up cell can make.
    cell: JobCell | None = None  # A folder's, with its steps and how often it was written.
    steps: int = 0
    every: float | None = None
    metrics: bytes = b""  # A folder's, from rank 0 alone.


@dataclass(frozen=True)
class MakeWay(Work[None], kind=Kind.ON_VARIABLES):
    """Set aside what the set-up cells made, and bind what they need, before they are replayed."""

    names: Collection[str]


@dataclass(frozen=True)
class Check(Work[Refusal | None], kind=Kind.ON_VARIABLES):
    """Get ready to put back the snapshot that was located, and say why if it does not fit."""

    whole: bool = False  # Its image, and not only its named variables.
    resumes: bool = False  # Its cell is to go on.


@dataclass(frozen=True)
class Apply(Work[list[str]]):
    """Put that snapshot back, and give what could not be carried over. No press interrupts it."""

    outdated_groups: Collection[str] = ()


@dataclass(frozen=True)
class Recall(Work["Recalled"]):
    """Have the cell that is resumed next compare its steps with those after this snapshot."""

    serial: int
    steps: int  # How many the cell had taken by then.
    ticket: int


@dataclass(frozen=True)
class Recalled:
    repeated: int | None  # None if this host has no record of that snapshot.


@dataclass(frozen=True)
class Abandon(Work[None]):
    """Give up any restore or resume that has begun, and put the variables back as they were."""

    outdated_groups: Collection[str] = ()


@dataclass(frozen=True)
class GetOffer(Work["Offer"]):
    """Say whether a stopped cell could go on."""


@dataclass(frozen=True)
class Offer:
    code: str = ""  # Of the cell that was last stopped at a safe point.
    steps: int = 0
    obstacle: str = ""


@dataclass(frozen=True)
class TakeOffer(Work[None], kind=Kind.ON_VARIABLES):
    """Get that cell ready to go on."""


@dataclass
class Flow:
    """What a cell does with names."""

    binds: set[str] = field(default_factory=set)
    needs: set[str] = field(default_factory=set)  # It reads these before it binds them.
    groups: set[str] = field(default_factory=set)  # Process groups that it made, if it has run.


# The stages of writing a snapshot to a folder.

PieceKey = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class ListPieces(Work[Mapping[PieceKey, tuple[bytes, int]]], kind=Kind.CONCURRENT):
    """Give a digest and a size, by each piece's key and offsets."""

    buffer: Buffer


@dataclass(frozen=True)
class WritePieces(Work[bytes], kind=Kind.CONCURRENT):
    """Write this rank's share, and give a pickled account of it."""

    buffer: Buffer
    folder: str
    part: str  # The subfolder.
    pieces: Collection[PieceKey]  # Those that go under their plain keys,
    own: Collection[PieceKey]  # and those that differ from another rank's of the same key.


@dataclass(frozen=True)
class Publish(Work[bool], kind=Kind.CONCURRENT):
    """Put a written snapshot in the place of the folder's last, and remove the oldest."""

    folder: str
    part: str
    accounts: Sequence[bytes]
    manifest: Mapping[str, object]
    keep: int | None  # How many it is to hold, if not as many as before.
    metrics: bytes = b""
