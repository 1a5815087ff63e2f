"""The numbers of `nbdist.log`, from the ranks to the coordinator and on to a chart."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

MAX_KEYS = 256
MAX_POINTS = 2_000_000
# One point, as a NumPy record.
POINT = [
    ("step", "<i8"), ("time", "<f8"), ("value", "<f8"), ("stretch", "<u4"), ("key", "<u2"),
    ("rank", "<u2"),
]  # fmt: skip
RECORD = struct.Struct("<qddIHH")  # The same, without NumPy.


class NewRun(NamedTuple):
    name: str = ""
    by_trainer: bool = False  # A library trains from step 0, which is news only after later steps.


@dataclass(frozen=True)
class Logged:
    """A batch of one rank's points, packed as they will be kept, so that a flood costs little.

    Within a batch no key's step goes back.
    """

    keys: Sequence[str] = ()
    spans: Sequence[tuple[int, int]] = ()  # Each key's first and last step.
    records: bytes = b""  # With no stretch or rank yet, and each key as its place among `keys`.
    new_run: NewRun | None = None  # Such a batch has no points.

    @classmethod
    def of(cls, points: Iterable[tuple[str, int, float, float]]) -> Self:
        """Pack each point's key, step, time and value."""
        keys: dict[str, list[int]] = {}
        pack, packed = RECORD.pack, []
        for key, step, at, value in points:
            if (known := keys.get(key)) is None:
                known = keys[key] = [len(keys), step, step]
            known[2] = step
            packed.append(pack(step, at, value, 0, known[0], 0))
        return cls(list(keys), [(a, b) for _, a, b in keys.values()], b"".join(packed))


class Run(NamedTuple):
    number: int  # From 1, in the order of their first points.
    name: str  # No other run has it.
    identity: str  # It stays the same through a folder and another cluster.


class Stretch(NamedTuple):
    """What one rank has logged in one run and one era. No key's step goes back in it."""

    run: Run | None  # None if it has no points.
    era: int  # One begins with each cell and each restore.
    rank: int
    until: float  # A restore has undone its points of any later time.


class Mark(NamedTuple):
    """An event, placed at the last point before it."""

    kind: str  # visit, snapshot or restore.
    text: str
    step: int
    time: float
    stretch: int


class Cursor(NamedTuple):
    """How much of the metrics a client has."""

    rewrites: int = 0
    end: int = 0
    revision: int = -1  # That of the stretches.


@dataclass(frozen=True)
class Points:
    cursor: Cursor
    whole: bool  # These replace all earlier ones.
    keys: Sequence[str]
    records: bytes
    stretches: Sequence[Stretch] | None  # None if they are as before.
    marks: Sequence[Mark]
    note: str  # What has been left out, to bound the memory.
