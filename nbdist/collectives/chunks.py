"""Cutting one tensor among the ranks, and joining the ranks' pieces into one."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.collectives import buckets, checks
from nbdist.collectives.group_view import CPU, GroupView, own_gpu
from nbdist.collectives.lockstep import Lockstep
from nbdist.collectives.metadata import DenseMeta
from nbdist.group.ledger import label


def scatter(
    tensor: Tensor | None,
    src: int = 0,
    chunk_sizes: Sequence[int] | None = None,
    dim: int = 0,
    stream: torch.cuda.Stream | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """This rank's chunk of the source's tensor. The others pass None.

    The source's `chunk_sizes` and `dim` count. CUDA work goes on each rank's own `stream`.

    >>> rows = torch.zeros(2 * nbdist.get_world_size(), 3) if nbdist.get_rank() == 0 else None
    >>> nbdist.comm.scatter(rows).shape
    torch.Size([2, 3])
    """
    view = GroupView.of(group)
    src = view.root("src", src)
    with label("comm.scatter"):
        lockstep = Lockstep()
        lockstep.attempt(lambda: _check_stream(stream))
        chunks: Sequence[Tensor] = ()
        if view.rank == src:
            chunks = lockstep.attempt(lambda: _cut(tensor, chunk_sizes, dim, view.size)) or ()
        # A chunk of a channels-last tensor need not be dense, so the whole decides the order.
        whole = DenseMeta.of(tensor) if chunks and tensor is not None else None
        plans = lockstep.all_gather(
            view, (src, [whole._replace(shape=tuple(c.shape)) for c in chunks if whole])
        )
        view.require_same("src", [plan[0] for plan in plans])
        metas, own = plans[view.ranks.index(src)][1], view.ranks.index(view.rank)
        on_gpu = metas[own].on_gpu
        with _working_on(stream if on_gpu else None, chunks):
            if view.rank != src:
                chunk = metas[own].empty(own_gpu() if on_gpu else CPU)
                memory = [metas[own].memory(chunk)]
                buckets.transfer(view, view.receive_from(src), False, memory, [on_gpu])
                return chunk
            for rank, meta, chunk in zip(view.ranks, metas, chunks, strict=True):
                if rank != src:
                    memory = [meta.memory(chunk.detach())]
                    buckets.transfer(view, view.send_to(rank), True, memory, [on_gpu])
            return chunks[own]


def _cut(tensor: Any, chunk_sizes: Any, dim: int, size: int) -> Sequence[Tensor]:
    tensor = checks.tensor("tensor", tensor)
    dim = checks.dimension(dim, tensor)
    if chunk_sizes is None:
        return tensor.tensor_split(size, dim)
    given = checks.one_per_rank("chunk_sizes", chunk_sizes, size)
    sizes = [checks.positive(f"chunk_sizes[{index}]", n) for index, n in enumerate(given)]
    if sum(sizes) != tensor.shape[dim]:
        raise ValueError(
            f"chunk_sizes is {sizes}, which sums to {sum(sizes)}. It must sum to "
            f"{tensor.shape[dim]}, the size of dimension {dim}."
        )
    return tensor.split(sizes, dim)


def _check_stream(stream: Any) -> None:
    if stream is not None and not isinstance(stream, torch.cuda.Stream):
        raise TypeError(f"stream is {stream!r}. It must be None or a torch.cuda.Stream.")


def _working_on(stream: torch.cuda.Stream | None, inputs: Sequence[Tensor]) -> Any:
    if stream is None:
        return contextlib.nullcontext()
    stream.wait_stream(torch.cuda.current_stream())
    for tensor in inputs:
        tensor.record_stream(stream)
    return torch.cuda.stream(stream)


def gather(
    tensor: Tensor,
    dst: int = 0,
    dim: int = 0,
    device: torch.device | str | int | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor | None:
    """On `dst`, the ranks' tensors joined along `dim`, on `device` if one is given. Else None.

    >>> joined = nbdist.comm.gather(torch.ones(2, nbdist.get_rank() + 1), dim=-1, device="cpu")
    >>> joined is None or joined.shape[1] == sum(range(nbdist.get_world_size() + 1))
    True
    """
    view = GroupView.of(group)
    dst = view.root("dst", dst)
    with label("comm.gather"):
        lockstep = Lockstep()
        meta = lockstep.attempt(lambda: DenseMeta.of(checks.tensor("tensor", tensor)))
        axis = lockstep.attempt(lambda: checks.dimension(dim, tensor)) if meta else None
        place = lockstep.attempt(lambda: _device(device)) if view.rank == dst else None
        plans: list[Any] = lockstep.all_gather(view, (dst, axis, meta))
        view.require_same("dst", [plan[0] for plan in plans])
        view.require_same("dim", [plan[1] for plan in plans])
        _, dim, own = plans[view.ranks.index(view.rank)]
        metas = [plan[2] for plan in plans]
        view.require_same("the dtype", [meta.dtype for meta in metas])
        view.require_same("the shape", [_shape_apart_from(dim, meta) for meta in metas])
        tensor = checks.tensor("tensor", tensor).detach()
        if view.rank != dst:
            buckets.transfer(view, view.send_to(dst), True, [own.memory(tensor)], [own.on_gpu])
            return None
        lengths = [meta.shape[dim] for meta in metas]
        joined = own._replace(
            shape=(*own.shape[:dim], sum(lengths), *own.shape[dim + 1 :]),
            channels_last=all(meta.channels_last for meta in metas),
        ).empty(place or tensor.device)
        for rank, meta, slot in zip(view.ranks, metas, joined.split(lengths, dim), strict=True):
            if rank == dst:
                slot.copy_(tensor)
            else:
                _receive_into(view, rank, meta, slot)
        return joined


def _receive_into(view: GroupView, src: int, meta: DenseMeta, slot: Tensor) -> None:
    fits = slot.is_contiguous(memory_format=meta.order)
    piece = slot if fits else meta.empty(slot.device)
    buckets.transfer(view, view.receive_from(src), False, [meta.memory(piece)], [meta.on_gpu])
    if not fits:
        slot.copy_(piece)


def _shape_apart_from(dim: int, meta: DenseMeta) -> str:
    return f"[{', '.join('*' if n == dim else str(size) for n, size in enumerate(meta.shape))}]"


def _device(device: Any) -> torch.device | None:
    if device is None:
        return None
    with contextlib.suppress(RuntimeError, TypeError):
        # As in torch.cuda.comm, -1 is the CPU.
        place = CPU if device == -1 else torch.device(device)
        if place.type == "cpu":
            return place
        if place.type == "cuda" and (place.index or 0) < torch.cuda.device_count():
            return place
    raise ValueError(f"device is {device!r}. It must be None, 'cpu', or a GPU that this rank has.")
