"""Sums a timeline up, in a sentence or two and a table."""

from collections import defaultdict
from collections.abc import Sequence

from nbdist import ranksets
from nbdist.client.views.document import Table
from nbdist.client.views.timeline.analysis import Lane, Part, Timeline
from nbdist.client.views.timeline.steps import Row, Steps
from nbdist.diagnostics.wording import counted, duration

_NOTABLE_SHARE = 0.1
_MAX_OF_THE_WAITING = 0.7
_MAX_DIAGRAMS = 6
_MAX_OWN_RANGES = 8
_MAX_MARKED_LANES = 8
_NEARLY = 0.9


def sentence(timeline: Timeline) -> str:
    """Say where the time went: `ranks 0-2 spent 61% of the cell waiting for rank 3`."""
    lanes = timeline.lanes
    everyone = ranksets.named(lane.rank for lane in lanes)
    if not timeline.calls:
        return f"{everyone} made no calls to other ranks"
    period = f"the last {duration(timeline.seconds)}" if timeline.dropped else "the cell"
    blame: dict[tuple[int, ...], float] = defaultdict(float)
    for lane in lanes:
        for late, seconds in lane.waited_for.items():
            blame[late] += seconds
    waiting = sum(lane.waiting for lane in lanes)
    if blame and max(blame.values()) > _MAX_OF_THE_WAITING * waiting:
        late = max(blame, key=lambda ranks: blame[ranks])
        waits = {lane.rank: lane.waited_for.get(late, 0.0) for lane in lanes}
        longest = max(waits.values())
        held = {rank: seconds for rank, seconds in waits.items() if seconds >= longest / 2}
        share = sum(held.values()) / len(held) / timeline.seconds
        if share >= _NOTABLE_SHARE:
            who, whom = ranksets.named(held), ranksets.named(late)
            return f"{who} spent {share:.0%} of {period} waiting for {whom}"
    whole = max(sum(lane.end - lane.start for lane in lanes), 1e-9)
    moving = sum(lane.transferring for lane in lanes) / whole
    return (
        f"{everyone} spent {max(0, 1 - moving - waiting / whole):.0%} of {period} computing, "
        f"{waiting / whole:.0%} waiting for peers and {moving:.0%} transferring"
    )


def step_sentences(steps: Steps) -> str:
    """Say where a step's time went, and for whom the ranks waited in it."""
    whole = max(sum(steps.time), 1e-9)
    computing, moving, waiting = (f"{seconds / whole:.0%}" for seconds in steps.time)
    took = "The step took" if steps.count == 1 else f"{steps.count:,} steps took on average"
    words = f"{took} {duration(whole)}: {computing} compute, {moving} communication"
    words += f" and {waiting} waiting"
    blame = {late: sum(waits.values()) for late, waits in steps.waits.items()}
    if not blame or waiting == "0%":
        return f"{words}."
    late = max(blame, key=blame.__getitem__)
    if blame[late] <= _MAX_OF_THE_WAITING * sum(blame.values()):
        return f"{words}, for no one rank in particular."
    words += f", mostly for {ranksets.named(late)}."
    slow = [(row, row.slowest[1]) for row in steps.rows if row.slowest and row.slowest[0] in late]
    if not slow:
        return words
    most = max(excess for _, excess in slow)
    # Of ranges inside one another, the innermost says the most.
    row, excess = min((e for e in slow if e[1] >= _NEARLY * most), key=lambda e: sum(e[0].time))
    who = f"Rank {row.slowest and row.slowest[0]}"
    return f"{words} {who} spends {duration(excess)} more than the others in {_name(row)}."


def slow_start(steps: Steps) -> str:
    """Say so if the first step, which includes any set-up, makes the mean a poor guide."""
    if (first := steps.slow_first) is None:
        return ""
    others = (sum(steps.time) * steps.count - first) / (steps.count - 1)
    return (
        f"The first step took {duration(first)}, from the cell's start, and "
        f"{'the second' if steps.count == 2 else 'later ones on average'} {duration(others)}."
    )


def step_table(steps: Steps) -> Table:
    """List a step's phases and ranges. A range's time includes that of the ranges inside it."""
    own = sorted((row for row in steps.rows if row.own), key=lambda row: -sum(row.time))
    left_out, whole = own[_MAX_OWN_RANGES:], max(sum(steps.time), 1e-9)
    hidden = {row.name for row in left_out}
    rows = []
    for row in (row for row in steps.rows if not (row.own and row.name in hidden)):
        times = [duration(seconds) if seconds >= 5e-7 else "—" for seconds in row.time]
        slowest = f"rank {row.slowest[0]}, +{duration(row.slowest[1])}" if row.slowest else ""
        share = f"{sum(row.time) / whole:.0%}"
        rows.append([_name(row), duration(sum(row.time)), share, *times, slowest])
    if left_out:
        rows.append([f"… and {counted(len(left_out), 'shorter range')}"])
    columns = ["In a step", "Time", "Share", "Compute", "Communication", "Waiting", "Slowest"]
    return Table(columns, rows)


def _name(row: Row) -> str:
    return f"“{row.name}”" if row.own else row.name


def mark_rows(timeline: Timeline) -> dict[int, int]:
    """Count each lane's rows of marks. Of many ranks, the first and the most awaited get some."""
    lanes = [lane for lane in timeline.lanes if lane.marks]
    if len(lanes) > _MAX_MARKED_LANES:
        lanes = [lanes[0], min(lanes, key=lambda lane: lane.waiting)]
    return {lane.rank: min(3, 1 + max(mark.depth for mark in lane.marks)) for lane in lanes}


def extent(timeline: Timeline, cell: int | None) -> str:
    """Say what the timeline covers: `cell 3 · 1.2 s · 8 calls`."""
    parts = [] if cell is None else [f"cell {cell}"]
    parts += [duration(timeline.seconds), counted(len(timeline.calls), "call")]
    if timeline.dropped:
        parts.append(f"{counted(timeline.dropped, 'earlier call')} not kept")
    if lost := max(lane.marks_dropped for lane in timeline.lanes):
        parts.append(f"{counted(lost, 'earlier mark')} not kept")
    return " · ".join(parts)


def diagrams(timeline: Timeline) -> list[Sequence[Part]]:
    """Choose the first calls with recorded values, but not a model's or a loop's later ones."""
    found: dict[object, Sequence[Part]] = {}
    recorded = [
        c for c in timeline.calls if any(p.span.after for p in c) and not c[0].span.by_model
    ]
    for parts in sorted(recorded, key=lambda parts: parts[0].ready):
        key = parts[0].span.site, parts[0].span.signature, tuple(part.rank for part in parts)
        found.setdefault(key if len(recorded) > _MAX_DIAGRAMS else parts[0], parts)
    return list(found.values())[:_MAX_DIAGRAMS]


def shares(timeline: Timeline, lane: Lane, columns: int) -> list[list[float]]:
    """Measure the shares of waiting and of transferring in each of equal slices of time."""
    found = [[0.0, 0.0] for _ in range(columns + 1)]
    origin, scale = timeline.start, columns / timeline.seconds
    for part in lane.parts:
        for kind, start, end in ((0, part.stood, part.moving), (1, part.moving, part.resumed)):
            if end > start:
                left, right = (start - origin) * scale, (end - origin) * scale
                column = int(left)
                while right > column + 1:
                    found[column][kind] += column + 1 - left
                    left = column = column + 1
                found[column][kind] += right - left
    return found[:columns]
