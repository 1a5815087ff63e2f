"""Small SVG images. None needs a theme's colours, or colours told apart."""

import base64
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbdist.diagnostics.comparison import Compared
from nbdist.notebook.display.show import phrases

_DARK_TO_LIGHT = np.array([[38, 26, 92], [42, 110, 160], [74, 184, 140], [252, 236, 120]])
_PASTELS = ("#9ecbf0", "#f8c98a", "#a5dcb4", "#e3b5dc", "#f3e88e", "#b9b7ee", "#f2b0a4", "#a3dfe0")
_STYLE = "<style>text{font:12px sans-serif;fill:#808080}.i{fill:#111}</style>"
_HEAT_SIDE = 72
_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT = 380, 200, 56, 18, 96
_LINE, _LETTER = 14, 7
_MAX_BOXES = 512
_LEVELS = " ▁▂▃▄▅▆▇█"


def _svg(width: float, height: float, content: str) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{content}</svg>'


def heat_map(means: Any, low: float, high: float) -> str:
    """A block that is not finite is white, with a cross."""
    flawed = np.isnan(means)
    levels = np.nan_to_num((means / 2 - low / 2) / (high / 2 - low / 2)) if high > low else 0.5
    stops = np.linspace(0, 1, len(_DARK_TO_LIGHT))
    levels = np.broadcast_to(levels, means.shape)
    pixels = np.stack([np.interp(levels, stops, channel) for channel in _DARK_TO_LIGHT.T], -1)
    pixels[flawed] = 255
    rows, columns = means.shape
    cell = min(_HEAT_SIDE // rows, 2 * _HEAT_SIDE // columns)
    size = f'width="{columns * cell}" height="{rows * cell}"'
    content = f'<image {size} style="image-rendering:pixelated" href="{_png(pixels)}"/>'
    places = np.argwhere(flawed)
    arm = max(4, cell / 2 - 1)
    crosses = "".join(
        f"M{(x + 0.5) * cell - arm:g} {(y + 0.5) * cell - arm:g}"
        f"l{2 * arm:g} {2 * arm:g}m0 {-2 * arm:g}l{-2 * arm:g} {2 * arm:g}"
        for y, x in places[:: max(1, len(places) // 24) | 1]
    )
    for colour, width in (("#fff", 4), ("#d01018", 2)) if crosses else ():
        content += f'<path d="{crosses}" stroke="{colour}" stroke-width="{width}"/>'
    return _svg(columns * cell, rows * cell, content)


def _png(pixels: Any) -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels.astype(np.uint8)))
    file = (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def histogram(counts: Sequence[int]) -> tuple[str, str]:
    """As an image and as text. A bin with anything in it is never drawn as empty."""
    top = max(counts)
    bars = "".join(
        f"M{6 * index} 36h5v-{max(2, 36 * count / top):.0f}h-5z"
        for index, count in enumerate(counts)
        if count
    )
    text = "".join(_LEVELS[-(-8 * count // top)] for count in counts)
    return _svg(6 * len(counts), 36, f'<path fill="#3d8bd9" d="{bars}"/>'), f"|{text}|"


def bar(share: float) -> str:
    return _svg(48, 10, f'<path fill="#3d8bd9" d="M0 0h{max(1, 48 * share):.1f}v10H0z"/>')


def layout(part: Compared) -> tuple[str, Sequence[int]] | None:
    """The whole of a DTensor, with who holds each piece; and the dimensions down and across."""
    copies = [copy for copy in part.copies if copy.value.sharding.inside]
    shape = part.first.sharding.shape
    if not (shape and all(shape) and copies) or any(c.value.sharding.runs is None for c in copies):
        return None
    cut = [d for d, side in enumerate(shape) if any(c.value.shape[d] != side for c in copies)]
    drawn = sorted(list(dict.fromkeys([*cut, *range(len(shape))]))[:2])
    height = _HEIGHT if len(drawn) == 2 else 44
    boxes: dict[tuple[tuple[int, int], tuple[int, int]], list[Any]] = {}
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
        colour = _PASTELS[_colour(colours.setdefault(ranks[0], len(colours)))]
        outline = f"M{left:.1f} {top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}z"
        shapes.append(f'<path d="{outline}" fill="{colour}" stroke="#444" stroke-width=".6"/>')
        flawed = any(not copy.finite for copy in owners)
        mark = "✕ " * flawed + "≠ " * (any(copy.unlike for copy in owners) and not flawed)
        joint = f"{part.first.sharding.partial} of " * bool(part.first.sharding.partial)
        names = f"{mark}{joint}{phrases.named(ranks)}", f"{mark}{joint}{phrases.label(ranks)}"
        name = next((each for each in names if len(each) * _LETTER <= right - left), None)
        x, y = (left + right) / 2, (top + bottom) / 2
        if name and bottom - top >= _LINE - 2:
            shapes.append(_text(x, y + 4, name, "middle", ' class="i"'))
        elif name and across[1] == columns:
            beside.append((not mark, y, name))
        elif down[1] == rows:
            below.append((not mark, x, names[1]))
    for y, name in _spaced(beside, lambda name: _LINE):
        shapes.append(_text(_LEFT + _WIDTH + 1, y + 4, f"– {name}"))  # noqa: RUF001
    for x, name in _spaced(below, lambda name: _LETTER * len(name) + 10):
        shapes.append(f'<path d="M{x:.1f} {_TOP + height}v4" stroke="#808080"/>')
        shapes.append(_text(x, _TOP + height + 16, name, "middle"))
    shapes += _axes(list(boxes), rows if len(drawn) == 2 else 0, columns, height)
    return _svg(_LEFT + _WIDTH + _RIGHT, _TOP + height + 20, _STYLE + "".join(shapes)), drawn


def _colour(number: int) -> int:
    """Shifted in each round, so that neighbours differ in a mesh eight wide."""
    return (number + 3 * (number // len(_PASTELS))) % len(_PASTELS)


def _axes(boxes: Sequence[Any], rows: int, columns: int, height: int) -> Iterator[str]:
    def marks(side: int, length: int, start: int, size: int) -> list[tuple[bool, float, str]]:
        edges = {edge for box in boxes for edge in box[side]} | {0, length}
        return [(0 < e < length, start + size * e / length, str(e)) for e in edges]

    for y, words in _spaced(marks(0, rows, _TOP, height) if rows else [], lambda _: _LINE + 4):
        yield _text(_LEFT - 5, y + 4, words, "end")
    for x, words in _spaced(marks(1, columns, _LEFT, _WIDTH), lambda w: _LETTER * len(w) + 16):
        yield _text(x, _TOP - 5, words, "middle")


def _spaced(labels: list[tuple[bool, float, str]], room: Any) -> list[tuple[float, str]]:
    """As many as do not touch. Those whose first field is false are placed first."""
    kept: list[tuple[float, str]] = []
    for _, at, words in sorted(labels):
        if all(abs(at - other) >= (room(words) + room(theirs)) / 2 for other, theirs in kept):
            kept.append((at, words))
    return kept


def _text(x: float, y: float, words: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{more}>{words}</text>'
