"""What one rank's snapshot holds, apart from its tensors' bytes.

It is stored as a pickle of built-in types alone, so that it names none of our classes.
"""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import torch

VERSION = 2

Path = tuple[str | int, ...]


class Refused(Exception):
    """Bad input. Nothing has been changed."""


class NotYet(Refused):
    """A snapshot cannot be taken at this safe point, and may be at the next."""


class NoRoom(Refused):
    """There is too little memory for a snapshot of this size."""


class Piece(NamedTuple):
    """This rank's part of a tensor: a shard, or else all of it."""

    path: Path
    dtype: str
    shape: tuple[int, ...]  # The whole tensor's.
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    on_gpu: bool
    role: str  # "parameter", "leaf" if it only requires a gradient, or "".
    gradient: str  # The key of its piece, "spent" if a step has used it, or "" for none.
    placements: bytes  # A DTensor's, pickled.
    mesh_size: int  # 0 for a plain tensor.
    at: int = 0  # In the bytes of
    segment: str = ""  # this part of memory.

    @property
    def region(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.offsets, self.sizes

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def nbytes(self) -> int:
        return torch.Size(self.sizes).numel() * self.torch_dtype.itemsize


class Variable(NamedTuple):
    kind: str  # module, optimizer, stateful or value.
    skeleton: bytes  # Its state, pickled, with a key in each tensor's place.
    keys: Sequence[str]
    layout: Any = None  # What the live object must still have, to take that state.
    attributes: bytes = b""  # Another skeleton, of what that state leaves out.


@dataclass
class Index:
    serial: int
    time: float
    names: Sequence[str]  # With those that only other ranks have.
    variables: dict[str, Variable] = field(default_factory=dict)
    pieces: dict[str, Piece] = field(default_factory=dict)
    plain: dict[str, tuple[Path, Any]] = field(default_factory=dict)  # For torch's own loader.
    random: Mapping[str, Any] = field(default_factory=dict)
    log: tuple[Any, ...] = (0, ())  # The count of `nbdist.log`.
    image: bytes = b""  # All that a job needs to go on, apart from what is among the pieces.
    run: str = ""

    def dumps(self) -> bytes:
        tables = {
            "variables": {name: tuple(each) for name, each in self.variables.items()},
            "pieces": {key: tuple(each) for key, each in self.pieces.items()},
        }
        return pickle.dumps(vars(self) | tables | {"version": VERSION}, protocol=5)

    @classmethod
    def loads(cls, data: bytes) -> Self:
        fields = pickle.loads(data)
        del fields["version"]  # A folder's manifest has it too, and is read first.
        index = cls(**fields)
        index.variables = {name: Variable(*each) for name, each in index.variables.items()}
        index.pieces = {key: Piece(*each) for key, each in index.pieces.items()}
        return index


class Source(Protocol):
    """A whole snapshot, to be read."""

    size: int

    def index(self, rank: int) -> Index: ...

    def piece(self, rank: int, key: str) -> torch.Tensor:
        """Give a rank's part of a tensor, on the CPU. It must not be written to or kept."""
