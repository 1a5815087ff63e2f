"""Chooses the chart's panels and lines. The picture and the live view both draw this layout."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple, Self

from nbdist.client.metrics.mirror import Extent, Mirror
from nbdist.diagnostics.wording import counted
from nbdist.protocol.metrics import Run
from nbdist.ranksets import BadOption

BUCKETS = 200
COLOURS = ("#3d8bd9", "#c97a00", "#2f9e6b", "#a26bd6", "#d6609f", "#1798a8", "#8f8220", "#d9603b")
MAX_RUNS, MAX_PLOTS = 40, 24
_SPLIT = "(?:train|training|val|valid|validation|eval|test)"
_OF_A_SPLIT = re.compile(rf"{_SPLIT}[/_](.+?)(?:_step|_epoch)?|(.+)[/_]{_SPLIT}", re.IGNORECASE)
_LESS = "loss|losses|err|error|nll|ppl|perplexity|mse|rmse|mae|wer|cer|fid|bpb|bpc"
_MORE = (
    r"acc|accuracy|score|rewards?|return|f1|auc|auroc|precision|recall|bleu|rouge\w?|m?iou|dice"
    "|map|psnr|ssim|top"
)
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_SQUEEZE = 4  # A name with so many times fewer steps, over the same time, counts something else.
_Range = tuple[float, float]


class Line(NamedTuple):
    """One logged name. It has a curve for each run."""

    key: int
    name: str
    better: int  # -1 if less is, 1 if more is, and 0 if its name does not say.


class Panel(NamedTuple):
    name: str
    lines: Sequence[Line]
    plotted: bool  # Else it has only its numbers.
    by_step: bool  # Else its steps count something slower, such as epochs.


class Track(NamedTuple):
    """A stretch, as the chart places it."""

    run: int  # Its number.
    era: int
    rank: int
    until: float
    origin: float  # A point's time less this is how long its run had been logging.


@dataclass(frozen=True)
class Layout:
    runs: Sequence[Run]
    tracks: Mapping[int, Track]  # By stretch.
    panels: Sequence[Panel]
    marks: Sequence[tuple[str, str, int, float, int]]  # Kind, text, step, seconds and run.
    unit: tuple[str, int]  # That of time, and its seconds.
    notes: Sequence[str]


@dataclass(frozen=True)
class View:
    """What the user has chosen to see."""

    smooth: float = 0.0
    time: bool = False
    log: bool = False
    # The x and y ranges, by panel. "" stands for all that share their x axis.
    zoom: Mapping[str, tuple[_Range | None, _Range | None]] = field(default_factory=dict)

    @classmethod
    def of(cls, smooth: float, time: bool, log: bool, zoom: str | Sequence[str] | None) -> Self:
        if not (isinstance(smooth, Real) and 0 <= float(smooth) < 1):
            raise BadOption(f"--smooth {smooth!r}: give a weight from 0 to below 1, such as 0.9.")
        windows = [zoom] if isinstance(zoom, str) else zoom or ()
        return cls(float(smooth), bool(time), bool(log), dict(map(_window, windows)))

    def checked(self, layout: Layout) -> Self:
        names = [panel.name for panel in layout.panels if panel.plotted]
        for name, (_, y) in self.zoom.items():
            if name and name not in names:
                choices = ", ".join(map(shlex.quote, names))
                raise BadOption(f"--zoom {name!r}: there is no such panel. Choose among {choices}.")
            if self.log and y and y[0] <= 0:
                raise BadOption(f"--zoom {name!r}: a log scale has no {y[0]:g}. Begin above 0.")
        return self

    def window(self, panel: Panel) -> tuple[_Range | None, _Range | None]:
        x, y = self.zoom.get(panel.name, (None, None))
        shared = self.zoom.get("") if self.time or panel.by_step else None
        return (x or shared[0], y or shared[1]) if shared else (x, y)


def of(mirror: Mirror) -> Layout:
    every = mirror.runs()
    runs, notes = every[-MAX_RUNS:], [mirror.note] if mirror.note else []
    if len(every) > MAX_RUNS:
        left = counted(len(every) - MAX_RUNS, "earlier run")
        notes.append(f"Not drawn: {left}. `%dist metrics` takes their names or numbers.")
    numbers = {run: run.number for run in runs}
    eras: dict[tuple[int, int], Extent] = {}
    keys: dict[int, dict[int, Extent]] = {}  # By key, and then by run.
    for (place, key), extent in mirror.extents().items():
        run, era, _, _ = mirror.stretches[place]
        if run is not None and (number := numbers.get(run)):
            eras[number, era] = extent.joined(eras.get((number, era)))
            keys.setdefault(key, {})[number] = extent.joined(keys.get(key, {}).get(number))
    origins, spent = {}, dict[int, float]()
    for (number, era), extent in sorted(eras.items()):  # The time between eras does not count.
        origins[number, era] = extent.first_time - spent.get(number, 0.0)
        spent[number] = extent.last_time - origins[number, era]
    tracks = {
        place: Track(run.number, era, rank, until, origins[run.number, era])
        for place, (run, era, rank, until) in enumerate(mirror.stretches)
        if run is not None and (run.number, era) in origins
    }
    marks = [
        (kind, text, step, time - tracks[place].origin, tracks[place].run)
        for kind, text, step, time, place in mirror.marks
        if place in tracks
    ]
    longest = max(spent.values(), default=0.0)
    unit = next((unit for unit in _UNITS if longest >= 3 * unit[1]), _UNITS[-1])
    panels = _panels(mirror.keys, dict(sorted(keys.items())))
    if extra := [at for at, panel in enumerate(panels) if panel.plotted][MAX_PLOTS:]:
        notes.append(f"Only the numbers are shown of {counted(len(extra), 'more panel')}.")
        panels = [p._replace(plotted=False) if at in extra else p for at, p in enumerate(panels)]
    panels.sort(key=lambda panel: not panel.plotted)
    return Layout(runs, tracks, panels, marks, unit, notes)


def colour(layout: Layout, run: int, line: int) -> str:
    """Colour tells runs apart, or with only one, its panel's lines. Dashes always tell those."""
    return COLOURS[(run - 1 if len(layout.runs) > 1 else line) % len(COLOURS)]


def _panels(names: Sequence[str], keys: Mapping[int, Mapping[int, Extent]]) -> list[Panel]:
    """Put `train/loss` with `val/loss`, unless that would squeeze one of them."""
    longest: dict[int, Extent] = {}
    for extents in keys.values():
        for run, extent in extents.items():
            longest[run] = max(longest.get(run, extent), extent, key=lambda each: each.last_step)
    groups: dict[tuple[str, bool], list[int]] = {}
    for key, extents in keys.items():
        found = _OF_A_SPLIT.fullmatch(names[key])
        by_step = not any(_is_slower(extent, longest[run]) for run, extent in extents.items())
        groups.setdefault((found[1] or found[2] if found else names[key], by_step), []).append(key)
    curved = {k for k in keys if any(e.first_step < e.last_step for e in keys[k].values())}
    taken = {names[members[0]] for members in groups.values() if len(members) == 1}
    panels = []
    for (name, by_step), members in groups.items():
        if len(members) == 1 or name in taken:
            name = " and ".join(names[key] for key in members)
        taken.add(name)
        lines = [Line(key, names[key], _better(names[key])) for key in members]
        panels.append(Panel(name, lines, not (curved and curved.isdisjoint(members)), by_step))
    return panels


def _is_slower(extent: Extent, longest: Extent) -> bool:
    """Say whether a name is still at an early step, late in its run."""
    is_late = 2 * extent.last_time > longest.first_time + longest.last_time
    return is_late and (extent.last_step + 1) * _SQUEEZE <= longest.last_step


def _better(name: str) -> int:
    words = " ".join(re.split(r"[\W_]+", name.lower()))
    if re.search(r"\b(scale|weight|coef|std|norm)\b", words):
        return 0
    if re.search(rf"\b({_LESS})\d*\b", words):
        return -1
    return 1 if re.search(rf"\b({_MORE})\d*\b", words) else 0


def _window(text: str) -> tuple[str, tuple[_Range | None, _Range | None]]:
    name, _, ranges = str(text).rpartition("=")
    x, _, y = ranges.partition(",")
    try:
        return name, (_range(x), _range(y))
    except ValueError:
        raise BadOption(
            f"--zoom {text!r}: give steps or seconds as 100:200, or a panel with its values too, "
            "as loss=100:200,0.1:0.5. Each range must rise."
        ) from None


def _range(text: str) -> _Range | None:
    if not text:
        return None
    low, high = map(float, text.split(":"))
    if not -math.inf < low < high < math.inf:
        raise ValueError
    return low, high
