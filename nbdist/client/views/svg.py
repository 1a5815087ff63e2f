"""Draws the views' SVG images. Their colours are mid-tones, which suit either theme."""

import base64
import re
from collections.abc import Iterable

from nbdist.client.views.markup import Markup, tag, void

GREY, INK, BLUE = "#7c7c7c", "#111", "#3d8bd9"
PASTELS = ("#9ecbf0", "#f8c98a", "#a5dcb4", "#e3b5dc", "#f3e88e", "#b9b7ee", "#f2b0a4", "#a3dfe0")
LETTER = 7  # About how wide one is.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\ufffe\uffff]")  # XML refuses them.


def image(width: float, height: float, shapes: Iterable[Markup], font_size: int = 12) -> Markup:
    width, height = round(width), round(height)
    return tag(
        "svg",
        *shapes,
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=height,
        viewBox=f"0 0 {width} {height}",
        fill=GREY,
        font_family="sans-serif",
        font_size=font_size,
    )


def width(drawing: str) -> int:
    """Give the width of what `image` made, or 0 for no drawing."""
    found = re.search(r' width="(\d+)"', drawing)
    return int(found[1]) if found else 0


def path(outline: str, **attributes: str | float) -> Markup:
    return void("path", d=outline, **attributes)


def box(left: float, right: float, top: float, bottom: float, **attributes: str | float) -> Markup:
    left, right, top, bottom = (round(edge, 1) for edge in (left, right, top, bottom))
    return path(f"M{left:g} {top:g}H{right:g}V{bottom:g}H{left:g}z", **attributes)


def text(x: float, y: float, words: str, anchor: str = "start", **attributes: str) -> Markup:
    words = _UNPRINTABLE.sub(" ", words)
    return tag("text", words, x=round(x), y=round(y), text_anchor=anchor, **attributes)


def embedded(drawing: str, description: str) -> Markup:
    """Put an image in a page as an `img`, since sanitisers remove inline SVG."""
    source = base64.b64encode(drawing.encode()).decode()
    return void("img", alt=description, src=f"data:image/svg+xml;base64,{source}")
