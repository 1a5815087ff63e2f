"""Finds the layout in which the ranks' pieces of a tensor come closest to the reference's."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import hypot, inf, isfinite, prod
from typing import Literal, NamedTuple

import numpy as np

from nbdist.checking.regions import Region, Shape, groupings
from nbdist.checking.sketches import Sketch, norm
from nbdist.protocol.summaries import Runs

Combination = Literal["", "sum", "mean"]
FEW = 8  # With fewer elements than this, any two tensors look like multiples of each other.


class Piece(NamedTuple):
    """What one rank holds of a tensor."""

    rank: int
    shape: Shape
    sketch: Sketch
    call: int = 0  # Which of its module's calls gave it.
    runs: tuple[Runs, ...] | None = None  # Where a DTensor says that it lies.
    regions: frozenset[Region] | None = None  # Where it may lie, if its weights have told.
    magnitude: float = 0.0  # The norm of what it was subtracted from, if anything.


class Spot(NamedTuple):
    """A region of what one of the reference's calls gave."""

    call: int
    region: Region


class Part(NamedTuple):
    """One piece, or the combination of several, beside the part of the reference that it is."""

    ranks: tuple[int, ...]
    spot: Spot
    got: Sketch
    wanted: Sketch
    magnitude: float  # The norm of the numbers that were rounded on the way.

    @property
    def error(self) -> float:
        return norm(self.got - self.wanted)


@dataclass
class Fit:
    """A layout of some pieces. Its distances are absolute, and over all of them together."""

    parts: list[Part]
    combination: Combination = ""
    covered: int = 0  # The reference's elements that some part stands for.

    @cached_property
    def got(self) -> Sketch:
        return np.concatenate([part.got for part in self.parts])

    @cached_property
    def wanted(self) -> Sketch:
        return np.concatenate([part.wanted for part in self.parts])

    @cached_property
    def error(self) -> float:
        return error if isfinite(error := norm(self.got - self.wanted)) else inf

    @property
    def norm(self) -> float:
        return norm(self.wanted)

    @property
    def magnitude(self) -> float:
        return hypot(*(part.magnitude for part in self.parts))

    @property
    def size(self) -> int:
        return sum(region.size for _, region in {part.spot for part in self.parts})

    @property
    def ratio(self) -> float:
        """The multiple of the reference that is closest to the pieces."""
        return float(self.got @ self.wanted) / self.norm**2 if self.norm else inf

    @cached_property
    def residual(self) -> float:
        """The share of the pieces that no multiple of the reference accounts for."""
        if self.error in (0, inf):
            return self.error
        if self.size < FEW or not (self.norm and self.got.any()):
            return self.error / max(self.norm, norm(self.got))
        return norm(self.got - self.ratio * self.wanted) / norm(self.got)


def fit(
    pieces: Sequence[Piece],
    candidates: Mapping[Spot, Sketch],
    combinations: Sequence[Combination] = ("",),
) -> Fit | None:
    """Give the closest layout, or None if some piece has the shape of no candidate."""
    fits = []
    for alike in by_shape(pieces).values():
        spots = [spot for spot in candidates if spot.region.shape == alike[0].shape]
        best = None
        for each in _fits(alike, spots, candidates, combinations) if spots else ():
            if best is None or _is_better(each, best):
                best = each
        if best is None:
            return None
        fits.append(best)
    if not fits:
        return None
    parts = [part for each in fits for part in each.parts]
    combination = max(each.combination for each in fits)
    return Fit(parts, combination, _covered(parts, candidates))


def closeness(pieces: Sequence[Piece], candidates: Mapping[Spot, Sketch]) -> float:
    """Give the residual of some pieces of one shape, from one of the reference's calls.

    Of pieces from several calls only the closest counts, since the rest may be another call's.
    """
    fits = list(_fits(pieces, list(candidates), candidates, ("", "sum"))) if candidates else []
    if any(piece.call for piece in pieces):
        fits = [Fit([min(each.parts, key=lambda part: part.error)]) for each in fits]
    return min((each.residual for each in fits), default=inf)


def residuals(piece: Piece, wanted: np.ndarray) -> np.ndarray:
    """Give the share of a piece that no multiple of each of these sketches accounts for."""
    lengths = np.linalg.norm(wanted, axis=1) * norm(piece.sketch)
    cosines = np.nan_to_num(wanted @ piece.sketch / (lengths + 1e-300))
    return np.sqrt(1 - np.clip(cosines, 0, 1) ** 2)


def by_shape(pieces: Sequence[Piece]) -> dict[Shape, list[Piece]]:
    found = defaultdict(list)
    for piece in pieces:
        if prod(piece.shape):
            found[piece.shape].append(piece)
    return found


def _is_better(new: Fit, old: Fit) -> bool:
    """Say whether a layout is so much closer that it is worth preferring to a simpler one."""
    if new.residual < old.residual / 2:
        return True
    return new.residual <= 2 * old.residual and 4 * new.error * old.norm < old.error * new.norm


def _fits(
    pieces: Sequence[Piece],
    spots: Sequence[Spot],
    candidates: Mapping[Spot, Sketch],
    combinations: Sequence[Combination],
) -> Iterator[Fit]:
    wanted = np.stack([candidates[spot] for spot in spots])
    for combination in combinations:
        for groups in _groups(pieces) if combination else [[[piece] for piece in pieces]]:
            share = len(groups[0]) if combination == "mean" else 1
            got = np.stack([sum(piece.sketch for piece in group) / share for group in groups])
            parts = []
            for group, own, costs in zip(groups, got, _costs(got, wanted, spots), strict=True):
                for regions in {piece.regions for piece in group} - {None}:
                    costs += [0 if spot.region in (regions or ()) else inf for spot in spots]
                if costs[at := int(costs.argmin())] == inf:
                    break
                ranks = tuple(piece.rank for piece in group)
                magnitude = hypot(*(piece.magnitude or norm(piece.sketch) for piece in group))
                parts.append(Part(ranks, spots[at], own, wanted[at], magnitude / share))
            else:
                yield Fit(parts, combination)
                if not combination and Fit(parts).error <= 1e-5 * Fit(parts).norm:
                    return


def _costs(got: np.ndarray, wanted: np.ndarray, spots: Sequence[Spot]) -> np.ndarray:
    """Rate each pair by its angle, which a wrong scale leaves alone, and then by its distance."""
    with np.errstate(all="ignore"):
        dots = got @ wanted.T
        ours, theirs = (got**2).sum(1)[:, None], (wanted**2).sum(1)
        costs = 1e-3 * (1 - 2 * dots / (ours + theirs + 1e-300)) * (ours + theirs > 0)
        if prod(spots[0].region.shape) >= FEW:
            costs += (1 - dots / np.sqrt(ours * theirs + 1e-300)) * (ours > 0)
    return np.nan_to_num(costs, nan=3, posinf=3, neginf=3)


def _groups(pieces: Sequence[Piece]) -> Iterator[list[list[Piece]]]:
    """Yield each way in which the pieces could be partial sums. Copies of one another are not."""
    calls = defaultdict(list)
    for piece in pieces:
        calls[piece.call].append(piece)
    if len(counts := set(map(len, calls.values()))) == 1:
        for grouping in groupings(counts.pop()):
            groups = [[own[at] for at in group] for own in calls.values() for group in grouping]
            if not all(np.array_equal(p.sketch, g[0].sketch) for g in groups for p in g[1:]):
                yield groups


def _covered(parts: Sequence[Part], candidates: Mapping[Spot, Sketch]) -> int:
    """Count the elements that the parts stand for. Where rows are alike, one may stand for more."""
    chosen = {part.spot: part for part in parts}
    covered = sum(spot.region.size for spot in chosen)
    for spot, sketch in candidates.items():
        if spot not in chosen and any(
            other.region.shape == spot.region.shape
            and norm(sketch - part.wanted) <= max(2 * min(part.error, 0.05 * norm(sketch)), 0)
            for other, part in chosen.items()
        ):
            covered += spot.region.size
    return covered
