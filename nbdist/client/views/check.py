"""The report of `nbdist.check`: one sentence, and a picture of the model beneath it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import isfinite, log10
from typing import Literal, NamedTuple

from nbdist import ranksets
from nbdist.client.views import svg
from nbdist.client.views.document import Document, Figure, Table, Text, Tone
from nbdist.client.views.markup import Markup, tag

State = Literal["right", "wrong", "apart"]  # One that is apart differs, to no effect.
_COLUMNS = ("layer", "layout", "forward ↓", "backward ↑", "step")
_COLOURS = {"right": "#2f9e5b", "wrong": "#e0483e", "apart": "#c98a1b"}
_TONES: dict[State, Tone] = {"right": "good", "wrong": "broken", "apart": "odd"}
_LINE, _TILE, _BAR = 20, 56, 48
_DECADES = 8  # A bar is empty at 1e-8, and full at 1.
_MAX_PILED = 4
_LEGEND = (
    "A number is the distance from the reference, over the reference's norm. A bar has it on a log "
    "scale, with a tick at the tolerance. A box is a rank's part, and piled boxes are copies."
)
_APART = "≠ marks an output that is laid out in some other way, or that nothing depends on."


class Mark(NamedTuple):
    """A distance from the reference and its tolerance, both relative to the reference's norm."""

    error: float
    tolerance: float
    state: State


class Tile(NamedTuple):
    """A part of a tensor, in fractions of its sides, and the ranks that hold it."""

    left: float
    right: float
    top: float
    bottom: float
    ranks: tuple[int, ...]


class Row(NamedTuple):
    """A module, with the layout of its output, or else a weight, which has no `kind`."""

    name: str
    kind: str
    layout: str
    tiles: tuple[Tile, ...] = ()
    forward: Mark | None = None
    backward: Mark | None = None
    step: Mark | None = None

    @property
    def marks(self) -> tuple[Mark | None, ...]:
        return self.forward, self.backward, self.step


@dataclass(repr=False)
class Report(Document):
    """What `nbdist.check` found. It is true if the ranks compute what one process would.

    `place` names the first module or weight that differs, or is "loss". `rows` has every layer.
    """

    place: str | None = None
    rows: list[Row] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.place is None

    def __bool__(self) -> bool:
        return self.ok


def report(sentence: str, place: str | None, notes: Sequence[str], rows: list[Row]) -> Report:
    findings = [Text(sentence, "good" if place is None else "broken")]
    findings += (Text(note, "minor") for note in notes)
    shown = list(_folded(rows, place))
    table = Table(_COLUMNS, [_cells(row, place) for row in shown])
    picture = tag("div.block.tall", table.html())
    blocks: list[Text | Table | Figure] = [Figure(picture, ["", *table.lines()])]
    blocks.append(Text(_LEGEND, "minor", legend=True))
    if any(mark and mark.state == "apart" for row in shown for mark in row.marks):
        blocks.append(Text(_APART, "minor"))
    return Report(findings=findings, blocks=blocks, place=place, rows=rows)


def _folded(rows: Sequence[Row], place: str | None) -> Iterator[Row]:
    """Put one row for each run of numbered blocks that look like the block before them."""

    def block(at: int) -> list[Row]:
        prefix, end = rows[at].name + ".", at + 1
        while end < len(rows) and rows[end].name.startswith(prefix):
            end += 1
        return list(rows[at:end])

    def looks(own: Sequence[Row]) -> list[object]:
        start, states = len(own[0].name), ([m and m.state for m in row.marks] for row in own)
        rest = ((row.name[start:], row.kind, row.layout, row.name == place) for row in own)
        return [own[0].name.rpartition(".")[0], *rest, *states]

    at = 0
    while at < len(rows):
        end, alike = at + 1, []
        if rows[at].kind and rows[at].name.rpartition(".")[2].isdigit():
            first = block(at)
            end = at + len(first)
            while end < len(rows) and looks(own := block(end)) == looks(first):
                alike.append(own)
                end += len(own)
        yield rows[at]
        if alike:
            yield from _folded(first[1:], place)
            yield _summary(first[0], alike)
        at = end if alike else at + 1


def _summary(first: Row, blocks: Sequence[Sequence[Row]]) -> Row:
    name = blocks[0][0].name + f" to {blocks[-1][0].name.rpartition('.')[2]}" * (len(blocks) > 1)
    columns = zip(*(row.marks for block in blocks for row in block), strict=True)
    worst = (max(filter(None, each), key=_badness, default=None) for each in columns)
    return Row(name, first.kind, f"as {first.name}", (), *worst)


def _badness(mark: Mark) -> tuple[bool, float]:
    return mark.state == "wrong", mark.error if mark.tolerance < 1 or mark.state != "right" else 0


def _label(row: Row) -> str:
    *parents, last = row.name.partition(" … ")[0].split(".")
    if not row.name:
        return row.kind
    last += " …" * (" … " in row.name)
    return "  " * (len(parents) + (row.name != "loss")) + last + f" ({row.kind})" * bool(row.kind)


def _cells(row: Row, place: str | None) -> list[Text]:
    label = _label(row)
    indent = (len(label) - len(label.lstrip())) // 2
    name = Text(label.lstrip(), "broken" if row.name == place else "", indent=indent)
    shapes = [shape for tile in row.tiles for shape in _tile(tile)]
    layout = Text(row.layout, icon=svg.image(_TILE, _LINE, shapes, font_size=10) if shapes else "")
    return [name, layout, *(_distance(mark) if mark else Text("") for mark in row.marks)]


def _distance(mark: Mark) -> Text:
    words = "0" if not mark.error else f"{mark.error:.1e}".replace("e-0", "e-").replace("e+0", "e")
    if mark.state == "right" and mark.tolerance >= 1:
        words = "only rounding"  # As is a gradient that is zero in exact arithmetic.
    elif not isfinite(mark.error):
        words = "not finite"
    return Text(words, _TONES[mark.state], icon=_bar(mark))


def _tile(tile: Tile) -> Iterator[Markup]:
    """Draw a part of a tensor, and name its ranks if there is room."""
    left, right = tile.left * _TILE, tile.right * _TILE
    top, bottom = tile.top * _LINE, tile.bottom * _LINE
    ranks = tile.ranks[:_MAX_PILED]
    dx, dy = (min(side / (2 * len(ranks) + 1), 1.5) for side in (right - left, bottom - top))
    for behind, rank in enumerate(reversed(ranks)):  # Copies are a pile of cards.
        ahead = len(ranks) - 1 - behind
        edges = left + ahead * dx, right - behind * dx, top + behind * dy, bottom - ahead * dy
        yield svg.box(*edges, fill=_colour(rank), stroke=svg.GREY, stroke_width=0.5)
    name = ranksets.label(tile.ranks)
    if bottom - top >= _LINE / 2 and 6 * len(name) <= right - left:
        yield svg.text((left + right) / 2, (top + bottom) / 2 + 3.6, name, "middle", fill=svg.INK)


def _bar(mark: Mark) -> str:
    def along(value: float) -> float:
        return _BAR * min(max(1 + log10(value or 1e-30) / _DECADES, 0), 1)

    tick = along(mark.tolerance)
    shapes = [
        svg.box(0, _BAR, 3, 9, opacity=0.15),
        svg.box(0, along(mark.error), 3, 9, fill=_COLOURS[mark.state]),
        svg.box(tick - 0.5, tick + 0.5, 0, 12),
    ]
    return svg.image(_BAR, 12, shapes)


def _colour(rank: int) -> str:
    return svg.PASTELS[rank % len(svg.PASTELS)]
