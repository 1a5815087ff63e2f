"""Sets what the ranks hold side by side: which are alike, and which should be."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from nbdist.protocol.summaries import Part, Path, Plain, Statistics, Summary, TensorSummary

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Value = TensorSummary | Plain

_MAX_NESTED_REPEATS = 8
# Parameters come first, since gradients and buffers often differ for a good reason.
_ORDER = ["parameter", "setting", "state", "item", "detail", "gradient", "buffer"]


def sides(held: Mapping[int, T], key: Callable[[T], K]) -> dict[K, list[int]]:
    """Groups the ranks that are alike in `key` of what they hold."""
    found: dict[K, list[int]] = {}
    for rank, each in held.items():
        found.setdefault(key(each), []).append(rank)
    return found


@dataclass
class Difference:
    """How two copies of a tensor differ, in the chunks that have been compared."""

    chunks: int  # Those that differ,
    compared: int = 0  # and how many of them are counted here.
    count: int = 0
    largest: float | None = None  # Where both are finite.
    first: tuple[int, Any, Any] | None = None  # Its index, this copy's value and the other's.

    def add(self, start: int, own: "NDArray[Any]", other: "NDArray[Any]") -> None:
        """Counts one chunk's differences. Chunks must come in their order."""
        import numpy as np  # The coordinator does without it.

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
    ranks: list[int]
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

    def __init__(self, path: Path, parts: Mapping[int, Part]) -> None:
        self.path = path
        self.role = min((part.role for part in parts.values()), key=_ORDER.index)
        self.values = values = {rank: part.value for rank, part in parts.items()}
        self.copies = [Copy(values[ranks[0]], ranks) for ranks in sides(values, _identity).values()]
        self.uniform = len({_form(copy.value) for copy in self.copies}) == 1
        reasons = {part.by_design for part in parts.values()}
        self.by_design = reasons.pop() if self.uniform and len(reasons) == 1 else ""
        pieces: dict[Hashable, list[Copy]] = {}
        for copy in self.copies:
            pieces.setdefault(self.uniform and _piece(copy.value), []).append(copy)
        self.norms: list[Copy] = []  # One for each piece.
        self.varies = False  # Its copies differ, as they are meant to.
        for piece, copies in pieces.items():
            norm = max(copies, key=lambda copy: (copy.finite, len(copy.ranks)))
            if piece is not None:
                self.norms.append(norm)
            for copy in copies:
                if copy is not norm and self.by_design:
                    self.varies = True
                elif copy is not norm:
                    copy.unlike = norm

    @property
    def unread(self) -> str:
        """Says why some rank could not read it, if one could not."""
        return next((copy.value.unread for copy in self.copies if copy.value.unread), "")

    @property
    def first(self) -> Any:
        return (self.norms or self.copies)[0].value

    @cached_property
    def odd(self) -> list[Copy]:
        """Lists the copies that differ: first any that is not finite, then the furthest in norm."""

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
        """Joins the shards' statistics, unless a reduction is pending or some are missing."""
        first = self.first
        if not isinstance(first, TensorSummary) or first.unread or self.varies:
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
        self.complete = all(each.complete for each in self.summaries.values())
        everyone = len(self.summaries)
        held = _by_path({rank: each.parts for rank, each in self.summaries.items()})
        held |= _details_at_fault(held)
        if not self.complete:  # The ranks may have stopped at different places.
            held = {path: parts for path, parts in held.items() if len(parts) == everyone}
        telling = [path for path in held if not _goes_without_saying(path, held, everyone)]
        self.parts = [Compared(path, held[path]) for path in telling or held]

    def differing(self) -> list[Compared]:
        """Lists the parts whose copies differ and should not, the most telling first."""
        return sorted((p for p in self.parts if p.odd), key=lambda p: _ORDER.index(p.role))


def _by_path(ranks: Mapping[int, Mapping[Path, Part]]) -> dict[Path, dict[int, Part]]:
    """Joins the ranks' parts. One rank may hold an object twice where another has two copies."""
    held: dict[Path, dict[int, Part]] = {}
    for rank, own in ranks.items():
        for path, part in own.items():
            held.setdefault(path, {})[rank] = part
    for _ in range(_MAX_NESTED_REPEATS):
        if not (repeats := _unmatched_repeats(held)):
            break
        for path, parts in [(path, dict(parts)) for path, parts in held.items()]:
            for length in range(1, len(path) + 1):
                for rank, again in repeats.get(path[:length], ()):
                    if rank in parts:
                        held.setdefault(again + path[length:], {})[rank] = parts[rank]
    return held


def _unmatched_repeats(held: Mapping[Path, dict[int, Part]]) -> dict[Path, list[tuple[int, Path]]]:
    """Gives, by an object's first path, the ranks that alone meet it again, and where they do."""
    found: dict[Path, list[tuple[int, Path]]] = {}
    for path, parts in held.items():
        firsts = [getattr(part.value, "same_as", None) for part in parts.values()]
        if len(set(firsts)) > 1:
            for rank, first in zip(parts, firsts, strict=True):
                if first is not None and first != path[: len(first)]:  # Or it is a cycle.
                    found.setdefault(first, []).append((rank, path))
    return found


def _details_at_fault(held: Mapping[Path, dict[int, Part]]) -> dict[Path, dict[int, Part]]:
    """Makes parts of the details of each object whose details differ, or are not all finite."""
    found: dict[Path, dict[int, Part]] = {}
    for path, parts in held.items():
        first, *others = (part.details for part in parts.values())
        if others.count(first) < len(others) or not all(value.finite for _, value, _ in first):
            for rank, part in parts.items():
                for step, value, by_design in part.details:
                    found.setdefault((*path, step), {})[rank] = Part("detail", value, by_design)
    return found


def _goes_without_saying(path: Path, held: Mapping[Path, dict[int, Part]], everyone: int) -> bool:
    """Says whether a part is a detail that is in order, or whose owner already differs."""
    parts = held[path]
    first, *others = parts.values()
    value = first.value
    if first.role != "detail" or not isinstance(value, Plain) or value.unread or not value.finite:
        return False
    if any(other.value != value for other in others):
        return False
    if len(parts) == everyone:
        return True
    owner = held.get(path[:-1], {}) if path else {}
    kinds = {_form(part.value) or _identity(part.value) for part in owner.values()}
    return bool(owner) and (len(owner) < everyone or len(kinds) > 1)


def differing_chunks(copies: Sequence[Copy]) -> Iterator[tuple[int, list[Copy]]]:
    """Yields each chunk's number, with the copies that differ there."""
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
        return value.digest, value.unread
    return _form(value), _piece(value), value.shape, value.digests
