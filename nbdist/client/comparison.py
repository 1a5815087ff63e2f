"""Sets the ranks' summaries of one value side by side: which are alike, and which should be."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from nbdist.protocol.summaries import Path, Plain, Role, Statistics, Summary, TensorSummary

Value = TensorSummary | Plain


@dataclass
class Difference:
    """Between two copies of a tensor, in the chunks that have been compared."""

    chunks: int  # Those that differ,
    compared: int = 0  # and how many of them are counted here.
    count: int = 0
    largest: float | None = None  # Where both are finite.
    first: tuple[int, Any, Any] | None = None  # Its index, this copy's value and the other's.

    def add(self, start: int, own: Any, other: Any) -> None:
        """Chunks must come in their order."""
        self.compared += 1
        unequal = np.flatnonzero((own != other) & ((own == own) | (other == other)))
        if not unequal.size:
            return
        own, other = own[unequal], other[unequal]
        self.count += unequal.size
        self.first = self.first or (start + int(unequal[0]), own[0].item(), other[0].item())
        if own.dtype.kind in "biu":  # Unsigned, so that no difference overflows.
            more, less = np.maximum(own, other), np.minimum(own, other)
            gaps = more.astype(np.uint64) - less.astype(np.uint64)
        else:
            finite = np.isfinite(own) & np.isfinite(other)
            with np.errstate(over="ignore"):
                gaps = np.abs(own[finite].astype(np.result_type(own, float)) - other[finite])
        if gaps.size:
            self.largest = max(self.largest or 0, gaps.max().item())


@dataclass(eq=False)
class Copy:
    """Ranks that hold the same bits of one part."""

    value: Any
    ranks: list[int] = field(default_factory=list)
    unlike: "Copy | None" = None  # The copy that it should equal, and does not.
    difference: Difference | None = None

    @property
    def finite(self) -> bool:
        if isinstance(self.value, Plain):
            return self.value.finite
        return not (self.value.statistics.nans or self.value.statistics.infinities)

    @property
    def comparable(self) -> bool:
        """Whether it differs in its values alone."""
        if self.unlike is None or not isinstance(self.value, TensorSummary):
            return False
        other = self.unlike.value
        return _form(self.value) == _form(other) and self.value.shape == other.shape


class Compared:
    """One part on all ranks. Of copies that should agree, the commonest finite one is the norm."""

    def __init__(self, path: Path, role: Role, values: Mapping[int, Value]) -> None:
        self.path, self.role, self.values = path, role, values
        alike: dict[Hashable, Copy] = {}
        for rank, value in values.items():
            alike.setdefault(_identity(value), Copy(value)).ranks.append(rank)
        self.copies = list(alike.values())
        self.uniform = len({_form(copy.value) for copy in self.copies}) == 1
        pieces: dict[Hashable, list[Copy]] = {}
        for copy in self.copies:
            pieces.setdefault(self.uniform and _piece(copy.value), []).append(copy)
        self.norms: list[Copy] = []  # One for each piece.
        for piece, copies in pieces.items():
            norm = max(copies, key=lambda copy: (copy.finite, len(copy.ranks)))
            self.norms += [norm] * (piece is not None)
            for copy in copies:
                copy.unlike = None if copy is norm else norm

    @property
    def first(self) -> Any:
        return (self.norms or self.copies)[0].value

    @cached_property
    def odd(self) -> list[Copy]:
        """Those that differ: first any that is not finite, then the furthest in norm."""

        def oddness(copy: Copy) -> tuple[bool, float]:
            if not (copy.comparable and copy.unlike):
                return copy.finite, -math.inf
            return copy.finite, -abs(copy.value.statistics.norm - copy.unlike.value.statistics.norm)

        return sorted((copy for copy in self.copies if copy.unlike), key=oddness)

    @property
    def not_finite(self) -> list[Copy]:
        return [copy for copy in self.copies if not copy.finite]

    @property
    def whole(self) -> Statistics | None:
        """Of a tensor with all its shards, unless it is still to be reduced or some are missing."""
        first = self.first
        if not isinstance(first, TensorSummary) or first.unread:
            return None
        if first.sharding is not None:
            held = sum(math.prod(copy.value.shape) for copy in self.norms)
            if first.sharding.partial or held != math.prod(first.sharding.shape):
                return None
        return Statistics.of_all([copy.value.statistics for copy in self.norms])


class Comparison:
    """An expression on all the ranks that were asked."""

    def __init__(self, expression: str, summaries: Mapping[int, Summary]) -> None:
        self.expression = expression
        self.errors = {rank: each.error for rank, each in summaries.items() if each.error}
        self.summaries = {rank: each for rank, each in summaries.items() if not each.error}
        found: dict[tuple[Path, Role], dict[int, Value]] = {}
        for rank, summary in self.summaries.items():
            for path, part in summary.parts.items():
                found.setdefault((path, part.role), {})[rank] = part.value
        self.parts = [Compared(path, role, values) for (path, role), values in found.items()]

    def differing(self) -> list[Compared]:
        """Parameters first: gradients and buffers often differ for a good reason."""
        order = ["parameter", "setting", "state", "item", "gradient", "buffer"]
        return sorted((p for p in self.parts if p.odd), key=lambda p: order.index(p.role))


def differing_chunks(copies: Sequence[Copy]) -> Iterator[tuple[int, list[Copy]]]:
    """Each chunk's number, with the copies that differ there."""
    found: dict[int, list[Copy]] = {}
    for copy in copies:
        assert copy.unlike is not None
        pairs = enumerate(zip(copy.value.digests, copy.unlike.value.digests, strict=True))
        numbers = [number for number, (own, other) in pairs if own != other]
        copy.difference = Difference(len(numbers))
        for number in numbers:
            found.setdefault(number, []).append(copy)
    yield from sorted(found.items(), key=lambda item: item[0])


def _form(value: Value) -> Hashable:
    if isinstance(value, Plain):
        return None
    layout = value.sharding[:3] if value.sharding else value.shape
    return layout, value.dtype, value.unread


def _piece(value: Value) -> Hashable:
    if isinstance(value, Plain) or value.sharding is None:
        return ()
    return value.sharding.piece if value.sharding.inside else None


def _identity(value: Value) -> Hashable:
    if isinstance(value, Plain):
        return value.digest
    return _form(value), _piece(value), value.shape, value.digests
