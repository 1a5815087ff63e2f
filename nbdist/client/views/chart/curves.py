"""Reduces each run's each name to what a saved picture and its text can show.

The live view does the same in browser/curves.js, and a test compares their numbers.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nbdist.client.metrics.mirror import Mirror
from nbdist.client.views.chart.layout import BUCKETS, Layout, Track, View

_Range = tuple[float, float]


class Curve(NamedTuple):
    """A curve has a point for each bucket with a finite value, over all its ranks."""

    x: np.ndarray
    mean: np.ndarray  # Smoothed, if that was chosen.
    least: np.ndarray
    most: np.ndarray


class Value(NamedTuple):
    """The ranks' mean at one step."""

    value: float
    step: int


def of(mirror: Mirror, layout: Layout, view: View) -> dict[tuple[int, int], "Series"]:
    """Give a series for each run's number and key."""
    lines = {line.key: (line, panel) for panel in layout.panels for line in panel.lines}
    spans: dict[str, _Range] = {}
    remaining: dict[tuple[int, int], dict[int, tuple[int, int]]] = {}
    for (place, key), extent in mirror.extents().items():
        if track := layout.tracks.get(place):
            own = [time - track.origin for time in extent[2:]] if view.time else extent[:2]
            ends = [*own, *spans.get(name := lines[key][1].name, ())]
            spans[name] = min(ends), max(ends)
            remaining.setdefault((track.run, key), {})[place] = extent[:2]
    found = {}
    for (run, key), steps in remaining.items():
        line, panel = lines[key]
        window = view.window(panel)[0] or spans[panel.name]
        found[run, key] = Series(window, view, line.better, layout.tracks, steps)
    for place, key, points in mirror.pieces():
        if track := layout.tracks.get(place):
            found[track.run, key].add(place, points)
    for series in found.values():
        series.finish()
    return found


class Series:
    """Gathers one run's points of one name, a few at a time."""

    def __init__(
        self,
        window: _Range,
        view: View,
        better: int,
        tracks: Mapping[int, Track],
        steps: Mapping[int, tuple[int, int]],
    ) -> None:
        """Begin empty. `steps` has the first and the last of each stretch that is to come."""
        self.window, self.better = window, better
        self.last: Value | None = None  # None if a restore has undone all of it.
        self.best: Value | None = None
        self.ranks: set[int] = set()  # Those of the last step.
        self.seconds = 0.0  # When that was.
        self.least, self.most = math.inf, -math.inf
        self.bad = 0  # How many values were not finite,
        self.first_bad: tuple[int, int] | None = None  # the step and rank of the first,
        self.bad_places: dict[int, float] = {}  # and where some are, by bucket.
        self._view, self._tracks = view, tracks
        self._standing = _Buckets(window)
        self._undone: dict[int, _Buckets] = {}  # By era.
        self._reached = {place: first for place, (first, _) in steps.items()}
        self._era, self._members = -1, list[int]()
        self._open = np.zeros((3, 0))  # The steps, sums and counts that a rank may yet add to.

    def add(self, place: int, points: np.ndarray) -> None:
        track, values = self._tracks[place], points["value"]
        x = points["time"] - track.origin if self._view.time else points["step"].astype(float)
        stands, finite = points["time"] <= track.until, np.isfinite(values)
        self._standing.add(x[stands & finite], values[stands & finite])
        if (chosen := ~stands & finite).any():
            undone = self._undone.setdefault(track.era, _Buckets(self.window))
            undone.add(x[chosen], values[chosen])
        buckets = self._standing.places(x[~finite])
        self.bad_places |= zip(buckets.tolist(), x[~finite].tolist(), strict=True)
        if len(bad := points["step"][stands & ~finite]):
            first = int(bad[0]), track.rank
            self.bad, self.first_bad = self.bad + len(bad), min(self.first_bad or first, first)
        if len(good := values[stands & finite]):
            self.least, self.most = min(self.least, good.min()), max(self.most, good.max())
        self._reached[place] = int(points["step"][-1]) if stands.all() else 2**62
        if stands.any():
            self._tally(track, points[stands])

    def finish(self) -> None:
        self._close(math.inf)

    def curve(self) -> Curve:
        return self._standing.curve(self._view.smooth)

    def undone(self) -> Iterator[Curve]:
        return (buckets.curve(self._view.smooth) for buckets in self._undone.values())

    def _tally(self, track: Track, points: np.ndarray) -> None:
        if track.era > self._era:
            self.finish()
            self._era, self.last = track.era, None
            self._members = [p for p in self._reached if self._tracks[p].era == track.era]
        step, time = points[["step", "time"]][-1].tolist()
        if self.last is None or step > self.last.step:
            self.last, self.ranks, self.seconds = Value(math.nan, step), set(), 0.0
        if step == self.last.step:
            self.ranks.add(track.rank)
            self.seconds = max(self.seconds, time - track.origin)
        new = [points["step"], points["value"], np.ones(len(points))]
        steps, sums, counts = np.concatenate([self._open, new], axis=1)
        steps, which = np.unique(steps, return_inverse=True)
        self._open = np.array([steps, np.bincount(which, sums), np.bincount(which, counts)])
        self._close(min(steps[-1], *(self._reached[place] for place in self._members)))

    def _close(self, before: float) -> None:
        """Take the means of the steps that every rank has passed."""
        done = self._open[0] < before
        (steps, sums, counts), self._open = self._open[:, done], self._open[:, ~done]
        means = sums / counts
        if len(steps) and self.last and before == math.inf:
            self.last = Value(float(means[-1]), self.last.step)
        if self.better and (finite := np.isfinite(means)).any():
            at = np.where(finite, means * self.better, -math.inf).argmax()
            if self.best is None or means[at] * self.better > self.best.value * self.better:
                self.best = Value(float(means[at]), int(steps[at]))


class _Buckets:
    """The first and the last hold the nearest points outside the window, where a line leaves it."""

    def __init__(self, window: _Range) -> None:
        self._window = window
        self._counts, self._xs, self._sums = np.zeros((3, BUCKETS + 2))
        self._least, self._most = np.full(BUCKETS + 2, np.inf), np.full(BUCKETS + 2, -np.inf)
        self._nearest = {0: -math.inf, BUCKETS + 1: -math.inf}

    def places(self, x: np.ndarray) -> np.ndarray:
        low, high = self._window
        inside = ((x - low) * (BUCKETS / (high - low or 1))).clip(0, BUCKETS - 1).astype(int) + 1
        return np.where(x < low, 0, np.where(x > high, BUCKETS + 1, inside))

    def add(self, x: np.ndarray, values: np.ndarray) -> None:
        places = self.places(x)
        for outer, known in self._nearest.items():
            if (outside := places == outer).any():
                nearness = -x if outer else x
                if (nearest := nearness[outside].max()) > known:
                    self._counts[outer] = self._xs[outer] = self._sums[outer] = 0
                    self._least[outer], self._most[outer] = np.inf, -np.inf
                    self._nearest[outer] = known = nearest
                kept = ~outside | (nearness == known)
                places, x, values = places[kept], x[kept], values[kept]
        self._counts += np.bincount(places, None, BUCKETS + 2)
        self._xs += np.bincount(places, x, BUCKETS + 2)
        self._sums += np.bincount(places, values, BUCKETS + 2)
        np.minimum.at(self._least, places, values)
        np.maximum.at(self._most, places, values)

    def curve(self, weight: float) -> Curve:
        used = self._counts > 0
        x, means = (each[used] / self._counts[used] for each in (self._xs, self._sums))
        total = count = 0.0
        for at, mean in enumerate(means.tolist() if weight else ()):  # A moving average, unbiased.
            total, count = total * weight + mean, count * weight + 1
            means[at] = total / count
        return Curve(x, means, self._least[used], self._most[used])
