"""Lists the parts of a whole tensor that a rank's piece of a given shape could be."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, product
from math import prod
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbdist.protocol.summaries import Runs

Shape = tuple[int, ...]
_MAX_SECTION_RATIO = 16  # Of a fused projection's queries to its keys.


class Region(NamedTuple):
    """The indices that a piece of `shape` holds along each dimension of a view of the whole.

    They may be fewer than it has rows, if it is padded with zeros.
    """

    shape: Shape
    whole: Shape  # That of the view.
    runs: tuple[Runs, ...]
    view: Literal["", "flat", "transposed"] = ""

    @property
    def size(self) -> int:
        return prod(map(length, self.runs))

    @property
    def cuts(self) -> list[int]:
        """The dimensions along which it is not whole."""
        return [dim for dim, runs in enumerate(self.runs) if length(runs) < self.whole[dim]]

    def take(self, tensor: Tensor) -> Tensor:
        if self.view:
            tensor = tensor.reshape(-1) if self.view == "flat" else tensor.mT
        for dim in sorted(self.cuts, key=lambda dim: len(self.runs[dim])):
            if len(runs := self.runs[dim]) == 1:
                tensor = tensor.narrow(dim, runs[0][0], length(runs))
            else:
                indices = np.concatenate([np.arange(*run) for run in runs])
                tensor = tensor.index_select(dim, torch.from_numpy(indices).to(tensor.device))
        return tensor


def length(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def groupings(count: int) -> Iterator[list[range]]:
    """Yield each way to divide so many ranks along an axis of a mesh, into groups of 2 or more."""
    for size in _divisors(count)[1:]:
        for stride in _divisors(count // size):
            firsts = (first for first in range(count) if first // stride % size == 0)
            yield [range(first, first + size * stride, stride) for first in firsts]


class Search:
    """Proposes regions, the usual ones first, and remembers the unusual ones that have matched."""

    def __init__(self) -> None:
        self._learnt: dict[tuple[int, int], dict[Runs, None]] = {}

    def usual(self, whole: Shape, shape: Shape, peers: Sequence[Shape], most: int) -> list[Region]:
        """Give the blocks of this shape, if `most` of them could make up the whole.

        `peers` are the shapes of all the pieces, in rank order, which place uneven ones.
        """
        if prod(whole) > most * max(map(prod, [shape, *peers])):
            return []
        if len(whole) != len(shape):
            return self._flat(whole, shape, peers)
        return [Region(shape, whole, runs) for runs in product(*_blocks(whole, shape, peers))]

    def unusual(
        self, whole: Shape, shape: Shape, peers: Sequence[Shape], most: int
    ) -> Iterator[list[Region]]:
        """Yield other families of regions: in stripes, transposed, or out of the flattened one."""
        if prod(whole) > most * max(map(prod, [shape, *peers])):
            return
        if len(whole) == len(shape):
            blocks = _blocks(whole, shape, peers)
            cut = [dim for dim in range(len(whole)) if shape[dim] < whole[dim]]
            yield self.learnt(whole, shape)
            striped = [(dim, each) for dim in cut for each in _stripes(whole[dim], shape[dim])]
            for dim, family in striped:
                choices = [*blocks[:dim], family, *blocks[dim + 1 :]]
                yield [Region(shape, whole, runs) for runs in product(*choices)]
            yield self._flat(whole, shape, peers)
        if len(whole) == len(shape) > 1:
            turned = (*whole[:-2], whole[-1], whole[-2])
            yield [
                each._replace(view="transposed") for each in self.usual(turned, shape, peers, most)
            ]
        if len(whole) == 1 < len(shape):  # Several tensors that were joined, such as q, k and v.
            for family in _stripes(whole[0], prod(shape)):
                yield [Region(shape, whole, (runs,), "flat") for runs in family]

    def learn(self, regions: Iterable[Region]) -> None:
        for region in regions:
            for side, runs in zip(region.whole, region.runs, strict=True):
                if len(runs) > 1:
                    self._learnt.setdefault((side, length(runs)), {})[runs] = None

    @property
    def lessons(self) -> int:
        return sum(map(len, self._learnt.values()))

    def learnt(self, whole: Shape, shape: Shape) -> list[Region]:
        """Give the regions whose stripes, along some dimension, have matched before."""
        if len(whole) != len(shape):
            return []
        stripes = [self._learnt.get(sides, {}) for sides in zip(whole, shape, strict=True)]
        blocks = _blocks(whole, shape, ()) if any(stripes) else []
        choices = ([*blocks[:dim], each, *blocks[dim + 1 :]] for dim, each in enumerate(stripes))
        return [Region(shape, whole, runs) for each in choices for runs in product(*each)]

    def _flat(self, whole: Shape, shape: Shape, peers: Sequence[Shape]) -> list[Region]:
        side, size = prod(whole), prod(shape)
        [blocks] = _blocks((side,), (size,), [(prod(peer),) for peer in peers])
        return [Region(shape, (side,), (runs,), "flat") for runs in blocks]


def _blocks(whole: Shape, shape: Shape, peers: Sequence[Shape]) -> list[list[Runs]]:
    """Give the unbroken runs that a piece could hold along each dimension."""
    found: list[list[Runs]] = []
    for dim, (side, size) in enumerate(zip(whole, shape, strict=True)):
        starts = {*range(0, side, size), side - size}
        sizes = [peer[dim] for peer in peers if len(peer) == len(whole)]
        if len(set(sizes)) > 1:
            for group in (group for each in groupings(len(sizes)) for group in each):
                own = [sizes[index] for index in group]
                if sum(own) == side:
                    offsets = zip(accumulate(own, initial=0), own, strict=False)
                    starts.update(start for start, each in offsets if each == size)
        # Only the last piece along the first dimension may be padded.
        last = side - 1 if dim == 0 and size < 2 * side else side - size
        found.append([((at, min(at + size, side)),) for at in sorted(starts) if 0 <= at <= last])
    return found


def _stripes(side: int, size: int) -> Iterator[list[Runs]]:
    """Yield each family of pieces that take a part of several sections."""
    if size >= side:
        return
    if side % size == 0:
        count = side // size
        if size % 2 == 0:  # Ring attention's zigzag.
            half, pairs = size // 2, ((each, 2 * count - 1 - each) for each in range(count))
            yield [tuple((at * half, (at + 1) * half) for at in pair) for pair in pairs]
        sections = [(1,) * number for number in _divisors(size)[1:-1] if number <= 64]
        sections += [(ratio, 1, 1) for ratio in range(2, _MAX_SECTION_RATIO + 1)]
        for shares in (each for each in sections if size % sum(each) == 0):
            widths = [share * size // sum(shares) for share in shares]
            starts = list(zip(accumulate(widths, initial=0), widths, strict=False))
            yield [
                tuple(
                    (at * count + n * width, at * count + (n + 1) * width) for at, width in starts
                )
                for n in range(count)
            ]
    for count in sorted({side // size, -(-side // size)} - {1}):  # Dealt in turn, as by a sampler.
        dealt = (range(first, side, count) for first in range(count))
        if size <= 2**16:
            yield [tuple((at, at + 1) for at in each) for each in dealt if len(each) == size]


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
