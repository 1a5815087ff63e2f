"""Draws small images of tensors. None needs a theme's colours, or colours told apart."""

import base64
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nbdist.client.views import svg
from nbdist.client.views.markup import Markup, void
from nbdist.client.views.show import phrases
from nbdist.diagnostics.comparison import Compared, Copy

_DARK_TO_LIGHT = np.array([[38, 26, 92], [42, 110, 160], [74, 184, 140], [252, 236, 120]])
_HEAT_SIDE = 72
_SCALE_WIDTH, _SCALE_STEPS = 220, 64
_WIDTH, _HEIGHT, _LEFT, _TOP = 250, 170, 50, 18  # With its labels, it fits a narrow output.
_LINE = 14
_MAX_BOXES = 512
_LEVELS = " ▁▂▃▄▅▆▇█"

_Box = tuple[tuple[int, int], tuple[int, int]]  # The rows and the columns that a piece spans.


def heat_map(means: np.ndarray, low: float, high: float) -> str:
    """Draw blocks' means as colours. A block that is not finite is white, with a cross."""
    flawed = np.isnan(means)
    levels = np.nan_to_num((means / 2 - low / 2) / (high / 2 - low / 2)) if high > low else 0.5
    pixels = _coloured(np.broadcast_to(levels, means.shape))
    pixels[flawed] = 255
    rows, columns = means.shape
    cell = min(_HEAT_SIDE // rows, 2 * _HEAT_SIDE // columns)
    width, height, style = columns * cell, rows * cell, "image-rendering:pixelated"
    shapes = [void("image", width=width, height=height, style=style, href=_png(pixels))]
    places = np.argwhere(flawed)
    arm = max(4, cell / 2 - 1)
    crosses = "".join(
        f"M{(x + 0.5) * cell - arm:g} {(y + 0.5) * cell - arm:g}"
        f"l{2 * arm:g} {2 * arm:g}m0 {-2 * arm:g}l{-2 * arm:g} {2 * arm:g}"
        for y, x in places[:: max(1, len(places) // 24) | 1]
    )
    if crosses:
        shapes.append(svg.path(crosses, stroke="#fff", stroke_width=4))
        shapes.append(svg.path(crosses, stroke="#d01018", stroke_width=2))
    return svg.image(width, height, shapes)


def scale(low: float, high: float) -> str:
    """Draw the heat maps' colours as a bar, with their values at its ends, and at zero or half."""
    colours = _png(_coloured(np.linspace(0, 1, _SCALE_STEPS)[None]))
    shapes = [
        void("image", width=_SCALE_WIDTH, height=10, preserveAspectRatio="none", href=colours)
    ]
    inner = 0.0 if low < 0 < high else low / 2 + high / 2
    x = _SCALE_WIDTH * (inner / 2 - low / 2) / (high / 2 - low / 2)
    first, middle, last = map(phrases.number, (low, inner, high))
    ticks = [(0.5, first, "start"), (_SCALE_WIDTH - 0.5, last, "end")]
    before, after = (svg.LETTER * (len(end) + len(middle) / 2 + 1) for end in (first, last))
    if before < x < _SCALE_WIDTH - after:
        ticks.append((x, middle, "middle"))
    for x, words, anchor in ticks:
        shapes += svg.path(f"M{x:.1f} 10v4", stroke=svg.GREY), svg.text(x, 25, words, anchor)
    return svg.image(_SCALE_WIDTH, 28, shapes)


def _coloured(levels: np.ndarray) -> np.ndarray:
    stops = np.linspace(0, 1, len(_DARK_TO_LIGHT))
    return np.stack([np.interp(levels, stops, channel) for channel in _DARK_TO_LIGHT.T], -1)


def _png(pixels: np.ndarray) -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels.astype(np.uint8)))
    file = (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def histogram(counts: Sequence[int]) -> tuple[str, str]:
    """Draw counts as an image and as text. A bin with anything in it is never drawn as empty."""
    top = max(counts)
    bars = "".join(
        f"M{6 * index} 36h5v-{max(2, 36 * count / top):.0f}h-5z"
        for index, count in enumerate(counts)
        if count
    )
    text = "".join(_LEVELS[-(-8 * count // top)] for count in counts)
    return svg.image(6 * len(counts), 36, [svg.path(bars, fill=svg.BLUE)]), f"|{text}|"


def bar(share: float) -> str:
    return svg.image(48, 10, [svg.box(0, max(1, 48 * share), 0, 10, fill=svg.BLUE)])


def layout(part: Compared) -> tuple[str, Sequence[int]] | None:
    """Draw who holds each piece of a DTensor, and give the dimensions down and across."""
    copies = [copy for copy in part.copies if copy.value.sharding.inside]
    shape = part.first.sharding.shape
    if not (shape and all(shape) and copies) or any(c.value.sharding.runs is None for c in copies):
        return None
    cut = [d for d, side in enumerate(shape) if any(c.value.shape[d] != side for c in copies)]
    drawn = sorted(list(dict.fromkeys([*cut, *range(len(shape))]))[:2])
    height = _HEIGHT if len(drawn) == 2 else 44
    boxes: dict[_Box, list[Copy]] = {}
    for copy in copies:
        runs = copy.value.sharding.runs
        for down in runs[drawn[0]] if len(drawn) == 2 else [(0, 1)]:
            for across in runs[drawn[-1]] if all(copy.value.shape) else ():
                boxes.setdefault((down, across), []).append(copy)
    if len(boxes) > _MAX_BOXES:
        return None
    rows, columns = shape[drawn[0]] if len(drawn) == 2 else 1, shape[drawn[-1]]
    colours: dict[int, int] = {}
    shapes, beside, below = [], [], []
    for (down, across), owners in sorted(boxes.items(), key=lambda item: item[0]):
        top, bottom = (_TOP + height * edge / rows for edge in down)
        left, right = (_LEFT + _WIDTH * edge / columns for edge in across)
        ranks = phrases.ranks_of(owners)
        colour = svg.PASTELS[_colour(colours.setdefault(ranks[0], len(colours)))]
        shapes.append(
            svg.box(left, right, top, bottom, fill=colour, stroke="#444", stroke_width=0.6)
        )
        mark = _mark(owners)
        joint = f"{part.first.sharding.partial} of " if part.first.sharding.partial else ""
        names = f"{mark}{joint}{phrases.named(ranks)}", f"{mark}{joint}{phrases.label(ranks)}"
        name = next((each for each in names if len(each) * svg.LETTER <= right - left), None)
        x, y = (left + right) / 2, (top + bottom) / 2
        if name and bottom - top >= _LINE - 2:
            shapes.append(svg.text(x, y + 4, name, "middle", fill=svg.INK))
        elif name and across[1] == columns:
            beside.append((not mark, y, name))
        elif down[1] == rows:
            below.append((not mark, x, names[1]))
    for y, name in _spaced(beside, lambda name: _LINE):
        shapes.append(svg.text(_LEFT + _WIDTH + 1, y + 4, f"– {name}"))  # noqa: RUF001
    for x, name in _spaced(below, lambda name: svg.LETTER * len(name) + 10):
        shapes.append(svg.path(f"M{x:.1f} {_TOP + height}v4", stroke=svg.GREY))
        shapes.append(svg.text(x, _TOP + height + 16, name, "middle"))
    shapes += _axes(list(boxes), rows if len(drawn) == 2 else 0, columns, height)
    overhangs = [len(str(columns)) / 2, *(len(name) + 2 for *_, name in beside)]
    overhangs += (len(name) / 2 for *_, name in below)
    width = _LEFT + _WIDTH + svg.LETTER * max(overhangs) + 2
    return svg.image(width, _TOP + height + 20, shapes), drawn


def _mark(owners: Sequence[Copy]) -> str:
    if not all(copy.finite for copy in owners):
        return "✕ "
    return "≠ " if any(copy.unlike for copy in owners) else ""


def _colour(number: int) -> int:
    """Choose a pastel, shifted in each round so that neighbours differ in a mesh eight wide."""
    return (number + 3 * (number // len(svg.PASTELS))) % len(svg.PASTELS)


def _axes(boxes: Sequence[_Box], rows: int, columns: int, height: int) -> Iterator[Markup]:
    def marks(side: int, length: int, start: int, size: int) -> list[tuple[bool, float, str]]:
        edges = {edge for box in boxes for edge in box[side]} | {0, length}
        return [(0 < e < length, start + size * e / length, str(e)) for e in edges]

    for y, words in _spaced(marks(0, rows, _TOP, height) if rows else [], lambda _: _LINE + 4):
        yield svg.text(_LEFT - 5, y + 4, words, "end")
    for x, words in _spaced(marks(1, columns, _LEFT, _WIDTH), lambda w: svg.LETTER * len(w) + 16):
        yield svg.text(x, _TOP - 5, words, "middle")


def _spaced(
    labels: list[tuple[bool, float, str]], room: Callable[[str], int]
) -> list[tuple[float, str]]:
    """Keep as many labels as do not touch. Those whose first field is false are placed first."""
    kept: list[tuple[float, str]] = []
    for _, at, words in sorted(labels):
        if all(abs(at - other) >= (room(words) + room(theirs)) / 2 for other, theirs in kept):
            kept.append((at, words))
    return kept
