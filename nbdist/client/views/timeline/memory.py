"""Works out what the timeline says of memory: which ranks get a lane, its scale, and the peak."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from nbdist.client.views.timeline.analysis import Lane, Timeline
from nbdist.diagnostics.wording import size

_MAX_LANES = 8
_NOTABLE_BYTES = 2**20  # A cell with no marks gets lanes only if its memory moves this much.
_SMALLEST_SCALE = 2**18  # Python's own few allocations stay flat.


class Curve(NamedTuple):
    """One rank's memory. It is drawn from its lowest value, since most of it never moves."""

    lane: Lane
    lowest: int
    peak: int

    @property
    def rise(self) -> int:
        return self.peak - self.lowest


def curves(timeline: Timeline) -> dict[int, Curve]:
    """Choose the ranks to draw. Of many, those are the first and the one that peaks highest."""
    found = [
        Curve(lane, min(s.held for s in lane.memory), max(s.most for s in lane.memory))
        for lane in timeline.lanes
        if len(lane.memory) > 1
    ]
    if not any(curve.lane.marks or curve.rise >= _NOTABLE_BYTES for curve in found):
        return {}
    if len(found) > _MAX_LANES:
        found = [found[0], max(found, key=lambda curve: curve.peak)]
    return {curve.lane.rank: curve for curve in found}


def scale(drawn: dict[int, Curve]) -> int:
    """Give the bytes that a lane's height stands for, which are the same on every rank."""
    return max([_SMALLEST_SCALE, *(curve.rise for curve in drawn.values())])


def legend(drawn: dict[int, Curve]) -> str:
    return f"{next(iter(drawn.values())).lane.memory_kind} above its lowest"


def sentence(drawn: dict[int, Curve]) -> str:
    """Say where memory peaks: `GPU memory peaks at 3 GiB on rank 1, in backward, ...`."""
    if not drawn:
        return ""
    lane, _, peak = curve = max(drawn.values(), key=lambda curve: curve.peak)
    at = next(index for index, sample in enumerate(lane.memory) if sample.most == peak)
    sample = lane.memory[at]
    since = sample.time if sample.held == peak else lane.memory[max(0, at - 1)].time
    around = [m for m in lane.marks if m.start <= since and m.start < sample.time <= m.end]
    where = ""
    if mark := max(around, key=lambda mark: mark.depth, default=None):
        where = f", in “{mark.name}”" if mark.own else f", in {mark.name}"
    kind = lane.memory_kind[0].upper() + lane.memory_kind[1:]
    above = f"{size(curve.rise)} above its lowest"
    return f"{kind} peaks at {size(peak)} on rank {lane.rank}{where}: {above}."


def columns(timeline: Timeline, curve: Curve, count: int) -> list[tuple[float, float] | None]:
    """Give each equal slice of time its highest reading, and the most that it may have reached.

    Both are bytes above the lowest. Between two readings memory is taken to move evenly.
    """
    found: list[tuple[float, float] | None] = [None] * count
    for column, held, most in _pieces(timeline, curve, count):
        before = found[column] or (0, 0)
        found[column] = max(before[0], held - curve.lowest), max(before[1], most - curve.lowest)
    return found


def _pieces(timeline: Timeline, curve: Curve, count: int) -> Iterator[tuple[int, float, float]]:
    per_second = count / timeline.seconds
    for a, b in pairwise(curve.lane.memory):
        left, right = ((sample.time - timeline.start) * per_second for sample in (a, b))
        slope = (b.held - a.held) / max(right - left, 1e-9)
        for column in range(min(max(0, int(left)), count - 1), min(int(right), count - 1) + 1):
            first = a.held + slope * max(0, column - left)
            held = max(first, b.held - slope * max(0, right - column - 1))
            held = min(held, max(a.held, b.held))  # Both readings may lie past the last column.
            yield column, held, b.most if b.most > max(a.held, b.held) else held
