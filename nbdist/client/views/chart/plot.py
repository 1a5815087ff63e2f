"""Draws one panel of the chart as an image."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from nbdist.client.views import svg
from nbdist.client.views.chart.curves import Curve, Series
from nbdist.client.views.chart.layout import Layout, Panel, View, colour
from nbdist.client.views.markup import Markup, tag, void

SIGNS = {"visit": ("▼", "#d98a0b"), "snapshot": ("■", "#2f9e6b"), "restore": ("◀", "#a26bd6")}
_WIDTH, _HEIGHT = 320, 184
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 310, 26, 152
_DASHES = ("none", "6 4", "1 4", "7 4 1 4")
_BAD = "#e5484d"
_HUGE = 1e300  # A difference of two must not overflow.
_FEW = 30  # A curve of fewer points shows each.
_MAX_POINTS = 1600  # Of a panel's bands. With many runs, neighbours are joined.


class _Axis:
    def __init__(self, ends: tuple[float, float], pixels: tuple[int, int], log: bool) -> None:
        self._log, self._pixels = log, pixels
        self.low, self.high = (float(end) for end in np.clip(ends, -_HUGE, _HUGE))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        values, low, high = np.clip(values, -_HUGE, _HUGE), self.low, self.high
        if self._log:
            values, low, high = np.log(np.maximum(values, low / 2)), math.log(low), math.log(high)
        share = (values - low) / (high - low) if high > low else np.full(np.shape(values), 0.5)
        return self._pixels[0] + share.clip(-1e4, 1e4) * (self._pixels[1] - self._pixels[0])

    def ticks(self, least: float = 0.0) -> list[float]:
        """Give a few round values, no closer than `least`."""
        low, high = self.low, self.high
        if self._log and high > 10 * low:
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            factors = (1,) if high > 1000 * low else (1, 3)
            found = [f * 10.0**p for p in powers for f in factors if low <= f * 10.0**p <= high]
            return found[:: math.ceil(len(found) / 6)]
        if not (rough := (high - low) / 5) > 1e-300:
            return [low]
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(least, next(f * power for f in (1, 2, 5, 10, 20) if f * power >= rough))
        return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def image(
    layout: Layout, view: View, panel: Panel, series: Mapping[tuple[int, int], Series]
) -> Markup:
    own = {
        (run.number, at): series[run.number, line.key]
        for run in layout.runs
        for at, line in enumerate(panel.lines)
        if (run.number, line.key) in series
    }
    standing = {name: _shown(each.curve(), view) for name, each in own.items()}
    undone = [_shown(curve, view) for each in own.values() for curve in each.undone()]
    x = _Axis(next(iter(own.values())).window, (_LEFT, _RIGHT), log=False)
    ends = view.window(panel)[1] or _ends([*standing.values(), *undone], x, view.log)
    y = _Axis(ends, (_BOTTOM, _TOP), view.log)
    lines = [_line(curve, x, y, svg.GREY, 0.8, "none") for curve in undone if len(curve.x)]
    badges: list[Markup] = []
    for place, ((run, at), curve) in enumerate(standing.items()):
        if len(curve.x):
            hue = colour(layout, run, at)
            lines.insert(0, _band(curve, x, y, hue, len(standing)))
            lines.append(_line(curve, x, y, hue, 1.6, _DASHES[at % len(_DASHES)]))
            if len(layout.runs) > 1:
                badges += _badge(curve, x, y, hue, run, (place + 1) / (len(standing) + 1))
    frame = tag("clipPath", svg.box(_LEFT - 3, _RIGHT + 3, _TOP - 3, _BOTTOM + 3), id="frame")
    signs = {("✕", _BAD): [at for each in own.values() for at in each.bad_places.values()]}
    for kind, _, step, seconds, _ in layout.marks if view.time or panel.by_step else ():
        signs.setdefault(SIGNS[kind], []).append(seconds if view.time else step)
    shapes = [*_axes(x, y, layout.unit if view.time else None), frame]
    shapes += [tag("g", *lines, clip_path="url(#frame)"), *badges, *_signs(signs, x)]
    return svg.image(_WIDTH, _HEIGHT, shapes, font_size=11)


def _shown(curve: Curve, view: View) -> Curve:
    return Curve(*(each[curve.mean > 0] for each in curve)) if view.log else curve


def _ends(curves: list[Curve], x: _Axis, log: bool) -> tuple[float, float]:
    """Give the least and the greatest value in the window, or else of the lines across it."""
    every = np.concatenate([np.array(curve) for curve in curves], axis=1)
    inside = every[:, (x.low <= every[0]) & (every[0] <= x.high)]
    values = (inside if inside.size else every)[1:].ravel()
    values = values[values > 0] if log else values
    return (values.min(), values.max()) if len(values) else (1.0, 1.0)


def _axes(x: _Axis, y: _Axis, unit: tuple[str, int] | None) -> Iterator[Markup]:
    yield svg.path(f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}", fill="none", stroke=svg.GREY)
    for value in y.ticks():
        down = float(y(np.array(value)))
        yield svg.path(f"M{_LEFT} {down:.1f}H{_RIGHT}", stroke=svg.GREY, stroke_opacity=0.25)
        yield svg.text(_LEFT - 4, down + 4, f"{value:.5g}", "end")
    name, size = unit or ("step", 1)
    scaled = _Axis((x.low / size, x.high / size), (_LEFT, _RIGHT), log=False)
    ticks = scaled.ticks(least=0 if unit else 1)
    labels = [f"{value:.6g}" if unit else f"{value:,.0f}" for value in ticks]
    every = 2 if sum(map(len, labels)) > 28 else 1
    for value, label in list(zip(ticks, labels, strict=True))[::every]:
        across = float(scaled(np.array(value)))
        yield svg.path(f"M{across:.1f} {_BOTTOM}v3", stroke=svg.GREY)
        fits = across + len(label) * svg.LETTER / 2 < _WIDTH
        yield svg.text(across if fits else _WIDTH, _BOTTOM + 15, label, "middle" if fits else "end")
    yield svg.text((_LEFT + _RIGHT) / 2, _HEIGHT - 3, name, "middle")


def _points(across: np.ndarray, down: np.ndarray) -> list[str]:
    return [f"{a:.1f},{d:.1f}" for a, d in zip(across, down, strict=True)]


def _band(curve: Curve, x: _Axis, y: _Axis, hue: str, curves: int) -> Markup:
    starts = np.arange(0, len(curve.x), math.ceil(len(curve.x) * curves / _MAX_POINTS))
    least, most = np.minimum.reduceat(curve.least, starts), np.maximum.reduceat(curve.most, starts)
    across = x(curve.x[starts])
    edge = " ".join([*_points(across, y(least)), *reversed(_points(across, y(most)))])
    # It has an outline, so that a spike of one step shows.
    faint = {"fill_opacity": 0.2 / curves**0.5, "stroke_opacity": 0.4, "stroke_width": 0.6}
    return svg.path(f"M{edge}z", fill=hue, stroke=hue, **faint)


def _line(curve: Curve, x: _Axis, y: _Axis, hue: str, width: float, dashes: str) -> Markup:
    points = _points(x(curve.x), y(curve.mean))
    style = {"fill": "none", "stroke": hue, "stroke_linecap": "round", "stroke_linejoin": "round"}
    line = svg.path(f"M{' '.join(points)}", stroke_width=width, stroke_dasharray=dashes, **style)
    dots = "".join(f"M{point}h0" for point in points) if len(points) < _FEW else ""
    return tag("g", line, svg.path(dots, stroke_width=2.8 * width, **style)) if dots else line


def _badge(curve: Curve, x: _Axis, y: _Axis, hue: str, run: int, share: float) -> list[Markup]:
    """Put a run's number on its line, each line's at another share of its length."""
    across, down = x(curve.x), y(curve.mean)
    seen = np.flatnonzero(
        (across >= _LEFT) & (across <= _RIGHT) & (down >= _TOP) & (down <= _BOTTOM)
    )
    if not len(seen):
        return []
    at = seen[int(share * len(seen))]
    circle = void("circle", cx=round(across[at]), cy=round(down[at]), r=7, fill=hue)
    style = {"fill": "#fff", "font_size": "10", "font_weight": "bold"}
    return [circle, svg.text(across[at], round(down[at]) + 4, str(run), "middle", **style)]


def _signs(signs: Mapping[tuple[str, str], list[float]], x: _Axis) -> Iterator[Markup]:
    for (glyph, hue), places in reversed(list(signs.items())):
        inside = np.array([at for at in places if x.low <= at <= x.high])
        for across in np.unique(x(inside) // 4 * 4 + 2):
            yield svg.text(across, _TOP - (5 if glyph in "■◀" else 16), glyph, "middle", fill=hue)
