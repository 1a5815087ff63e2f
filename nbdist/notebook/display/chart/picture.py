"""The chart as a saved notebook has it. Its colours are mid-tones, which suit either theme."""

import base64
from collections.abc import Sequence

import numpy as np

from nbdist.notebook.display import markup
from nbdist.notebook.display.chart.panels import Curve, Panel
from nbdist.protocol.metrics import Mark

THINNED = "Of older steps only the extremes are kept."
_WIDTH, _HEIGHT = 360, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 352, 26, 150
_LINE, _GREY, _BAD = "#3d8bd9", "#888", "#e5484d"
_SIGNS = {"visit": ("▼", "#d98a0b"), "snapshot": ("■", "#2f9e6b"), "restore": ("◀", "#a26bd6")}
_MAX_PANELS = 24
_HUGE = 1e300  # A difference of two must not overflow.


def html(panels: Sequence[Panel], marks: Sequence[Mark], when: str, thinned: bool) -> str:
    keys = ["line: mean", "band: least to greatest"]
    keys += ["grey: run again later"] * any(len(panel.undone.steps) for panel in panels)
    keys += [
        f"{sign} {kind}" for kind, (sign, _) in _SIGNS.items() if any(m.kind == kind for m in marks)
    ]
    keys += ["✕ not finite"] * any(len(panel.bad_steps) for panel in panels)
    keys += [THINNED] * thinned
    keys += [f"{len(panels) - _MAX_PANELS} more are not pictured"] * (len(panels) > _MAX_PANELS)
    legend = "".join(f"<span>{key}</span>" for key in keys)
    grid = "".join(_panel(panel, marks) for panel in panels[:_MAX_PANELS])
    return (
        f'<div class="nbdist-chart"><div class="nbdist-panels">{grid}</div>'
        f'<div class="nbdist-legend">{legend}{markup.stamp(when)}</div></div>'
    )


def _panel(panel: Panel, marks: Sequence[Mark]) -> str:
    # As an image, which a front end shows even in a notebook that it does not trust.
    image = base64.b64encode(_svg(panel, marks).encode()).decode()
    key, summary = markup.escape(panel.key), markup.escape(panel.summary)
    return (
        f'<div class="nbdist-panel"><div class="nbdist-caption"><b>{key}</b> {summary}</div>'
        f'<img alt="{key} by step" src="data:image/svg+xml;base64,{image}"></div>'
    )


def _svg(panel: Panel, marks: Sequence[Mark]) -> str:
    curves = panel.undone, panel.curve
    values = np.concatenate([[], *(c.least for c in curves), *(c.most for c in curves)])
    low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
    first, last = panel.span

    def x(steps: np.ndarray) -> np.ndarray:
        return _scaled(steps, first, last, _LEFT, _RIGHT)

    def path(curve: Curve, of: np.ndarray) -> list[str]:
        pairs = zip(x(curve.steps), _scaled(of, low, high, _BOTTOM, _TOP), strict=True)
        return [f"{across:.1f},{down:.1f}" for across, down in pairs]

    parts = [f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="{_GREY}"/>']
    for curve, colour in zip(curves, (_GREY, _LINE), strict=True):
        if line := path(curve, curve.mean):
            band = " ".join([*path(curve, curve.least), *reversed(path(curve, curve.most))])
            parts += [
                f'<polygon points="{band}" fill="{colour}" fill-opacity=".2" stroke="{colour}" '
                'stroke-opacity=".5" stroke-width=".7"/>',
                f'<polyline points="{line[0]} {" ".join(line)}" fill="none" stroke="{colour}" '
                f'stroke-width="{1.6 if len(line) > 1 else 6}" stroke-linecap="round"/>',
            ]
    signs = {("✕", _BAD): panel.bad_steps}
    for kind, sign in _SIGNS.items():
        signs[sign] = np.array(
            [m.step for m in marks if m.kind == kind and first <= m.step <= last]
        )
    for (glyph, colour), steps in reversed(signs.items()):
        row = _TOP - (4 if glyph in "■◀" else 15)
        parts += [
            _text(at, row, glyph, "middle", colour) for at in np.unique(x(steps) // 4 * 4 + 2)
        ]
    parts += [
        _text(_LEFT - 4, _TOP + 8, f"{high:.4g}", "end"),
        _text(_LEFT - 4, _BOTTOM, f"{low:.4g}", "end"),
        _text(_LEFT, _HEIGHT - 6, f"{first:,}", "start"),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "step", "middle"),
        _text(_RIGHT, _HEIGHT - 6, f"{last:,}", "end"),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'width="{_WIDTH}" font-family="sans-serif" font-size="11">{"".join(parts)}</svg>'
    )


def _scaled(values: np.ndarray, low: float, high: float, start: float, end: float) -> np.ndarray:
    values, (low, high) = np.clip(values, -_HUGE, _HUGE), np.clip([low, high], -_HUGE, _HUGE)
    share = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
    return start + share * (end - start)


def _text(x: float, y: float, words: str, anchor: str, colour: str = _GREY) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
