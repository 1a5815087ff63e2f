"""The numbers of `nbdist.log`, from the ranks to the coordinator and on to a chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MAX_KEYS = 256
MAX_POINTS = 2_000_000
# One point, as a NumPy record. A run begins with each cell and each restore.
POINT = [
    ("step", "<i8"), ("time", "<f8"), ("value", "<f8"), ("run_id", "<u4"), ("key", "<u2"),
    ("rank", "<u2"),
]  # fmt: skip


@dataclass(frozen=True)
class Logged:
    points: Sequence[tuple[str, int, float, float]]  # Each one's key, step, time and value.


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
