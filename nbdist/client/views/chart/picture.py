"""Writes the chart as a saved notebook has it, and as text."""

from collections.abc import Iterator, Mapping

import numpy as np

from nbdist import ranksets
from nbdist.client.metrics.mirror import Mirror
from nbdist.client.views import markup, svg
from nbdist.client.views.chart import curves, plot
from nbdist.client.views.chart import layout as layouts
from nbdist.client.views.chart.curves import Series, Value
from nbdist.client.views.chart.layout import Layout, Panel, View
from nbdist.client.views.document import Document, Figure, Table
from nbdist.client.views.markup import Markup, tag
from nbdist.diagnostics import wording
from nbdist.protocol.metrics import Run

_All = Mapping[tuple[int, int], Series]  # By the run's number and the key.
_BEST = {-1: "best ↓", 0: "range", 1: "best ↑"}
_STROKES = ("───", "─ ─", "┄┄┄", "─·─")
_COLUMNS = ("run", "last", "at step", "after", "smoothed", "best", "at step", "range", "not finite")


def document(mirror: Mirror, view: View, when: str = "") -> Document:
    layout = layouts.of(mirror)
    series = curves.of(mirror, layout, view)
    names = [tag("span", _badge(layout, run), run.name) for run in layout.runs]
    head = [tag("div.runs", *names)] if _is_named(layout) else []
    grid = tag("div.panels", *(_panel(layout, view, panel, series) for panel in layout.panels))
    notes = [*_choices(view), *layout.notes]
    keys = [tag("span", key) for key in (*_legend(layout, series), *notes)]
    stamp = tag("span.stamp", when or markup.as_of())
    drawn = tag("div.chart", *head, grid, tag("div.legend", *keys, stamp))
    written = [*_text(layout, view, series), *notes]
    return Document(blocks=[Figure(drawn, written, live=True)], styles=["chart"])


def _is_named(layout: Layout) -> bool:
    return [run.name for run in layout.runs] != ["run-1"]


def _choices(view: View) -> Iterator[str]:
    if view.smooth:
        yield f"Lines are smoothed by {view.smooth:g}."
    if view.log:
        yield "A log scale leaves out values of 0 and below."
    if view.zoom:
        yield "The picture is zoomed, and the numbers are those of whole runs."


def _legend(layout: Layout, series: _All) -> Iterator[str]:
    yield "line: mean"
    yield "band: least to greatest"
    if any(True for each in series.values() for _ in each.undone()):
        yield "thin grey: undone by a restore"
    for kind, (sign, _) in plot.SIGNS.items():
        if any(mark[0] == kind for mark in layout.marks):
            yield f"{sign} {kind}"
    if any(each.bad_places for each in series.values()):
        yield "✕ not finite"


def _badge(layout: Layout, run: Run) -> Markup:
    if len(layout.runs) == 1:
        return Markup()
    return tag(f"span.badge.hue{(run.number - 1) % len(layouts.COLOURS)}", str(run.number))


def _panel(layout: Layout, view: View, panel: Panel, series: _All) -> Markup:
    parts: list[Markup] = []
    several, compares = len(panel.lines) > 1, len(layout.runs) > 1
    for at, line in enumerate(panel.lines):
        hue = "" if compares else f".hue{at % len(layouts.COLOURS)}"
        stroke = tag(f"span.stroke{hue}", _STROKES[at % len(_STROKES)])
        label = [stroke, line.name + ("" if compares else ":")] if several else []
        own = "" if compares else _summary(series[layout.runs[0].number, line.key], view)
        parts.append(tag("span.line" if several else "span", *label, f" {own}"))
    blocks = [tag("div.caption", tag("b", panel.name), *parts)]
    if panel.plotted:
        image = plot.image(layout, view, panel, series)
        blocks.append(svg.embedded(image, f"{panel.name} by {'time' if view.time else 'step'}"))
    if compares:
        blocks.append(tag("div.scores", _scores(layout, panel, series)))
    return tag("div.panel" if panel.plotted else "div.panel.bare", *blocks)


def _scores(layout: Layout, panel: Panel, series: _All) -> Markup:
    names = tag("tr", tag("th"), *(tag("th", line.name, colspan=2) for line in panel.lines))
    titles = [tag("th", word) for line in panel.lines for word in ("last", _BEST[line.better])]
    head = [names] if len(panel.lines) > 1 else []
    rows = []
    for run in layout.runs:
        own = [series.get((run.number, line.key)) for line in panel.lines]
        cells = [tag("td", words) for each in own for words in _pair(each)]
        if any(own):
            rows.append(tag("tr", tag("td", _badge(layout, run), run.name), *cells))
    head.append(tag("tr", tag("th", "run"), *titles))
    return tag("table", tag("thead", *head), tag("tbody", *rows))


def _pair(series: Series | None) -> tuple[str, str]:
    if series is None or series.last is None:
        return "", ""
    last = _number(series.last) + (" ✕" if series.bad else "")
    return last, _number(series.best) if series.better else _range(series)


def _text(layout: Layout, view: View, series: _All) -> Iterator[str]:
    if len(layout.runs) == 1 and _is_named(layout):
        yield f"Run {layout.runs[0].name}"
    for line in (line for panel in layout.panels for line in panel.lines):
        own = {run: each for run in layout.runs if (each := series.get((run.number, line.key)))}
        if len(layout.runs) == 1:
            yield f"{line.name}: {_summary(own[layout.runs[0]], view)}"
        else:
            rows = [[run.name, *_row(each, view)] for run, each in own.items()]
            yield f"{line.name}:"
            yield from (f"  {row}" for row in Table(_COLUMNS, rows).lines())


def _row(series: Series, view: View) -> list[str]:
    if (last := series.last) is None:
        return ["undone"]
    best, after = series.best, wording.duration(series.seconds) if view.time else ""
    row = [_number(last), f"{last.step:,}", after, _smoothed(series, view), _number(best)]
    return [*row, f"{best.step:,}" if best else "", _range(series), _bad(series)]


def _summary(series: Series, view: View) -> str:
    if (last := series.last) is None:
        return "undone by a restore"
    whose = ("mean of " if len(series.ranks) > 1 else "") + ranksets.named(series.ranks)
    words = [f"{_number(last)} at step {last.step:,} ({whose})"]
    if view.time:
        words.append(f"after {wording.duration(series.seconds)}")
    if smoothed := _smoothed(series, view):
        words.append(f"smoothed {smoothed}")
    if series.best:
        words.append(f"best {_number(series.best)} at step {series.best.step:,}")
    if series.least < series.most:
        words.append(f"from {_range(series)}")
    return ", ".join(words) + (f". {_bad(series)}" if series.bad else "")


def _smoothed(series: Series, view: View) -> str:
    means = series.curve().mean if view.smooth and not view.zoom else np.zeros(0)
    return f"{means[-1]:.4g}" if len(means) else ""


def _number(value: Value | None) -> str:
    return "" if value is None else f"{value.value:.4g}"


def _range(series: Series) -> str:
    if series.least >= series.most:
        return f"{series.least:.4g}" if series.least == series.most else ""
    return f"{series.least:.4g} to {series.most:.4g}"


def _bad(series: Series) -> str:
    if series.first_bad is None:
        return ""
    step, rank = series.first_bad
    return (
        f"{wording.counted(series.bad, 'value')} not finite, first at step {step:,} on rank {rank}"
    )
