"""Reduces each logged value to what a saved picture and its text can show."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nbdist import ranksets
from nbdist.client.metrics import Mirror
from nbdist.diagnostics.wording import counted

BUCKETS = 200
_CHUNK = 8192  # Points at a time. Copies of them all would take several times their memory.
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Curve:
    """A curve has a point for each bucket of steps with a finite value, over all its ranks."""

    steps: np.ndarray
    mean: np.ndarray
    least: np.ndarray
    most: np.ndarray


@dataclass(frozen=True)
class Panel:
    key: str
    span: tuple[int, int]  # All panels share their steps.
    curve: Curve
    undone: Curve  # Steps that were run again, after a restore or by a later cell.
    bad_steps: np.ndarray  # Some of those at which a value was not finite.
    summary: str


def of(mirror: Mirror) -> list[Panel]:
    points = mirror.points()
    if not len(points):
        return []
    span = int(points["step"].min()), int(points["step"].max())
    firsts: dict[int, dict[int, int]] = {}
    for key, run_id, own in _series(points):
        known = firsts.setdefault(key, {})
        known[run_id] = min(known.get(run_id, _NEVER), own["step"].min())
    tallies = {key: _Tally(span, _cuts(firsts[key])) for key in sorted(firsts)}
    for key, run_id, own in _series(points):
        tallies[key].add(run_id, own)
    return [tally.panel(mirror.keys[key]) for key, tally in tallies.items()]


def _series(points: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Give a few points at a time, of one key and one run."""
    for start in range(0, len(points), _CHUNK):
        chunk = points[start : start + _CHUNK]
        names = chunk["run_id"].astype(np.int64) << 16 | chunk["key"]
        for name in np.unique(names).tolist():
            yield name & 0xFFFF, name >> 16, chunk[names == name]


def _cuts(firsts: Mapping[int, int]) -> dict[int, int]:
    """Find, for each run, the step from which a later one has run its steps again."""
    cuts, least = {}, _NEVER
    for run_id in sorted(firsts, reverse=True):
        cuts[run_id], least = least, min(least, firsts[run_id])
    return cuts


class _Buckets:
    def __init__(self) -> None:
        self._counts, self._steps, self._sums = np.zeros((3, BUCKETS))
        self._least, self._most = np.full(BUCKETS, np.inf), np.full(BUCKETS, -np.inf)

    def add(self, bucket: np.ndarray, points: np.ndarray) -> None:
        self._counts += np.bincount(bucket, None, BUCKETS)
        self._steps += np.bincount(bucket, points["step"], BUCKETS)
        self._sums += np.bincount(bucket, points["value"], BUCKETS)
        np.minimum.at(self._least, bucket, points["value"])
        np.maximum.at(self._most, bucket, points["value"])

    def curve(self) -> Curve:
        used = self._counts > 0
        steps, mean = (each[used] / self._counts[used] for each in (self._steps, self._sums))
        return Curve(steps, mean, self._least[used], self._most[used])


class _Tally:
    """Gathers one key's points into its panel."""

    def __init__(self, span: tuple[int, int], cuts: Mapping[int, int]) -> None:
        self._span, self._cuts = span, cuts
        self._standing, self._undone = _Buckets(), _Buckets()
        self._bad_steps: dict[int, int] = {}  # By bucket.
        self._bad, self._first_bad = 0, (_NEVER, 0)  # Its step, and its rank.
        self._last_step = -_NEVER
        self._last: dict[int, float] = {}  # By rank.

    def add(self, run_id: int, points: np.ndarray) -> None:
        steps, (first, last) = points["step"], self._span
        bucket = ((steps - first) * (BUCKETS / (last - first + 1))).astype(int).clip(0, BUCKETS - 1)
        undone, finite = steps >= self._cuts[run_id], np.isfinite(points["value"])
        for buckets, chosen in (self._standing, finite & ~undone), (self._undone, finite & undone):
            buckets.add(bucket[chosen], points[chosen])
        self._bad_steps |= zip(bucket[~finite].tolist(), steps[~finite].tolist(), strict=True)
        if len(bad := points[~finite & ~undone]):
            self._bad += len(bad)
            self._first_bad = min(self._first_bad, *bad[["step", "rank"]].tolist())
        if len(standing := points[~undone]) and (top := standing["step"].max()) >= self._last_step:
            latest = standing[standing["step"] == top][["rank", "value"]].tolist()
            self._last = (self._last if top == self._last_step else {}) | dict(latest)
            self._last_step = top

    def panel(self, key: str) -> Panel:
        curve, bad = self._standing.curve(), np.array([*self._bad_steps.values()])
        whose = ranksets.named(self._last)
        if len(self._last) > 1:
            whose = f"mean of {whose}"
        mean = sum(self._last.values()) / len(self._last)
        words = f"{mean:.4g} at step {self._last_step:,} ({whose})"
        if len(curve.steps):
            words += f", from {curve.least.min():.4g} to {curve.most.max():.4g}"
        if self._bad:
            step, rank = self._first_bad
            where = f"first at step {step:,} on rank {rank}"
            words += f". {counted(self._bad, 'value')} not finite, {where}"
        return Panel(key, self._span, curve, self._undone.curve(), bad, words)
