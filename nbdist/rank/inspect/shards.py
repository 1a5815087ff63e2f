"""Which part of a DTensor this rank holds, worked out without touching its data."""

from typing import Any

from nbdist.protocol.summaries import Runs, Sharding


def sharding(dtensor: Any, local_shape: tuple[int, ...]) -> Sharding:
    mesh, placements = dtensor.device_mesh, dtensor.placements
    names = mesh.mesh_dim_names
    sides = [f"{names[d]} {n}" if names else str(n) for d, n in enumerate(mesh.shape)]
    whole = Sharding(tuple(dtensor.shape), " × ".join(sides), ", ".join(map(_name, placements)))  # noqa: RUF001
    if (coordinate := mesh.get_coordinate()) is None:
        return whole._replace(inside=False)
    runs: list[Runs] = [((0, side),) for side in dtensor.shape]
    piece, reductions = [], []
    for placement, index, count in zip(placements, coordinate, mesh.shape, strict=True):
        if placement.is_replicate():
            continue
        piece.append(index)
        if placement.is_partial():
            reductions.append(placement.reduce_op)
        else:
            stripes = _chunks(runs[placement.dim], int(getattr(placement, "split_factor", 1)))
            runs[placement.dim] = tuple(r for each in stripes for r in _chunks(each, count)[index])
    known = tuple(map(_length, runs)) == local_shape  # `from_local` takes shards of any size.
    return whole._replace(
        piece=tuple(piece),
        runs=tuple(runs) if known else None,
        partial=" and ".join(dict.fromkeys(reductions)),
    )


def _name(placement: Any) -> str:
    if placement.is_replicate():
        return "Replicate"
    if placement.is_partial():
        return f"Partial({placement.reduce_op})"
    stripes = getattr(placement, "split_factor", 1)
    return f"Shard({placement.dim})" + f" in {stripes} stripes" * (stripes > 1)


def _length(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def _chunks(runs: Runs, count: int) -> list[Runs]:
    """As `torch.chunk`, with empty ones at the end."""
    size = -(-_length(runs) // count)
    return [_slice(runs, index * size, (index + 1) * size) for index in range(count)]


def _slice(runs: Runs, begin: int, end: int) -> Runs:
    found, passed = [], 0
    for start, stop in runs:
        left, right = max(start, start + begin - passed), min(stop, start + end - passed)
        found += [(left, right)] * (left < right)
        passed += stop - start
    return tuple(found)
