"""Broadcasts and sums of many tensors at once, in buckets."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.collectives import buckets, checks
from nbdist.collectives.forms import Form, take_apart
from nbdist.collectives.lockstep import Lockstep
from nbdist.collectives.team import CPU, Move, Team, own_gpu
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
        return _broadcast(Team(group), "tensor", [tensor], src, BUFFER_SIZE)[0]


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
        return _broadcast(Team(group), "tensors[{}]", tensors, src, buffer_size)


def _broadcast(team: Team, name: str, tensors: Any, src: int, buffer_size: int) -> list[Tensor]:
    src = team.root("src", src)
    lockstep = Lockstep()
    limit = lockstep.attempt(lambda: checks.positive("buffer_size", buffer_size))
    own = lockstep.attempt(lambda: _listed(name, tensors)) if team.rank == src else None
    forms, memory = _take_all_apart(own or [])
    plans = lockstep.share(team, (src, limit, forms))
    team.require_same("src", [plan[0] for plan in plans])
    _, limit, forms = plans[team.ranks.index(src)]
    if own is None:
        return _receive(team, team.broadcast_from(src), forms, limit)
    if team.others:
        _transfer(team, team.broadcast_from(src), True, forms, memory, limit)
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
    team = Team(group)
    dst = team.root("dst", dst)
    with label("comm.reduce_add_coalesced"):
        lockstep = Lockstep()
        limit = lockstep.attempt(lambda: checks.positive("buffer_size", buffer_size))
        own = lockstep.attempt(lambda: _listed("tensors[{}]", tensors, reducible=True)) or []
        kinds = [(t.dtype, t.device.type, list(t.shape)) for t in own]
        plans = lockstep.share(team, (dst, limit, kinds, [t.layout is torch.strided for t in own]))
        team.require_same("dst", [plan[0] for plan in plans])
        team.require_same("the number of tensors", [len(plan[2]) for plan in plans])
        for index, terms in enumerate(zip(*(plan[2] for plan in plans), strict=True)):
            team.require_same(f"tensors[{index}]", terms)
        limit = plans[team.ranks.index(dst)][1] or BUFFER_SIZE
        dense = [any(flags) for flags in zip(*(plan[3] for plan in plans), strict=True)]
        own = [tensor.detach() for tensor in own]
        summed = _add_dense(team, [t for t, d in zip(own, dense, strict=True) if d], dst, limit)
        merged = _add_sparse(
            team, [t for t, d in zip(own, dense, strict=True) if not d], dst, limit
        )
    if team.rank != dst:
        return None
    results = {True: iter(summed), False: iter(merged)}
    return [next(results[is_dense]) for is_dense in dense]


def _add_dense(team: Team, tensors: list[Tensor], dst: int, limit: int) -> list[Tensor]:
    sums = [
        torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in tensors if team.rank == dst
    ]
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
    for members in buckets.fill(sizes, [(t.dtype, t.is_cuda) for t in tensors], limit):
        terms = [layout.plain(tensors[i].to_dense()) for i in members]
        bucket = terms[0].new_empty(sum(sizes[i] for i in members), dtype=torch.uint8)
        packing.pack([term.to(bucket.device) for term in terms], bucket)
        reduce(bucket.view(terms[0].dtype), dst, "sum", team.group)
        if sums:
            packing.unpack(bucket, [sums[i] for i in members])
    return sums


def _add_sparse(team: Team, tensors: list[Tensor], dst: int, limit: int) -> list[Tensor]:
    """The ranks' entries differ in number and place, so `dst` collects them all."""
    if not tensors:
        return []
    terms = [tensor.to_sparse_coo() for tensor in tensors]
    forms, memory = _take_all_apart(terms)
    all_forms = Lockstep().share(team, forms)
    team.require_same(
        "sparse_dim()", [[form.parts[0].shape[0] for form in forms] for forms in all_forms]
    )
    if team.rank != dst:
        _transfer(team, team.send_to(dst), True, forms, memory, limit)
        return []
    by_rank = [
        terms if rank == dst else _receive(team, team.receive_from(rank), forms, limit)
        for rank, forms in zip(team.ranks, all_forms, strict=True)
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


def _take_all_apart(tensors: list[Tensor]) -> tuple[list[Form], list[Tensor]]:
    pairs = [take_apart(tensor) for tensor in tensors]
    unique: dict[Form, Form] = {}  # Equal forms made one object are pickled once.
    forms = [unique.setdefault(form, form) for form, _ in pairs]
    return forms, [part for _, parts in pairs for part in parts]


def _receive(team: Team, move: Move, forms: list[Form], limit: int | None) -> list[Tensor]:
    # A tensor of its own for each, not a view of the bucket: views share a version counter.
    parts = [[d.empty(own_gpu() if d.on_gpu else CPU) for d in form.parts] for form in forms]
    memory = [
        dense.memory(part)
        for form, own in zip(forms, parts, strict=True)
        for dense, part in zip(form.parts, own, strict=True)
    ]
    _transfer(team, move, False, forms, memory, limit)
    return [form.join(own) for form, own in zip(forms, parts, strict=True)]


def _transfer(
    team: Team, move: Move, sending: bool, forms: list[Form], memory: list[Tensor], limit: Any
) -> None:
    on_gpu = [dense.on_gpu for form in forms for dense in form.parts]
    kinds = [(form.layout, dense.dtype) for form in forms for dense in form.parts]
    buckets.transfer(team, move, sending, memory, on_gpu, limit=limit, kinds=kinds)
