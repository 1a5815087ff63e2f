"""Finds the ranks that hold the others up."""

from collections import Counter
from collections.abc import Collection, Sequence

from nbdist.protocol.status import RankStatus

SAMPLES = 12
_FEWEST_SAMPLES = 4
_SHARE = 0.6
_LONG_WAIT_SECONDS = 0.5


def awaited(ranks: Sequence[RankStatus], at_least: float = 0.0) -> frozenset[int]:
    """Find the ends of the chains of waiting: those who are waited for, and wait for nobody."""
    # Ranks in one call share one list, so reading each list once keeps this linear.
    lists = {id(r.waiting_for): r.waiting_for for r in ranks if r.waited >= at_least}
    waiting = {r.rank for r in ranks if r.state in ("waiting", "paused")}
    return frozenset(rank for some in lists.values() for rank in some) - waiting


def choose(ranks: Sequence[RankStatus], recent: Collection[frozenset[int]]) -> frozenset[int]:
    """Choose those behind one long wait, or else behind most of the `recent` results of `awaited`.

    In a healthy loop somebody is always last, so one short wait accuses nobody.
    """
    if now := awaited(ranks, _LONG_WAIT_SECONDS):
        return now
    if len(recent) < _FEWEST_SAMPLES:
        return frozenset()
    counts = Counter(rank for sample in recent for rank in sample)
    return frozenset(rank for rank, count in counts.items() if count >= _SHARE * len(recent))
