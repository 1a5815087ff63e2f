"""Works out which part of a DTensor a rank holds, without touching its data."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from nbdist.protocol.summaries import Runs, Sharding
from nbdist.serialization.sharded import is_dtensor

if TYPE_CHECKING:  # Importing it takes a while.
    from torch.distributed.tensor import Placement

Shape = tuple[int, ...]


class Region(NamedTuple):
    """A shard's first index and its size along each dimension, as checkpoints record them."""

    offsets: Shape
    sizes: Shape


def region_of(tensor: Any) -> Region:
    """Locates this rank's part of a tensor, which is all of a plain one."""
    if not is_dtensor(tensor):
        return Region((0,) * tensor.dim(), tuple(tensor.shape))
    return region_in(tuple(tensor.shape), tensor.device_mesh, tensor.placements)


def region_in(shape: Shape, mesh: DeviceMesh, placements: "tuple[Placement, ...]") -> Region:
    """Locates this rank's part of a tensor that is yet to be made."""
    if (coordinate := mesh.get_coordinate()) is None:
        return Region((0,), (0,))
    runs = locate(shape, tuple(mesh.shape), tuple(coordinate), tuple(placements))
    offsets = (own[0][0] if own else side for own, side in zip(runs, shape, strict=True))
    return Region(tuple(offsets), tuple(map(_length, runs)))


@lru_cache(maxsize=4096)
def locate(shape: Shape, mesh: Shape, coordinate: Shape, placements: Any) -> tuple[Runs, ...]:
    """Gives the indices that one place in a mesh holds, along each dimension."""
    runs: list[Runs] = [((0, side),) for side in shape]
    for placement, index, count in zip(placements, coordinate, mesh, strict=True):
        if not (placement.is_replicate() or placement.is_partial()):
            stripes = _chunks(runs[placement.dim], int(getattr(placement, "split_factor", 1)))
            runs[placement.dim] = tuple(r for each in stripes for r in _chunks(each, count)[index])
    return tuple(runs)


def sharding(dtensor: Any, local_shape: tuple[int, ...]) -> Sharding:
    """Describes a DTensor's layout, and this rank's place in it."""
    mesh, placements = dtensor.device_mesh, dtensor.placements
    names = mesh.mesh_dim_names
    sides = [f"{names[d]} {n}" if names else str(n) for d, n in enumerate(mesh.shape)]
    whole = Sharding(tuple(dtensor.shape), " × ".join(sides), ", ".join(map(_name, placements)))  # noqa: RUF001
    if (coordinate := mesh.get_coordinate()) is None:
        return whole._replace(inside=False)
    runs = locate(whole.shape, tuple(mesh.shape), tuple(coordinate), tuple(placements))
    known = tuple(map(_length, runs)) == local_shape  # `from_local` takes shards of any size.
    places = zip(placements, coordinate, strict=True)
    reductions = [placement.reduce_op for placement in placements if placement.is_partial()]
    return whole._replace(
        piece=tuple(index for placement, index in places if not placement.is_replicate()),
        runs=runs if known else None,
        partial=" and ".join(dict.fromkeys(reductions)),
    )


def _name(placement: Any) -> str:
    if placement.is_replicate():
        return "Replicate"
    if placement.is_partial():
        return f"Partial({placement.reduce_op})"
    if (stripes := getattr(placement, "split_factor", 1)) > 1:
        return f"Shard({placement.dim}) in {stripes} stripes"
    return f"Shard({placement.dim})"


def _length(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def _chunks(runs: Runs, count: int) -> list[Runs]:
    """Splits indices as `torch.chunk` does, with empty ones at the end."""
    size = -(-_length(runs) // count)
    return [_slice(runs, index * size, (index + 1) * size) for index in range(count)]


def _slice(runs: Runs, begin: int, end: int) -> Runs:
    found, passed = [], 0
    for start, stop in runs:
        left, right = max(start, start + begin - passed), min(stop, start + end - passed)
        if left < right:
            found.append((left, right))
        passed += stop - start
    return tuple(found)
