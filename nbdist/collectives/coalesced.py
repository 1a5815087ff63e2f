"""Broadcasts and sums of many tensors at once, in buckets."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.collectives import buckets, checks
from nbdist.collectives.group_view import CPU, GroupView, Move, own_gpu
from nbdist.collectives.lockstep import Lockstep
from nbdist.collectives.metadata import TensorMeta, take_apart
from nbdist.collectives.tensors import reduce
from nbdist.group import layout, packing
from nbdist.group.ledger import label

BUFFER_SIZE = 10 * 2**20


def broadcast(
    tensor: Tensor | None, src: int = 0, group: dist.ProcessGroup | None = None
) -> Tensor:
    """The source's tensor, dense or sparse, on every rank. The others pass None.

    >>> nbdist.comm.broadcast(torch.arange(3) if nbdist.get_rank() == 0 else None)
    tensor([0, 1, 2])
    """
    with label("comm.broadcast"):
        return _broadcast(GroupView.of(group), "tensor", [tensor], src, BUFFER_SIZE)[0]


def broadcast_coalesced(
    tensors: Iterable[Tensor] | None,
    src: int = 0,
    buffer_size: int = BUFFER_SIZE,
    group: dist.ProcessGroup | None = None,
) -> list[Tensor]:
    """The source's tensors, in their order, on every rank. The others pass None.

    >>> tensors = [torch.ones(2), torch.tensor(5)] if nbdist.get_rank() == 0 else None
    >>> nbdist.comm.broadcast_coalesced(tensors)
    [tensor([1., 1.]), tensor(5)]
    """
    with label("comm.broadcast_coalesced"):
        return _broadcast(GroupView.of(group), "tensors[{}]", tensors, src, buffer_size)


def _broadcast(
    view: GroupView, name: str, tensors: Any, src: int, buffer_size: int
) -> list[Tensor]:
    src = view.root("src", src)
    lockstep = Lockstep()
    limit = lockstep.attempt(lambda: checks.positive("buffer_size", buffer_size))
    own = lockstep.attempt(lambda: _listed(name, tensors)) if view.rank == src else None
    metas, memory = _take_all_apart(own or [])
    plans = lockstep.all_gather(view, (src, limit, metas))
    view.require_same("src", [plan[0] for plan in plans])
    _, limit, metas = plans[view.ranks.index(src)]
    if own is None:
        return _receive(view, view.broadcast_from(src), metas, limit)
    if view.others:
        _transfer(view, view.broadcast_from(src), True, metas, memory, limit)
    return own


def reduce_add_coalesced(
    tensors: Iterable[Tensor],
    dst: int = 0,
    buffer_size: int = BUFFER_SIZE,
    group: dist.ProcessGroup | None = None,
) -> list[Tensor] | None:
    """On `dst`, each tensor's sum over the ranks, which is sparse if all its terms are. Else None.

    >>> sums = nbdist.comm.reduce_add_coalesced([torch.ones(2), torch.eye(2).to_sparse()])
    >>> sums is None or sums[0].tolist() == [nbdist.get_world_size()] * 2
    True
    """
    view = GroupView.of(group)
    dst = view.root("dst", dst)
    with label("comm.reduce_add_coalesced"):
        lockstep = Lockstep()
        limit = lockstep.attempt(lambda: checks.positive("buffer_size", buffer_size))
        own = lockstep.attempt(lambda: _listed("tensors[{}]", tensors, reducible=True)) or []
        kinds = [(t.dtype, t.device.type, list(t.shape)) for t in own]
        plans = lockstep.all_gather(
            view, (dst, limit, kinds, [t.layout is torch.strided for t in own])
        )
        view.require_same("dst", [plan[0] for plan in plans])
        view.require_same("the number of tensors", [len(plan[2]) for plan in plans])
        for index, terms in enumerate(zip(*(plan[2] for plan in plans), strict=True)):
            view.require_same(f"tensors[{index}]", terms)
        limit = plans[view.ranks.index(dst)][1] or BUFFER_SIZE
        dense = [any(flags) for flags in zip(*(plan[3] for plan in plans), strict=True)]
        own = [tensor.detach() for tensor in own]
        summed = _add_dense(view, [t for t, d in zip(own, dense, strict=True) if d], dst, limit)
        merged = _add_sparse(
            view, [t for t, d in zip(own, dense, strict=True) if not d], dst, limit
        )
    if view.rank != dst:
        return None
    results = {True: iter(summed), False: iter(merged)}
    return [next(results[is_dense]) for is_dense in dense]


def _add_dense(view: GroupView, tensors: list[Tensor], dst: int, limit: int) -> list[Tensor]:
    sums = [
        torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in tensors if view.rank == dst
    ]
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
    for members in buckets.fill(sizes, [(t.dtype, t.is_cuda) for t in tensors], limit):
        terms = [layout.plain(tensors[i].to_dense()) for i in members]
        bucket = terms[0].new_empty(sum(sizes[i] for i in members), dtype=torch.uint8)
        packing.pack([term.to(bucket.device) for term in terms], bucket)
        reduce(bucket.view(terms[0].dtype), dst, "sum", view.group)
        if sums:
            packing.unpack(bucket, [sums[i] for i in members])
    return sums


def _add_sparse(view: GroupView, tensors: list[Tensor], dst: int, limit: int) -> list[Tensor]:
    """The ranks' entries differ in number and place, so `dst` collects them all."""
    if not tensors:
        return []
    terms = [tensor.to_sparse_coo() for tensor in tensors]
    metas, memory = _take_all_apart(terms)
    all_metas = Lockstep().all_gather(view, metas)
    view.require_same(
        "sparse_dim()", [[meta.parts[0].shape[0] for meta in metas] for metas in all_metas]
    )
    if view.rank != dst:
        _transfer(view, view.send_to(dst), True, metas, memory, limit)
        return []
    by_rank = [
        terms if rank == dst else _receive(view, view.receive_from(rank), metas, limit)
        for rank, metas in zip(view.ranks, all_metas, strict=True)
    ]
    sums = []
    for tensor, *column in zip(tensors, *by_rank, strict=True):
        total = functools.reduce(torch.add, column[1:], column[0].clone()).coalesce()
        blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocksize = tensor.values().shape[1:3] if blocked else None
        if not tensor.is_sparse:
            total = total.to_sparse(layout=tensor.layout, blocksize=blocksize)
        sums.append(total)
    return sums


def _listed(name: str, tensors: Any, reducible: bool = False) -> list[Tensor]:
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        checks.sequence("tensors", tensors)
    listed = [checks.tensor(name.format(i), t, sparse=True) for i, t in enumerate(tensors)]
    if reducible:
        for index, tensor in enumerate(listed):
            checks.reducible(name.format(index), tensor)
    _check_one_gpu(listed)
    return listed


def _check_one_gpu(tensors: list[Tensor]) -> None:
    if len(gpus := {str(tensor.device) for tensor in tensors if tensor.is_cuda}) > 1:
        raise ValueError(f"The tensors are on {sorted(gpus)}. Move them to this rank's GPU.")


def _take_all_apart(tensors: list[Tensor]) -> tuple[list[TensorMeta], list[Tensor]]:
    pairs = [take_apart(tensor) for tensor in tensors]
    unique: dict[TensorMeta, TensorMeta] = {}  # Equal metadata made one object are pickled once.
    metas = [unique.setdefault(meta, meta) for meta, _ in pairs]
    return metas, [part for _, parts in pairs for part in parts]


def _receive(
    view: GroupView, move: Move, metas: list[TensorMeta], limit: int | None
) -> list[Tensor]:
    # A tensor of its own for each, not a view of the bucket: views share a version counter.
    parts = [[d.empty(own_gpu() if d.on_gpu else CPU) for d in meta.parts] for meta in metas]
    memory = [
        dense.memory(part)
        for meta, own in zip(metas, parts, strict=True)
        for dense, part in zip(meta.parts, own, strict=True)
    ]
    _transfer(view, move, False, metas, memory, limit)
    return [meta.join(own) for meta, own in zip(metas, parts, strict=True)]


def _transfer(
    view: GroupView,
    move: Move,
    sending: bool,
    metas: list[TensorMeta],
    memory: list[Tensor],
    limit: Any,
) -> None:
    on_gpu = [dense.on_gpu for meta in metas for dense in meta.parts]
    kinds = [(meta.layout, dense.dtype) for meta in metas for dense in meta.parts]
    buckets.transfer(view, move, sending, memory, on_gpu, limit=limit, kinds=kinds)
