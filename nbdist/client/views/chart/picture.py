"""Draws the chart as a saved notebook has it."""

from collections.abc import Iterator, Sequence

import numpy as np

from nbdist.client.views import svg
from nbdist.client.views.chart.panels import Curve, Panel
from nbdist.client.views.document import Document, Figure
from nbdist.client.views.markup import Markup, tag
from nbdist.protocol.metrics import Mark

THINNED = "Of older steps only the extremes are kept."
_WIDTH, _HEIGHT = 360, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 352, 26, 150
_BAD = "#e5484d"
_SIGNS = {"visit": ("▼", "#d98a0b"), "snapshot": ("■", "#2f9e6b"), "restore": ("◀", "#a26bd6")}
_MAX_PANELS = 24
_HUGE = 1e300  # A difference of two must not overflow.


def document(panels: Sequence[Panel], marks: Sequence[Mark], when: str, thinned: bool) -> Document:
    grid = tag("div.panels", *(_panel(panel, marks) for panel in panels[:_MAX_PANELS]))
    keys = [tag("span", key) for key in _legend(panels, marks, thinned)]
    drawn = tag("div.chart", grid, tag("div.legend", *keys, tag("span.stamp", when)))
    written = [f"{panel.key}: {panel.summary}" for panel in panels]
    return Document(blocks=[Figure(drawn, written, live=True)], styles=["chart"])


def _legend(panels: Sequence[Panel], marks: Sequence[Mark], thinned: bool) -> Iterator[str]:
    yield "line: mean"
    yield "band: least to greatest"
    if any(len(panel.undone.steps) for panel in panels):
        yield "grey: run again later"
    for kind, (sign, _) in _SIGNS.items():
        if any(mark.kind == kind for mark in marks):
            yield f"{sign} {kind}"
    if any(len(panel.bad_steps) for panel in panels):
        yield "✕ not finite"
    if thinned:
        yield THINNED
    if len(panels) > _MAX_PANELS:
        yield f"{len(panels) - _MAX_PANELS} more are not pictured"


def _panel(panel: Panel, marks: Sequence[Mark]) -> Markup:
    caption = tag("div.caption", tag("b", panel.key), f" {panel.summary}")
    image = svg.image(_WIDTH, _HEIGHT, _shapes(panel, marks), font_size=11)
    return tag("div.panel", caption, svg.embedded(image, f"{panel.key} by step"))


def _shapes(panel: Panel, marks: Sequence[Mark]) -> Iterator[Markup]:
    curves = panel.undone, panel.curve
    values = np.concatenate([[], *(c.least for c in curves), *(c.most for c in curves)])
    low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
    first, last = panel.span

    def x(steps: np.ndarray) -> np.ndarray:
        return _scaled(steps, first, last, _LEFT, _RIGHT)

    def points(curve: Curve, of: np.ndarray) -> list[str]:
        pairs = zip(x(curve.steps), _scaled(of, low, high, _BOTTOM, _TOP), strict=True)
        return [f"{across:.1f},{down:.1f}" for across, down in pairs]

    yield svg.path(f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}", fill="none", stroke=svg.GREY)
    for curve, colour in zip(curves, (svg.GREY, svg.BLUE), strict=True):
        if line := points(curve, curve.mean):
            band = " ".join([*points(curve, curve.least), *reversed(points(curve, curve.most))])
            faint = {"fill_opacity": 0.2, "stroke_opacity": 0.5, "stroke_width": 0.7}
            yield svg.path(f"M{band}z", fill=colour, stroke=colour, **faint)
            outline, width = f"M{line[0]} {' '.join(line)}", 1.6 if len(line) > 1 else 6
            yield svg.path(
                outline, fill="none", stroke=colour, stroke_width=width, stroke_linecap="round"
            )
    signs = {("✕", _BAD): panel.bad_steps}
    for kind, sign in _SIGNS.items():
        signs[sign] = np.array(
            [m.step for m in marks if m.kind == kind and first <= m.step <= last]
        )
    for (glyph, colour), steps in reversed(signs.items()):
        row = _TOP - (4 if glyph in "■◀" else 15)
        for at in np.unique(x(steps) // 4 * 4 + 2):
            yield svg.text(at, row, glyph, "middle", fill=colour)
    yield svg.text(_LEFT - 4, _TOP + 8, f"{high:.4g}", "end")
    yield svg.text(_LEFT - 4, _BOTTOM, f"{low:.4g}", "end")
    yield svg.text(_LEFT, _HEIGHT - 6, f"{first:,}")
    yield svg.text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "step", "middle")
    yield svg.text(_RIGHT, _HEIGHT - 6, f"{last:,}", "end")


def _scaled(values: np.ndarray, low: float, high: float, start: float, end: float) -> np.ndarray:
    values, (low, high) = np.clip(values, -_HUGE, _HUGE), np.clip([low, high], -_HUGE, _HUGE)
    share = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
    return start + share * (end - start)
