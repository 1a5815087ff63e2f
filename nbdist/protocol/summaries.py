"""What a rank says of the data that it holds, for `%dist show` and `%dist memory`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

CHUNK = 2**17  # The most elements that are read, compared or sent at a time.

Path = tuple[str, ...]  # From the value to one of its parts: (".fc", ".weight") or ("['a']",).
Runs = tuple[tuple[int, int], ...]  # Ranges of indices along one dimension.
# A detail, such as a class or a mode, is compared like the rest, but listed only if it is at fault.
Role = Literal["parameter", "gradient", "buffer", "state", "setting", "item", "detail"]


class Statistics(NamedTuple):
    """A tensor's finite range and norm, and its other values. An index counts row by row."""

    low: float | None = None
    high: float | None = None
    norm: float = 0.0
    nans: int = 0
    infinities: int = 0
    first_nan: int | None = None
    first_infinity: int | None = None

    @staticmethod
    def of_all(some: Sequence["Statistics"]) -> "Statistics":
        def known(field: str) -> list[Any]:
            return [value for each in some if (value := getattr(each, field)) is not None]

        if len(some) == 1:
            return some[0]
        return Statistics(
            min(known("low"), default=None),
            max(known("high"), default=None),
            math.hypot(*known("norm")),
            sum(known("nans")),
            sum(known("infinities")),
            min(known("first_nan"), default=None),
            min(known("first_infinity"), default=None),
        )


class Sharding(NamedTuple):
    """A DTensor's layout, and this rank's place in it."""

    shape: tuple[int, ...]
    mesh: str
    placements: str
    inside: bool = True  # Whether this rank is in the mesh.
    piece: tuple[int, ...] = ()  # Equal on the ranks that should hold the same values.
    runs: tuple[Runs, ...] | None = None  # For each dimension. None if that cannot be known.
    partial: str = ""  # The reduction that is pending: "sum".


class Sketch(NamedTuple):
    """A tensor, small enough to draw."""

    values: str = ""  # All of them, if they are few.
    means: "NDArray[Any] | None" = None  # Of each block, or NaN if a value is not finite.
    histogram: Sequence[int] = ()  # From `low` to `high`.


class TensorSummary(NamedTuple):
    """A tensor's form and statistics. For a DTensor they are those of the local part."""

    shape: tuple[int, ...]
    dtype: str
    device: str
    nbytes: int
    statistics: Statistics = Statistics()
    digests: tuple[int, ...] = ()  # Of each chunk's bits.
    sharding: Sharding | None = None
    sketch: Sketch = Sketch()
    unread: str = ""  # Why its values could not be read.


class Chunk(NamedTuple):
    start: int
    digest: int  # Unlike the summary's, if the tensor has been written to since.
    values: "NDArray[Any]"


class Plain(NamedTuple):
    """Anything but a tensor."""

    text: str
    digest: int
    finite: bool = True
    unread: str = ""  # Why it could not be read. Its text is then its class.
    same_as: Path | None = None  # It is the object that was first met there.


# A layer's or a tensor's scalar attributes: each one's step, its value, and why it may differ.
# They are many, so they become parts of their own only where they are at fault.
Details = tuple[tuple[str, Plain, str], ...]


class Part(NamedTuple):
    """One leaf of a value."""

    role: Role
    value: TensorSummary | Plain
    by_design: str = ""  # Why it may differ from rank to rank.
    details: Details = ()


@dataclass(frozen=True)
class Summary:
    """An expression's value on one rank. A tensor or a plain value has one part, with no path."""

    kind: str  # Its class.
    parts: Mapping[Path, Part]
    complete: bool = True  # False if it has too many parts.
    error: str = ""  # What the expression raised instead.


class Held(NamedTuple):
    """One storage, or all those of one holder."""

    path: str
    nbytes: int
    detail: str  # `float32[4, 4] on cuda:0`, or how many storages.
    history: bool = False  # Only the history or a traceback holds it.


class Peak(NamedTuple):
    """The most bytes that a rank held during a cell. None stands for what could not be read."""

    cell: int
    process: int | None
    gpu: int | None
    halted: bool = False  # The cell will go on.


class Split(NamedTuple):
    """The bytes on a rank's own device, by what they are for."""

    parameters: int = 0
    gradients: int = 0
    optimiser_state: int = 0
    activations: int = 0
    rest: int = 0


@dataclass(frozen=True)
class Holdings:
    """One rank's memory. Sizes are bytes."""

    largest: Sequence[Held]
    holders: Sequence[Held]
    count: int
    by_device: Mapping[str, int]
    history: int  # What `%dist free` would drop.
    process: int = 0
    allocated: int | None = None  # By torch's GPU allocator,
    reserved: int | None = None  # and with its cache.
    split: Split = field(default_factory=Split)
    buckets: int = 0  # Of the rest, DDP's second copy of the gradients.
    peak: Peak | None = None


class Freed(NamedTuple):
    tensors: int
    cache: int  # What the GPU's allocator gave back to the driver.
