"""The numbers of `nbdist.log`, from the ranks to the coordinator and on to a chart."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

MAX_KEYS = 256
MAX_POINTS = 2_000_000
# One point, as a NumPy record. A run begins with each cell and each restore.
POINT = [
    ("step", "<i8"), ("time", "<f8"), ("value", "<f8"), ("run_id", "<u4"), ("key", "<u2"),
    ("rank", "<u2"),
]  # fmt: skip
RECORD = struct.Struct("<qddIHH")  # The same, without NumPy.


@dataclass(frozen=True)
class Logged:
    """A batch of one rank's points, packed as they will be kept, so that a flood costs little."""

    keys: Sequence[str]
    records: bytes  # With no run or rank yet, and with each key as its place among `keys`.

    @classmethod
    def of(cls, points: Iterable[tuple[str, int, float, float]]) -> Self:
        """Pack each point's key, step, time and value."""
        keys: dict[str, int] = {}
        pack, number = RECORD.pack, keys.setdefault
        packed = [
            pack(step, at, value, 0, number(k, len(keys)), 0) for k, step, at, value in points
        ]
        return cls(list(keys), b"".join(packed))


class Mark(NamedTuple):
    kind: str  # visit, snapshot or restore.
    text: str
    step: int  # The last that had been logged.
    run_id: int


@dataclass(frozen=True)
class Points:
    cursor: tuple[int, int]
    whole: bool  # These replace all earlier ones.
    keys: Sequence[str]
    records: bytes
    marks: Sequence[Mark]
    thinned: bool
