"""The timeline as HTML, of a size that does not grow with the number of calls.

The lanes are an image, since sanitisers remove inline SVG.
"""

import base64
import re
from collections.abc import Iterator, Sequence

from nbdist import ranksets
from nbdist.diagnostics.wording import duration
from nbdist.notebook.display import markup
from nbdist.notebook.display.markup import escape
from nbdist.notebook.display.timeline import summary
from nbdist.notebook.display.timeline.analysis import Lane, Part, Timeline
from nbdist.notebook.display.timeline.steps import Steps

_WIDTH, _LEFT, _RIGHT, _AXIS = 580, 56, 84, 22  # It fits a window of 800 px.
_MARK, _LETTER = 15, 7
_SPAN = _WIDTH - _LEFT - _RIGHT
_MAX_DRAWN = 800  # With more parts than this, columns show shares of time.
_MAX_COLUMNS, _MAX_CELLS = 190, 2000
_MAX_DIAGRAM_ROWS = 8
_MAX_MARKS = 50
_UNPRINTABLE = re.compile(r"[\x00-\x1f\ufffe\uffff]")  # XML refuses them.
_STYLE = (
    "<style>text{font:12px sans-serif;fill:#7a7a7a}.i{fill:#111}.c{fill:#888;opacity:.25}"
    ".w{fill:url(#w)}.t{fill:#3d8bd9}.j{fill:none;stroke:#858585}"
    ".m{fill:#cfe6d4;stroke:#666;stroke-width:.5}.o{fill:#e6dcf5}</style>"
    '<pattern id="w" width="6" height="6" patternUnits="userSpaceOnUse" '
    'patternTransform="rotate(45)"><path d="M0 0h6v6H0z" fill="#f6d9a6"/>'
    '<path d="M0 0h2v6H0z" fill="#d98a0b"/></pattern>'
)
_LEGEND = (("c", "computing"), ("w", "waiting for peers"), ("t", "transferring"))


def html(timeline: Timeline, cell: int | None, view: str, steps: Steps | None = None) -> str:
    sentence = escape(summary.headline(timeline, steps))
    source = base64.b64encode(svg(timeline).encode()).decode()
    image = f'<img alt="A lane for each rank" src="data:image/svg+xml;base64,{source}">'
    diagrams = "".join(_diagram(parts, cell) for parts in summary.diagrams(timeline))
    content = (
        f'<div class="nbdist-summary"><b>{sentence}</b> '
        f"<div>{summary.extent(timeline, cell)}</div></div>{markup.mount(view, image)}"
        f"{_step_table(steps) if steps else ''}"
        f'<div class="nbdist-diagrams">{diagrams}</div>'
    )
    return markup.framed(content, "common", "timeline")


def _step_table(steps: Steps) -> str:
    head, *rows = ([escape(cell) for cell in row] for row in summary.step_table(steps))
    body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    return f'<table class="nbdist-steps"><tr><th>{"<th>".join(head)}{body}</table>'


def svg(timeline: Timeline) -> str:
    pitch = max(12, min(28, 420 // len(timeline.lanes)))
    height = pitch - 1 if pitch < 13 else round(pitch * 0.75)
    rows, tops, bottom = summary.mark_rows(timeline), {}, _AXIS
    for lane in timeline.lanes:
        tops[lane.rank] = bottom + _MARK * rows.get(lane.rank, 0)
        bottom = tops[lane.rank] + pitch
    exact = sum(len(lane.parts) for lane in timeline.lanes) <= _MAX_DRAWN
    shapes = []
    for step, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        label = duration(timeline.seconds * step / 4) if step else "0"
        shapes.append(_text(_LEFT + _SPAN * step / 4, 14, label, anchor))
    for lane in timeline.lanes:
        top, share = tops[lane.rank], f"{lane.waiting / timeline.seconds:.0%} waiting"
        shapes.append(_text(4, top + height / 2 + 4, f"rank {lane.rank}"))
        shapes.append(_text(_WIDTH, top + height / 2 + 4, share, "end"))
        shapes.append(_box("c", _x(timeline, lane.start), _x(timeline, lane.end), top, height))
        shapes += (_stretches if exact else _columns)(timeline, lane, top, height)
        shapes += _marks(timeline, lane, top, rows.get(lane.rank, 0))
    for parts in timeline.calls if exact else ():
        if len(parts) > 1 and parts[0].span.end is not None:
            points = (f"{_x(timeline, p.ready):.1f},{tops[p.rank] + height / 2}" for p in parts)
            shapes.append(f'<path class="j" d="M{" ".join(points)}"/>')
    for index, (kind, name) in enumerate(_LEGEND):
        left = _LEFT + (0, 110, 260)[index]
        shapes += [_box(kind, left, left + 18, bottom + 4, 11), _text(left + 24, bottom + 13, name)]
    size = f'width="{_WIDTH}" height="{bottom + 20}" viewBox="0 0 {_WIDTH} {bottom + 20}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{_STYLE}{"".join(shapes)}</svg>'


def _stretches(timeline: Timeline, lane: Lane, top: float, height: float) -> Iterator[str]:
    for part in lane.parts:
        stood, moving, resumed = (_x(timeline, t) for t in (part.stood, part.moving, part.resumed))
        if moving > stood:
            yield _box("w", stood, moving, top, height)
        if resumed > moving:
            yield _box("t", moving, max(resumed, moving + 2), top, height)


def _marks(timeline: Timeline, lane: Lane, top: float, rows: int) -> Iterator[str]:
    """Above the lane. Those too narrow to see are left out, which bounds the picture's size."""
    for mark in lane.marks if rows else ():
        left, right = _x(timeline, mark.start), _x(timeline, mark.end)
        if mark.depth < rows and right - left >= (1 if len(lane.marks) <= _MAX_MARKS else 8):
            y = top - _MARK * (rows - mark.depth)
            yield _box("m o" if mark.own else "m", left, right, y, _MARK - 1)
            fits = int(right - left - 1) // _LETTER
            if words := mark.name if len(mark.name) <= fits else mark.name[: min(1, fits)].upper():
                x = (left + right) / 2
                yield _text(x, y + 11, escape(_UNPRINTABLE.sub(" ", words)), "middle", "i")


def _columns(timeline: Timeline, lane: Lane, top: float, height: float) -> Iterator[str]:
    count = max(8, min(_MAX_COLUMNS, _MAX_CELLS // len(timeline.lanes)))
    shares, step = summary.shares(timeline, lane, count), _SPAN / count
    for kind, levels in (("w", map(sum, shares)), ("t", (moving for _, moving in shares))):
        outline = "".join(f"V{top + height * (1 - level):.1f}h{step:.2f}" for level in levels)
        yield f'<path class="{kind}" d="M{_LEFT} {top + height}{outline}V{top + height}z"/>'


def _x(timeline: Timeline, time: float) -> float:
    return _LEFT + _SPAN * max(0.0, time - timeline.start) / timeline.seconds


def _box(kind: str, left: float, right: float, top: float, height: float) -> str:
    return f'<path class="{kind}" d="M{left:.1f} {top}H{right:.1f}v{height}H{left:.1f}z"/>'


def _text(x: float, y: float, words: str, anchor: str = "start", kind: str = "") -> str:
    style = f' class="{kind}"' * bool(kind)
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{style}>{words}</text>'


def _diagram(parts: Sequence[Part], cell: int | None) -> str:
    """Each rank's values before and after one call."""

    def boxed(values: str | None) -> str:
        return f"<code>{escape(values)}</code>" if values else ""

    rows = [
        f"<tr><th>rank {part.rank}</th><td>{boxed(part.span.before)}</td><td>→</td>"
        f"<td>{boxed(part.span.after)}</td></tr>"
        for part in parts[:_MAX_DIAGRAM_ROWS]
    ]
    if rest := [part.rank for part in parts[_MAX_DIAGRAM_ROWS:]]:
        rows.append(f'<tr><td colspan="4">… and {ranksets.named(rest)}</td></tr>')
    caption = escape(summary.heading(parts[0].span, cell))
    return f"<table><caption>{caption}</caption>{''.join(rows)}</table>"
