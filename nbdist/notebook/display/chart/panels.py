"""Each logged value, reduced to what a saved picture and its text can show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbdist import ranksets
from nbdist.client.metrics import Mirror
from nbdist.diagnostics.wording import counted

BUCKETS = 200


@dataclass(frozen=True)
class Curve:
    """For each bucket of steps that has a finite value, over all its ranks."""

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
    panels = []
    for key in np.unique(points["key"]):
        own = points[points["key"] == key]
        undone, finite = _undone(own), np.isfinite(own["value"])
        bad = own["step"][~finite]
        some_bad = bad[np.unique(_bucket(bad, span), return_index=True)[1]]
        curves = _curve(own[finite & ~undone], span), _curve(own[finite & undone], span)
        panels.append(Panel(mirror.keys[key], span, *curves, some_bad, _summary(own[~undone])))
    return panels


def text(panels: Sequence[Panel]) -> str:
    return "\n".join(f"{panel.key}: {panel.summary}" for panel in panels)


def _undone(points: np.ndarray) -> np.ndarray:
    """Those at or past the first step of any later era."""
    _, starts, era = np.unique(points["era"], return_index=True, return_inverse=True)
    firsts = np.minimum.reduceat(points["step"], starts)
    later = np.minimum.accumulate(np.append(firsts[1:], np.iinfo(np.int64).max)[::-1])[::-1]
    return points["step"] >= later[era]


def _bucket(steps: np.ndarray, span: tuple[int, int]) -> np.ndarray:
    return (
        ((steps - span[0]) * (BUCKETS / (span[1] - span[0] + 1))).astype(int).clip(0, BUCKETS - 1)
    )


def _curve(points: np.ndarray, span: tuple[int, int]) -> Curve:
    bucket, values = _bucket(points["step"], span), points["value"]
    counts = np.bincount(bucket, minlength=BUCKETS)
    least, most = np.full(BUCKETS, np.inf), np.full(BUCKETS, -np.inf)
    np.minimum.at(least, bucket, values)
    np.maximum.at(most, bucket, values)
    used = counts > 0
    steps, mean = (
        np.bincount(bucket, each, BUCKETS)[used] / counts[used] for each in (points["step"], values)
    )
    return Curve(steps, mean, least[used], most[used])


def _summary(points: np.ndarray) -> str:
    step, finite = points["step"].max(), np.isfinite(points["value"])
    last, values = points[points["step"] == step], points["value"][finite]
    whose = ranksets.named(np.unique(last["rank"]).tolist())
    with np.errstate(all="ignore"):
        words = f"{last['value'].mean():.4g} at step {step:,}"
    words += f" (mean of {whose})" if len(set(last["rank"])) > 1 else f" ({whose})"
    if len(values):
        words += f", from {values.min():.4g} to {values.max():.4g}"
    if len(bad := points[~finite]):
        first = bad[bad["step"].argmin()]
        words += (
            f". {counted(len(bad), 'value')} not finite, first at step {first['step']:,} on rank "
            f"{first['rank']}"
        )
    return words
