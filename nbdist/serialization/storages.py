"""Which bytes of a set of tensors must travel, so that views still share and slices stay small."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Gaps cost less to send than to cut out, until they are most of the message.
_WASTE_FACTOR = 2
_WASTE_BYTES = 4096
_ALIGNMENT = 16
_NO_STORAGE = 0


class View(NamedTuple):
    """A tensor's place in a block. `offset` is in bytes."""

    block: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


Place = int | View
"""A plain number means the whole of that block, just as it is."""


def lay_out(tensors: list[Tensor], blocks: list[Tensor]) -> list[Place]:
    """Append a contiguous block for each storage, and say where each tensor is in them."""
    # An array, since for many small tensors a dict would weigh a twentieth of their data.
    storages = np.fromiter(map(_storage_address, tensors), np.int64, len(tensors))
    ordered = np.sort(storages)
    shared = set(ordered[1:][ordered[1:] == ordered[:-1]].tolist()) - {_NO_STORAGE}
    places: list[Place] = []
    members: dict[int, dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        places.append(len(blocks))
        if tensor.is_contiguous() and not (shared and storages[index] in shared):
            blocks.append(tensor)
        else:
            members.setdefault(storages[index], {})[index] = tensor.detach()
    for of_one_storage in members.values():
        block, views = _cut(of_one_storage, len(blocks))
        blocks.append(block)
        for index, view in views.items():
            places[index] = view
    return places


def tensor_at(place: Place, blocks: list[Tensor]) -> Tensor:
    if isinstance(place, int):
        return blocks[place]
    block = blocks[place.block]
    return block.new_empty(0, dtype=place.dtype).set_(
        block.untyped_storage(), place.offset // place.dtype.itemsize, place.shape, place.strides
    )


def bytes_of(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory as a flat tensor of bytes, with a version counter of its own."""
    return _window(tensor, _start(tensor), _start(tensor) + tensor.nbytes)


def _cut(members: dict[int, Tensor], block: int) -> tuple[Tensor, dict[int, View]]:
    """One block that holds all these views of one storage."""
    parts: list[Tensor] = []
    views: dict[int, View] = {}
    size = 0
    for run in _runs(members):
        first = next(iter(run.values()))
        start = _start(first) - _start(first) % max(t.element_size() for t in run.values())
        if padding := -size % _ALIGNMENT:
            parts.append(first.new_zeros(padding, dtype=torch.uint8))
        parts.append(_window(first, start, max(map(_end, run.values()))))
        for index, tensor in run.items():
            offset = size + padding + _start(tensor) - start
            views[index] = View(block, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)
        size += padding + parts[-1].numel()
    return parts[0] if len(parts) == 1 else torch.cat(parts), views


def _runs(members: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    """Sets of views that travel with everything between them, each set in order of address."""
    ordered = dict(sorted(members.items(), key=lambda item: _start(item[1])))
    if len(ordered) > 1 and not _is_wasteful(list(ordered.values())):
        return [ordered]
    touching: list[dict[int, Tensor]] = []
    end = -1
    for index, tensor in ordered.items():
        if _start(tensor) >= end:
            touching.append({})
        touching[-1][index] = tensor
        end = max(end, _end(tensor))
    runs = []
    for run in touching:
        distinct = {_geometry(tensor): tensor for tensor in run.values()}
        tensors = list(distinct.values())
        if len(tensors) == 1:
            compact = _end(tensors[0]) - _start(tensors[0]) > _unexpanded(tensors[0]).nbytes
        else:
            compact = _is_wasteful(tensors) and not _overlap(tensors)
        if not compact:
            runs.append(run)
            continue
        copies = {key: _unexpanded(t).clone().expand(t.shape) for key, t in distinct.items()}
        for key, copy in copies.items():
            runs.append({index: copy for index, t in run.items() if _geometry(t) == key})
    return runs


def _is_wasteful(tensors: list[Tensor]) -> bool:
    span = max(map(_end, tensors)) - min(map(_start, tensors))
    return span > _WASTE_FACTOR * sum(_unexpanded(t).nbytes for t in tensors) + _WASTE_BYTES


def _overlap(tensors: list[Tensor]) -> bool:
    """Whether any byte belongs to two elements. Columns of a matrix interleave, yet share none."""
    starts, ends = [], []
    for tensor in map(_unexpanded, tensors):
        addresses = torch.tensor([_start(tensor)], device="cpu")
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            steps = torch.arange(length, device="cpu") * stride * tensor.element_size()
            addresses = (addresses[:, None] + steps).flatten()
        starts.append(addresses)
        ends.append(addresses + tensor.element_size())
    ordered, order = torch.cat(starts).sort()
    return bool((torch.cat(ends)[order][:-1] > ordered[1:]).any())


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _unexpanded(tensor: Tensor) -> Tensor:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided([n if stride else 1 for n, stride in steps], tensor.stride())


def _storage_address(tensor: Tensor) -> int:
    return tensor.data_ptr() - _start(tensor) if tensor.numel() else _NO_STORAGE


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _end(tensor: Tensor) -> int:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _start(tensor) + (last + 1) * tensor.element_size()


def _window(tensor: Tensor, start: int, end: int) -> Tensor:
    window = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return window.set_(tensor.untyped_storage(), start, (end - start,), (1,))
