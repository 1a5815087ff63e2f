"""Cutting one tensor among the ranks, and joining the ranks' pieces into one."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.collectives import buckets, checks
from nbdist.collectives.forms import Dense
from nbdist.collectives.lockstep import Lockstep
from nbdist.collectives.team import CPU, Team, own_gpu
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
    team = Team(group)
    src = team.root("src", src)
    with label("comm.scatter"):
        lockstep = Lockstep()
        lockstep.attempt(lambda: _check_stream(stream))
        chunks: Sequence[Tensor] = ()
        if team.rank == src:
            chunks = lockstep.attempt(lambda: _cut(tensor, chunk_sizes, dim, team.size)) or ()
        # A chunk of a channels-last tensor need not be dense, so the whole decides the order.
        whole = Dense.of(tensor) if chunks and tensor is not None else None
        plans = lockstep.share(
            team, (src, [whole._replace(shape=tuple(c.shape)) for c in chunks if whole])
        )
        team.require_same("src", [plan[0] for plan in plans])
        forms, own = plans[team.ranks.index(src)][1], team.ranks.index(team.rank)
        on_gpu = forms[own].on_gpu
        with _working_on(stream if on_gpu else None, chunks):
            if team.rank != src:
                chunk = forms[own].empty(own_gpu() if on_gpu else CPU)
                memory = [forms[own].memory(chunk)]
                buckets.transfer(team, team.receive_from(src), False, memory, [on_gpu])
                return chunk
            for rank, form, chunk in zip(team.ranks, forms, chunks, strict=True):
                if rank != src:
                    memory = [form.memory(chunk.detach())]
                    buckets.transfer(team, team.send_to(rank), True, memory, [on_gpu])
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
    team = Team(group)
    dst = team.root("dst", dst)
    with label("comm.gather"):
        lockstep = Lockstep()
        form = lockstep.attempt(lambda: Dense.of(checks.tensor("tensor", tensor)))
        axis = lockstep.attempt(lambda: checks.dimension(dim, tensor)) if form else None
        place = lockstep.attempt(lambda: _device(device)) if team.rank == dst else None
        plans: list[Any] = lockstep.share(team, (dst, axis, form))
        team.require_same("dst", [plan[0] for plan in plans])
        team.require_same("dim", [plan[1] for plan in plans])
        _, dim, own = plans[team.ranks.index(team.rank)]
        forms = [plan[2] for plan in plans]
        team.require_same("the dtype", [form.dtype for form in forms])
        team.require_same("the shape", [_shape_apart_from(dim, form) for form in forms])
        tensor = checks.tensor("tensor", tensor).detach()
        if team.rank != dst:
            buckets.transfer(team, team.send_to(dst), True, [own.memory(tensor)], [own.on_gpu])
            return None
        lengths = [form.shape[dim] for form in forms]
        joined = own._replace(
            shape=(*own.shape[:dim], sum(lengths), *own.shape[dim + 1 :]),
            channels_last=all(form.channels_last for form in forms),
        ).empty(place or tensor.device)
        for rank, form, slot in zip(team.ranks, forms, joined.split(lengths, dim), strict=True):
            if rank == dst:
                slot.copy_(tensor)
            else:
                _receive_into(team, rank, form, slot)
        return joined


def _receive_into(team: Team, src: int, form: Dense, slot: Tensor) -> None:
    fits = slot.is_contiguous(memory_format=form.order)
    piece = slot if fits else form.empty(slot.device)
    buckets.transfer(team, team.receive_from(src), False, [form.memory(piece)], [form.on_gpu])
    if not fits:
        slot.copy_(piece)


def _shape_apart_from(dim: int, form: Dense) -> str:
    return f"[{', '.join('*' if n == dim else str(size) for n, size in enumerate(form.shape))}]"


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
