"""Fewer points, with every extreme still among them."""

import numpy as np


def extremes(values: np.ndarray, *groups: np.ndarray) -> np.ndarray:
    """Give, in order, the places of each group's least, greatest and first non-finite value."""
    if not len(values):
        return np.arange(0)
    order = np.lexsort(groups[::-1])
    changes = np.zeros(len(order), bool)
    changes[0] = True
    for group in groups:
        changes[1:] |= np.diff(group[order]) != 0
    starts, which = np.flatnonzero(changes), np.cumsum(changes) - 1
    finite = np.isfinite(values[order])
    numbers = np.where(finite, values[order], np.nan)
    kept = []
    for chosen in (
        numbers == np.fmin.reduceat(numbers, starts)[which],
        numbers == np.fmax.reduceat(numbers, starts)[which],
        ~finite,
    ):
        places = np.flatnonzero(chosen)
        kept.append(places[np.diff(which[places], prepend=-1) != 0])
    return np.unique(order[np.concatenate(kept)])
