"""The report of `nbdist.check`: one sentence, and a picture of the model beneath it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import isfinite, log10
from typing import Literal, NamedTuple

from nbdist.client.views import svg
from nbdist.client.views.document import Document, Figure, Table, Text
from nbdist.client.views.markup import Markup, tag

State = Literal["right", "wrong", "apart"]  # One that is apart differs, to no effect.
_COLUMNS = ("layer", "layout", "forward ↓", "backward ↑", "step")
_COLOURS = {"right": "#2f9e5b", "wrong": "#e0483e", "apart": "#c98a1b"}
_SYMBOLS = {"right": "✓", "wrong": "✕", "apart": "≠"}
_LINE, _TILE, _BAR, _MARK = 20, 40, 56, 136
_DECADES = 8  # A bar is empty at 1e-8, and full at 1.
_MAX_PILED = 4
_LEGEND = (
    "A number is the distance from the reference, over the reference's norm. Its bar is on a log "
    "scale, with a tick at the tolerance. Colours are ranks, and piled boxes are copies."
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
    table = Table(_COLUMNS, [[_label(r), r.layout, *map(_words, r.marks)] for r in shown])
    picture = tag("div.tall", svg.embedded(_picture(shown, place), sentence))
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


def _words(mark: Mark | None) -> str:
    if mark is None:
        return ""
    if mark.state == "right" and mark.tolerance >= 1:
        return "✓ only rounding"  # As is a gradient that is zero in exact arithmetic.
    number = "0" if not mark.error else f"{mark.error:.1e}".replace("e-0", "e-").replace("e+0", "e")
    return f"{_SYMBOLS[mark.state]} {number if isfinite(mark.error) else 'not finite'}"


def _picture(rows: Sequence[Row], place: str | None) -> str:
    tile_at = svg.LETTER * max(len(_label(row)) for row in rows) + 12
    marks_at = tile_at + _TILE + 20 + svg.LETTER * max(len(row.layout) for row in rows)
    columns = [at for at in range(3) if any(row.marks[at] for row in rows)]
    starts = {column: marks_at + at * _MARK for at, column in enumerate(columns)}
    width = marks_at + len(columns) * _MARK + 24
    heads = [(4, "layer"), (tile_at, "layout"), *((x, _COLUMNS[2 + c]) for c, x in starts.items())]
    shapes = [svg.text(x, 14, words, font_weight="bold") for x, words in heads]
    for number, row in enumerate(rows, 1):
        top, label = number * _LINE, _label(row)
        if row.name == place or (row.kind and number % 2):
            colour = _COLOURS["wrong"] if row.name == place else svg.GREY
            opacity = 0.2 if row.name == place else 0.06
            shapes.append(svg.box(0, width, top, top + _LINE, fill=colour, opacity=opacity))
        indent = (len(label) - len(label.lstrip())) * 5
        shapes.append(svg.text(4 + indent, top + 14, label.strip()))
        shapes += (shape for tile in row.tiles for shape in _tile(tile, tile_at, top + 2))
        shapes.append(svg.text(tile_at + _TILE + 8, top + 14, row.layout))
        for column, x in starts.items():
            if mark := row.marks[column]:
                shapes += _bar(mark, x, top)
    ranks = sorted({rank for row in rows for tile in row.tiles for rank in tile.ranks})
    top = (len(rows) + 1) * _LINE + 4
    for at, rank in enumerate(ranks[: len(svg.PASTELS)]):
        shapes.append(svg.box(4 + 60 * at, 60 + 60 * at, top, top + 16, fill=_colour(rank)))
        shapes.append(svg.text(32 + 60 * at, top + 12, f"rank {rank}", "middle", fill=svg.INK))
    return svg.image(width, top + _LINE, shapes)


def _tile(tile: Tile, x: float, y: float) -> Iterator[Markup]:
    left, right = x + tile.left * _TILE, x + tile.right * _TILE
    top, bottom = y + tile.top * (_LINE - 4), y + tile.bottom * (_LINE - 4)
    ranks = tile.ranks[:_MAX_PILED]
    dx, dy = (side / (2 * len(ranks) + 1) for side in (right - left, bottom - top))
    for behind, rank in enumerate(reversed(ranks)):  # Copies are a pile of cards.
        ahead = len(ranks) - 1 - behind
        edges = left + ahead * dx, right - behind * dx, top + behind * dy, bottom - ahead * dy
        yield svg.box(*edges, fill=_colour(rank), stroke=svg.GREY, stroke_width=0.5)


def _bar(mark: Mark, x: float, top: float) -> Iterator[Markup]:
    def along(value: float) -> float:
        return x + _BAR * min(max(1 + log10(value or 1e-30) / _DECADES, 0), 1)

    colour, tick = _COLOURS[mark.state], along(mark.tolerance)
    yield svg.box(x, x + _BAR, top + 7, top + 13, opacity=0.15)
    yield svg.box(x, along(mark.error), top + 7, top + 13, fill=colour)
    yield svg.box(tick - 0.5, tick + 0.5, top + 4, top + 16)
    yield svg.text(x + _BAR + 6, top + 14, _words(mark), fill=colour)


def _colour(rank: int) -> str:
    return svg.PASTELS[rank % len(svg.PASTELS)]
