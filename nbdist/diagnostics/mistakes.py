"""Judges what the ranks observe of a training loop, and gives each warning once."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from nbdist.diagnostics import mistake_wording as wording
from nbdist.diagnostics.comparison import sides
from nbdist.diagnostics.mistake_wording import Cause, Drift
from nbdist.protocol.mistakes import Batches, Observed, Pass, Replica, Weight, action_of
from nbdist.protocol.reports import Site

# Local SGD looks like a `no_sync` that never ends, until it first averages the weights.
_PATIENCE_STEPS = 1536
_ROUNDING = 1e-5  # Of its size: kernels that are not deterministic may part replicas by so much.
_MAX_INCOMPLETE = 64


class Mistake(NamedTuple):
    """A warning, and what the ranks' filters say to do with it."""

    text: str
    site: Site | None
    action: str


class Judge:
    """Compares one cell's observations, in whatever order the ranks' arrive. It does no I/O."""

    def __init__(self) -> None:
        self._incomplete: dict[Hashable, dict[int, Any]] = {}
        self._agreed: dict[Hashable, int] = {}  # After how many steps each model last did.
        self._given: set[Hashable] = set()

    def add(self, rank: int, observed: Observed) -> list[Mistake]:
        """Take in one observation, and give the warnings that it completes."""
        seen = observed.observation
        found: list[tuple[Hashable, str]] = []
        if not isinstance(seen, Replica | Batches):
            found = [((type(seen), getattr(seen, "started", seen.site)), wording.finding(seen))]
        elif everyone := self._complete(rank, seen):
            found = list(self._drift(everyone) if isinstance(seen, Replica) else _same(everyone))
        new = [text for key, text in found if key not in self._given]
        self._given.update(key for key, _ in found)
        return [Mistake(t, seen.site, action_of(observed.filters, t, seen.site)) for t in new]

    def _complete(self, rank: int, seen: Replica | Batches) -> dict[int, Any] | None:
        key = type(seen).__name__, seen.key, tuple(seen.ranks)
        own = self._incomplete.setdefault(key, {})
        own[rank] = seen
        if len(own) == len(seen.ranks):
            return dict(sorted(self._incomplete.pop(key).items()))
        if len(self._incomplete) > _MAX_INCOMPLETE * (1 + rank):
            del self._incomplete[next(iter(self._incomplete))]
        return None

    def _drift(self, replicas: Mapping[int, Replica]) -> Iterator[tuple[Hashable, str]]:
        first, *others = every = list(replicas.values())
        gaps = {}
        for name, weight in first.weights.items():
            copies = [each.weights[name] for each in every if name in each.weights]
            is_alike = len(copies) == len(every) and all(c.shape == weight.shape for c in copies)
            if is_alike and (gap := _gap(copies)) is not None:
                gaps[name] = gap
        if not gaps:
            self._agreed[first.model] = first.steps
            return
        culprit = next((each for each in every if each.reduction != "reduced"), first)
        cause: Cause
        if culprit.reduction != "reduced":
            is_early = not first.final and first.steps < _PATIENCE_STEPS
            if not first.steps or (culprit.may_average and is_early):
                return
            cause = culprit.reduction
        elif strays := [name for name in gaps if first.weights[name].role != "wrapped"]:
            cause = first.weights[strays[0]].role  # type: ignore[assignment]
            gaps = {name: gaps[name] for name in strays if first.weights[name].role == cause}
            if not max(each.steps for each in every):
                return
        elif any(each.steps != first.steps for each in others):
            cause = "steps"
        elif any(each.rates != first.rates for each in others):
            cause = "rates"
        elif first.final or all(gap <= _ROUNDING * _size(first, n) for n, gap in gaps.items()):
            return  # After its last step a rank may load the best weights, say, to save them.
        else:
            cause = "other" if first.model in self._agreed else "start"
        name = max(gaps, key=gaps.__getitem__)
        weights = {rank: each.weights[name] for rank, each in replicas.items()}
        alike = list(sides(weights, lambda each: (each.checksum, repr(each.values))).values())
        agreed = self._agreed.get(first.model)
        drift = Drift(cause, culprit, replicas, list(gaps), name, gaps[name], alike, agreed)
        yield (Replica, first.name, first.site), wording.drift(drift)


def _gap(copies: Sequence[Weight]) -> float | None:
    """Give the largest difference among the sampled values, or None if the copies agree."""
    if not any(all(map(math.isfinite, each.values)) for each in copies):
        return None  # A NaN's bits mean nothing.
    columns = zip(*(each.values for each in copies), strict=True)
    gap = max(max(c) - min(c) if all(map(math.isfinite, c)) else math.inf for c in columns)
    return gap if gap or len({each.checksum for each in copies}) > 1 else None


def _size(replica: Replica, name: str) -> float:
    return max(filter(math.isfinite, map(abs, replica.weights[name].values)), default=0.0)


def _same(everyone: Mapping[int, Batches]) -> Iterator[tuple[Hashable, str]]:
    def batches(seen: Batches) -> Hashable:
        return tuple((each.shape, each.digest) for one in seen.passes for each in one.inputs)

    for ranks in (ranks for ranks in sides(everyone, batches).values() if len(ranks) > 1):
        if _is_same_batch([everyone[rank] for rank in ranks]):
            yield Batches, wording.same_batch(ranks, everyone[ranks[0]])
            return
    by_generators = sides(everyone, lambda seen: tuple(one.generators for one in seen.passes))
    for ranks in by_generators.values():
        own = [everyone[rank] for rank in ranks]
        if len(ranks) > 1 and own[0].name and (noise := _same_noise(own)):
            yield Batches, wording.same_noise(ranks, own[0], noise)
            return


def _is_same_batch(own: Sequence[Batches]) -> bool:
    """Equal inputs are not enough, since the ranks may take their shares later, or of targets."""
    first = own[0]
    if not all(any(each.varied for each in one.inputs) for one in first.passes):
        return False
    if not first.name:  # These are gradients, which a counter would not be if it stood still.
        return len({one.inputs[0].digest for one in first.passes}) > 1
    for step in zip(*(each.passes for each in own), strict=False):
        # With dropout from other seeds, the same batch gives another loss.
        by_chance = step[0].drew_inside and len({one.generators for one in step}) == len(step)
        if step[0].loss is None or not (by_chance or len({one.loss for one in step}) == 1):
            return False
    return not first.passes[0].drew_inside or _changes(first.passes) or _has_one_loss(own)


def _changes(passes: Sequence[Pass]) -> bool:
    return len({tuple(each.digest for each in one.inputs) for one in passes}) > 1


def _has_one_loss(own: Sequence[Batches]) -> bool:
    return len({tuple(one.loss for one in each.passes) for each in own}) == 1


def _same_noise(own: Sequence[Batches]) -> Site | str | None:
    """Give the line that drew noise from equal generators, or the input that holds it.

    Equal seeds alone are no mistake: dropout does no harm, and ranks may slice one draw.
    """
    steps = list(zip(*(each.passes for each in own), strict=False))
    for step in steps:
        slices = len({tuple(each.offset for each in one.inputs) for one in step}) > 1
        if all(one.noise for one in step) and (step[0].noise_inside or not slices):
            return step[0].noise
    drawn = list(takewhile(lambda step: step[0].drew_before, reversed(steps)))
    for place in range(min(len(one.inputs) for step in steps for one in step) if drawn[1:] else 0):
        inputs = [step[0].inputs[place] for step in drawn]
        shared = all(len({one.inputs[place].digest for one in step}) == 1 for step in drawn)
        is_fresh = len({each.digest for each in inputs}) == len(inputs)
        is_random = all(e.name and e.varied and e.shape == inputs[0].shape for e in inputs)
        if shared and is_fresh and is_random and not all(each.ordered for each in inputs):
            return inputs[0].name
    return None
