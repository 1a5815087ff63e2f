"""A timeline in words: one sentence, and the form for a terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nbdist import ranksets
from nbdist.diagnostics import wording
from nbdist.diagnostics.wording import counted, duration
from nbdist.notebook.display.timeline.analysis import Lane, Part, Timeline
from nbdist.protocol.reports import Span

_NOTABLE_SHARE = 0.1
_MOST_OF_THE_WAITING = 0.7
_COLUMNS = 48
_MOST_DIAGRAMS = 6


def sentence(timeline: Timeline) -> str:
    """`ranks 0-2 spent 61% of the cell waiting for rank 3`"""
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
    if blame and max(blame.values()) > _MOST_OF_THE_WAITING * waiting:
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


def extent(timeline: Timeline, cell: int | None) -> str:
    """`cell 3 · 1.2 s · 8 calls`"""
    parts = [f"cell {cell}"] * (cell is not None)
    parts += [duration(timeline.seconds), counted(len(timeline.calls), "call")]
    if timeline.dropped:
        parts.append(f"{counted(timeline.dropped, 'earlier call')} not kept")
    return " · ".join(parts)


def heading(span: Span, cell: int | None) -> str:
    return ", ".join(
        filter(None, [wording.name_of(span.signature), wording.place(span.site, cell)])
    )


def diagrams(timeline: Timeline) -> list[Sequence[Part]]:
    """The first calls whose values were recorded. A loop's later rounds would add little."""
    found: dict[object, Sequence[Part]] = {}
    recorded = [c for c in timeline.calls if any(p.span.after for p in c)]
    for parts in sorted(recorded, key=lambda parts: parts[0].ready):
        key = parts[0].span.site, parts[0].span.signature, tuple(part.rank for part in parts)
        found.setdefault(key if len(recorded) > _MOST_DIAGRAMS else parts[0], parts)
    return list(found.values())[:_MOST_DIAGRAMS]


def shares(timeline: Timeline, lane: Lane, columns: int) -> list[list[float]]:
    """For each of equal slices of time, how much of it was waiting, and how much transferring."""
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


def text(timeline: Timeline, cell: int | None) -> str:
    lines = [f"{sentence(timeline)} ({extent(timeline, cell)})"]
    width = len(str(timeline.lanes[-1].rank))
    for lane in timeline.lanes:
        bar = "".join(_symbols(timeline, lane))
        lines.append(f"rank {lane.rank:<{width}} |{bar}| waited {duration(lane.waiting)}")
    lines.append("= computing   . waiting for peers   # transferring")
    for parts in diagrams(timeline):
        lines.append(heading(parts[0].span, cell))
        lines += wording.table(
            (p.rank, [p.span.before or "—", "→", p.span.after or "—"]) for p in parts
        )
    return "\n".join(lines).encode(errors="replace").decode()


def _symbols(timeline: Timeline, lane: Lane) -> Iterator[str]:
    for column, (waiting, moving) in enumerate(shares(timeline, lane, _COLUMNS)):
        middle = timeline.start + (column + 0.5) * timeline.seconds / _COLUMNS
        most = max((1 - waiting - moving, "="), (waiting, "."), (moving, "#"))[1]
        yield most if lane.start <= middle <= lane.end else " "
