"""A tensor reduced to what a small picture needs. Every value counts: nothing is sampled."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nbdist.protocol.summaries import Sketch, Statistics
from nbdist.rank.inspect import scanning

_MAX_VALUES = 16
_SIDE = 24
_BINS = 24


def sketch(tensor: Tensor, statistics: Statistics, with_picture: bool) -> Sketch:
    if tensor.numel() <= _MAX_VALUES:
        return Sketch(_text(tensor.tolist()) if tensor.numel() else "")
    if not with_picture:
        return Sketch()
    if sum(side > 1 for side in tensor.shape) > 1:
        return Sketch(means=_means(tensor.squeeze()))
    return Sketch(histogram=_histogram(tensor, statistics))


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return f"{value:.5g}" if isinstance(value, float | complex) else str(value)


def _means(tensor: Tensor) -> NDArray[Any]:
    """Gives each block's mean. The last dimension runs across, and all the others down."""
    width = tensor.shape[-1]
    height = tensor.numel() // width
    shape = min(height, _SIDE), min(width, _SIDE)
    sums, counts = np.zeros(shape), np.zeros(shape)
    for start, chunk in scanning.chunks(tensor):
        top, left = divmod(start, width)
        values = scanning.on_host(chunk).reshape(-1, min(width, chunk.numel()))
        rows, row_starts, heights = _blocks(top, len(values), height, shape[0])
        columns, column_starts, widths = _blocks(left, values.shape[1], width, shape[1])
        with np.errstate(all="ignore"):
            across = np.add.reduceat(values, column_starts, 1, np.float64)
            sums[np.ix_(rows, columns)] += np.add.reduceat(across, row_starts, 0)
        counts[np.ix_(rows, columns)] += np.outer(heights, widths)
    return np.where(np.isfinite(sums), sums / counts, np.nan)


def _blocks(first: int, count: int, length: int, blocks: int) -> tuple[Any, Any, Any]:
    """Gives the blocks that `count` indices fall in, where each begins, and its share."""
    numbers = np.arange(first * blocks // length, (first + count - 1) * blocks // length + 1)
    starts = np.maximum(-(-numbers * length // blocks) - first, 0)
    return numbers, starts, np.diff(starts, append=count)


def _histogram(tensor: Tensor, statistics: Statistics) -> list[int]:
    if statistics.low is None or statistics.high is None:
        return []
    low, high = statistics.low / 2, statistics.high / 2  # Halved, so that the span is finite.
    if not math.isfinite(scale := _BINS / (high - low) if high > low else math.inf):
        return []
    counts = np.zeros(_BINS, np.int64)
    for _, chunk in scanning.chunks(tensor):
        values = scanning.on_host(chunk)
        bins = (values[np.isfinite(values)].astype(np.float64) / 2 - low) * scale
        counts += np.bincount(bins.astype(np.int64).clip(0, _BINS - 1), minlength=_BINS)
    return counts.tolist()
