"""Draws the timeline as a Document, of a size that does not grow with the number of calls."""

from collections.abc import Iterator, Sequence

from nbdist import gc_pause, ranksets
from nbdist.client.views import svg
from nbdist.client.views.document import Document, Figure
from nbdist.client.views.markup import Markup, tag
from nbdist.client.views.timeline import steps, summary
from nbdist.client.views.timeline.analysis import Lane, Part, Timeline
from nbdist.diagnostics import wording
from nbdist.diagnostics.wording import duration

_WIDTH, _LEFT, _RIGHT, _AXIS = 580, 56, 84, 22  # It fits a window of 800 px.
_MARK = 15
_SPAN = _WIDTH - _LEFT - _RIGHT
_MAX_DRAWN = 800  # With more parts than this, columns show shares of time.
_MAX_COLUMNS, _MAX_CELLS = 190, 2000
_MAX_DIAGRAM_ROWS = 8
_MAX_MARKS = 50
_TEXT_COLUMNS = 48
# One letter for each kind of shape: computing, waiting, transferring, join, mark, the user's own.
_STYLE = Markup(
    "<style>.c{fill:#888;opacity:.25}.w{fill:url(#w)}.t{fill:#3d8bd9}.j{fill:none;stroke:#858585}"
    ".m{fill:#cfe6d4;stroke:#666;stroke-width:.5}.o{fill:#e6dcf5}</style>"
    '<pattern id="w" width="6" height="6" patternUnits="userSpaceOnUse" '
    'patternTransform="rotate(45)"><path d="M0 0h6v6H0z" fill="#f6d9a6"/>'
    '<path d="M0 0h2v6H0z" fill="#d98a0b"/></pattern>'
)
_LEGEND = (("c", "computing", 0), ("w", "waiting for peers", 110), ("t", "transferring", 260))


class Picture(Document):
    """A timeline's document. It keeps the calls, which a notebook sends to its live view."""

    @gc_pause.paused()
    def __init__(self, timeline: Timeline, cell: int | None) -> None:
        super().__init__(styles=["document", "timeline"])
        self.timeline, self.cell = timeline, cell
        step = steps.of(timeline)
        headline = summary.sentence(timeline) if step is None else summary.step_sentences(step)
        extent = summary.extent(timeline, cell)
        head = tag("div.summary", tag("b", headline), " ", tag("div", extent))
        image = svg.embedded(lanes(timeline), "A lane for each rank")
        self.blocks.append(Figure(head, [f"{headline} ({extent})"]))
        self.blocks.append(Figure(image, list(_text_lanes(timeline)), live=True))
        if step is not None:
            self.blocks.append(summary.step_table(step))
        diagrams = [_diagram(parts, cell) for parts in summary.diagrams(timeline)]
        drawn = tag("div.diagrams", *(each.drawn for each in diagrams))
        self.blocks.append(Figure(drawn, [line for each in diagrams for line in each.written]))


def lanes(timeline: Timeline) -> Markup:
    pitch = max(12, min(28, 420 // len(timeline.lanes)))
    height = pitch - 1 if pitch < 13 else round(pitch * 0.75)
    rows, tops, bottom = summary.mark_rows(timeline), {}, _AXIS
    for lane in timeline.lanes:
        tops[lane.rank] = bottom + _MARK * rows.get(lane.rank, 0)
        bottom = tops[lane.rank] + pitch
    exact = sum(len(lane.parts) for lane in timeline.lanes) <= _MAX_DRAWN
    shapes = [_STYLE]
    for step, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        label = duration(timeline.seconds * step / 4) if step else "0"
        shapes.append(svg.text(_LEFT + _SPAN * step / 4, 14, label, anchor))
    for lane in timeline.lanes:
        top, share = tops[lane.rank], f"{lane.waiting / timeline.seconds:.0%} waiting"
        left, right = _x(timeline, lane.start), _x(timeline, lane.end)
        shapes.append(svg.text(4, top + height / 2 + 4, f"rank {lane.rank}"))
        shapes.append(svg.text(_WIDTH, top + height / 2 + 4, share, "end"))
        shapes.append(svg.box(left, right, top, top + height, class_="c"))
        shapes += (_stretches if exact else _columns)(timeline, lane, top, height)
        shapes += _marks(timeline, lane, top, rows.get(lane.rank, 0))
    for parts in timeline.calls if exact else ():
        if len(parts) > 1 and parts[0].span.end is not None:
            points = (f"{_x(timeline, p.ready):.1f},{tops[p.rank] + height / 2}" for p in parts)
            shapes.append(svg.path(f"M{' '.join(points)}", class_="j"))
    for kind, name, offset in _LEGEND:
        left = _LEFT + offset
        shapes.append(svg.box(left, left + 18, bottom + 4, bottom + 15, class_=kind))
        shapes.append(svg.text(left + 24, bottom + 13, name))
    return svg.image(_WIDTH, bottom + 20, shapes)


def _stretches(timeline: Timeline, lane: Lane, top: float, height: float) -> Iterator[Markup]:
    for part in lane.parts:
        stood, moving, resumed = (_x(timeline, t) for t in (part.stood, part.moving, part.resumed))
        if moving > stood:
            yield svg.box(stood, moving, top, top + height, class_="w")
        if resumed > moving:
            yield svg.box(moving, max(resumed, moving + 2), top, top + height, class_="t")


def _marks(timeline: Timeline, lane: Lane, top: float, rows: int) -> Iterator[Markup]:
    """Draw a lane's marks above it. Leaving out those too narrow to see bounds the size."""
    for mark in lane.marks if rows else ():
        left, right = _x(timeline, mark.start), _x(timeline, mark.end)
        if mark.depth < rows and right - left >= (1 if len(lane.marks) <= _MAX_MARKS else 8):
            y = top - _MARK * (rows - mark.depth)
            yield svg.box(left, right, y, y + _MARK - 1, class_="m o" if mark.own else "m")
            fits = int(right - left - 1) // svg.LETTER
            if words := mark.name if len(mark.name) <= fits else mark.name[: min(1, fits)].upper():
                yield svg.text((left + right) / 2, y + 11, words, "middle", fill=svg.INK)


def _columns(timeline: Timeline, lane: Lane, top: float, height: float) -> Iterator[Markup]:
    count = max(8, min(_MAX_COLUMNS, _MAX_CELLS // len(timeline.lanes)))
    shares, step = summary.shares(timeline, lane, count), _SPAN / count
    for kind, levels in (("w", map(sum, shares)), ("t", (moving for _, moving in shares))):
        outline = "".join(f"V{top + height * (1 - level):.1f}h{step:.2f}" for level in levels)
        yield svg.path(f"M{_LEFT} {top + height}{outline}V{top + height}z", class_=kind)


def _x(timeline: Timeline, time: float) -> float:
    return _LEFT + _SPAN * max(0.0, time - timeline.start) / timeline.seconds


def _text_lanes(timeline: Timeline) -> Iterator[str]:
    width = len(str(timeline.lanes[-1].rank))
    for lane in timeline.lanes:
        bar = ""
        for column, (waiting, moving) in enumerate(summary.shares(timeline, lane, _TEXT_COLUMNS)):
            middle = timeline.start + (column + 0.5) * timeline.seconds / _TEXT_COLUMNS
            most = max((1 - waiting - moving, "="), (waiting, "."), (moving, "#"))[1]
            bar += most if lane.start <= middle <= lane.end else " "
        yield f"rank {lane.rank:<{width}} |{bar}| waited {duration(lane.waiting)}"
    yield "= computing   . waiting for peers   # transferring"


def _diagram(parts: Sequence[Part], cell: int | None) -> Figure:
    """Show each rank's values before and after one call."""

    def row(part: Part) -> Markup:
        before, after = (
            tag("td", tag("code", values) if values else "")
            for values in (part.span.before, part.span.after)
        )
        return tag("tr", tag("th", f"rank {part.rank}"), before, tag("td", "→"), after)

    rows = [row(part) for part in parts[:_MAX_DIAGRAM_ROWS]]
    if rest := [part.rank for part in parts[_MAX_DIAGRAM_ROWS:]]:
        rows.append(tag("tr", tag("td", f"… and {ranksets.named(rest)}", colspan=4)))
    span = parts[0].span
    names = wording.name_of(span.signature), wording.place(span.site, cell)
    heading = ", ".join(filter(None, names))
    lines = wording.table((p.rank, [p.span.before or "—", "→", p.span.after or "—"]) for p in parts)
    return Figure(tag("table", tag("caption", heading), *rows), [heading, *lines])
