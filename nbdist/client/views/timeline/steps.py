"""Works out where an average training step's time went, by phase and by the user's ranges.

A step runs from the end of one optimiser's step to the end of the next, and the first from the
cell's start.
"""

import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, starmap
from typing import NamedTuple

from nbdist.client.views.timeline.analysis import Lane, Timeline
from nbdist.protocol.reports import BACKWARD, FORWARD, OPTIMISER, Mark

_NOTABLE_SHARE = 0.05  # Of a step: a rank that computes this much longer than usual is named.
_SLOW_START = 2  # A first step that takes this many times as long as the others is named.
UNMARKED = "other code"


class Time(NamedTuple):
    """A stretch of time, divided into three numbers of seconds."""

    computing: float = 0.0
    transferring: float = 0.0
    waiting: float = 0.0

    @staticmethod
    def total(some: Iterable["Time"], divisor: float = 1) -> "Time":
        return Time(*(sum(column) / divisor for column in zip(*some, strict=True)))


class Row(NamedTuple):
    """One name's time in a step, as the mean of all steps and ranks."""

    name: str
    own: bool
    time: Time
    slowest: tuple[int, float] | None  # A rank, and how much longer than the others it computes.


@dataclass
class Steps:
    count: int
    time: Time
    rows: list[Row] = field(default_factory=list)
    # By those who were late: how long each rank waited for them in a step.
    waits: dict[tuple[int, ...], dict[int, float]] = field(default_factory=dict)
    slow_first: float | None = None  # The first step's seconds, if it is far slower than the rest.


def of(timeline: Timeline) -> Steps | None:
    """Average the steps of the ranks that took any, or give None if none did."""
    by_name: dict[tuple[str, bool], dict[int, Time]] = defaultdict(dict)
    waits: dict[tuple[int, ...], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    wholes, unmarked, counts, firsts = {}, {}, [], []
    for lane in timeline.lanes:
        edges, marks = _whole_steps(lane, timeline.dropped > 0 or lane.marks_dropped > 0)
        if (count := len(edges) - 1) < 1:
            continue
        start, end = edges[0], max([edges[-1], *(mark.end for mark in marks)])
        meter = _Meter(lane)
        counts.append(count)
        firsts.append(edges[1] - start)
        wholes[lane.rank] = Time.total([meter.between(start, end)], count)
        unmarked[lane.rank] = Time.total(starmap(meter.between, _gaps(marks, start)), count)
        for key, times in _by_name(marks, meter).items():
            by_name[key][lane.rank] = Time.total(times, count)
        for part in lane.parts:
            if part.late and (waited := min(part.moving, end) - max(part.stood, start)) > 0:
                waits[part.late][lane.rank] += waited / count
    if not wholes:
        return None
    time = Time.total(wholes.values(), len(wholes))
    if max(map(sum, unmarked.values())) > _NOTABLE_SHARE * sum(time):
        by_name[UNMARKED, False] = unmarked
    rows = [
        Row(*key, Time.total(own.values(), len(wholes)), _slowest(own, list(wholes), sum(time)))
        for key, own in by_name.items()
    ]
    count, first = max(counts), statistics.mean(firsts)
    is_slow = count > 1 and first > _SLOW_START * (sum(time) * count - first) / (count - 1)
    return Steps(count, time, rows, waits, first if is_slow else None)


def _whole_steps(lane: Lane, cut: bool) -> tuple[list[float], Sequence[Mark]]:
    """Give the edges of a lane's steps, and their marks. Optimisers in a row make one step."""
    ends: list[float] = []
    passed = True
    for mark in sorted((mark for mark in lane.marks if not mark.own), key=lambda mark: mark.end):
        if mark.name == OPTIMISER:
            ends[len(ends) - (not passed) :] = [mark.end]
        passed = mark.name != OPTIMISER and (passed or mark.name in (FORWARD, BACKWARD))
    start = ends.pop(0) if cut and ends else lane.start  # The first may lack its beginning.
    if not ends:
        return [], ()
    # A range around a whole step ends just after it, and one around the loop is no part of a step.
    second = ends[1] if len(ends) > 1 else lane.end
    inside = [m for m in lane.marks if start <= m.start < ends[-1]]
    return [start, *ends], [m for m in inside if not (m.start < ends[0] and m.end > second)]


def _gaps(marks: Sequence[Mark], start: float) -> Iterator[tuple[float, float]]:
    """Give the stretches that no mark covers, from `start` to the last one."""
    for mark in marks:
        if mark.start > start:
            yield start, mark.start
        start = max(start, mark.end)


def _by_name(marks: Sequence[Mark], meter: "_Meter") -> dict[tuple[str, bool], list[Time]]:
    found: dict[tuple[str, bool], list[Time]] = defaultdict(list)
    until: dict[tuple[str, bool], float] = {}
    for mark in marks:
        key = mark.name, mark.own
        if mark.start >= until.get(key, mark.start):  # Else it is inside one of the same name.
            until[key] = mark.end
            found[key].append(meter.between(mark.start, mark.end))
    return found


def _slowest(own: dict[int, Time], ranks: list[int], step: float) -> tuple[int, float] | None:
    computing = {rank: own.get(rank, Time()).computing for rank in ranks}
    rank = max(computing, key=computing.__getitem__)
    most = computing.pop(rank)
    excess = most - statistics.median(computing.values()) if computing else 0.0
    return (rank, excess) if excess > _NOTABLE_SHARE * step else None


class _Meter:
    """Divides any stretch of a lane into computing, transferring and waiting."""

    def __init__(self, lane: Lane) -> None:
        blocked = sorted((p.stood, p.moving, p.resumed) for p in lane.parts if p.resumed > p.stood)
        self._blocked = [(lane.start, lane.start, lane.start), *blocked]
        self._waited = [0.0, *accumulate(moving - stood for stood, moving, _ in self._blocked)]
        self._moved = [0.0, *accumulate(resumed - moving for _, moving, resumed in self._blocked)]
        self._starts = [stood for stood, _, _ in self._blocked]

    def between(self, start: float, end: float) -> Time:
        (moved, waited), (moved_before, waited_before) = self._until(end), self._until(start)
        moved, waited = moved - moved_before, waited - waited_before
        return Time(max(0.0, end - start - moved - waited), moved, waited)

    def _until(self, time: float) -> tuple[float, float]:
        at = max(0, bisect_right(self._starts, time) - 1)
        stood, moving, resumed = self._blocked[at]
        moved, waited = max(0.0, min(time, resumed) - moving), max(0.0, min(time, moving) - stood)
        return self._moved[at] + moved, self._waited[at] + waited
