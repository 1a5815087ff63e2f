"""Where a rank's part of a tensor lies in the whole, and filling it from other ranks' parts."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist import probes
from nbdist.rank.checkpoint.index import Piece, Refused, Source
from nbdist.rank.checkpoint.state import is_dtensor

_MAX_REGIONS = 4096


class Region(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


_regions: dict[Any, Region] = {}


_require_shards = functools.cache(probes.SHARDS.require)


def local(tensor: Tensor) -> Tensor:
    if not is_dtensor(tensor):
        return tensor.detach()
    _require_shards()
    return tensor._local_tensor.detach()  # type: ignore[attr-defined]


def region_of(tensor: Any) -> Region:
    if not is_dtensor(tensor):
        return Region((0,) * tensor.dim(), tuple(tensor.shape))
    return region_in(tuple(tensor.shape), tensor.device_mesh, tensor.placements)


def region_in(shape: tuple[int, ...], mesh: Any, placements: Any) -> Region:
    _require_shards()
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if (coordinate := mesh.get_coordinate()) is None:
        return Region((0,), (0,))
    key = shape, mesh.shape, tuple(coordinate), tuple(placements)
    if key not in _regions:
        if len(_regions) > _MAX_REGIONS:
            _regions.clear()
        sizes, offsets = compute_local_shape_and_global_offset(shape, mesh, placements)
        _regions[key] = Region(tuple(offsets), tuple(sizes))
    return _regions[key]


def overlaps(source: Source, key: str, wanted: Region) -> list[tuple[int, Any, Any]]:
    """Each rank that had some of it, with the slices in that rank's piece and in ours."""
    found, seen, covered = [], set(), 0
    for rank in range(source.size):
        piece: Piece | None = source.index(rank).pieces.get(key)
        if piece is None or not piece.nbytes or piece.offsets in seen:
            continue
        seen.add(piece.offsets)
        theirs, ours = [], []
        for start, size, own_start, own_size in zip(
            piece.offsets, piece.sizes, *wanted, strict=True
        ):
            low = max(start, own_start)
            high = max(low, min(start + size, own_start + own_size))
            theirs.append(slice(low - start, high - start))
            ours.append(slice(low - own_start, high - own_start))
        if count := torch.Size(each.stop - each.start for each in ours).numel():
            found.append((rank, tuple(theirs), tuple(ours)))
            covered += count
    if covered != torch.Size(wanted.sizes).numel():
        raise Refused(f"The snapshot's shards of `{key}` do not make up this rank's part of it.")
    return found
