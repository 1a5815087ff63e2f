"""Collectives of one tensor per rank."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from nbdist.collectives import checks, compiled
from nbdist.collectives.group_view import GroupView
from nbdist.group import layout
from nbdist.group.layout import as_real
from nbdist.group.shortcuts import shortcut

Group = dist.ProcessGroup | None


class ReduceOp(enum.StrEnum):
    """How to combine the ranks' tensors. The strings, and torch's `ReduceOp`, do as well."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"
    PROD = "prod"
    AVG = "avg"


_TORCH_OPS = {
    "sum": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
    "prod": dist.ReduceOp.PRODUCT,
    "avg": dist.ReduceOp.AVG,
}
# Our groups take these in any layout.
_PLAIN_NUMBERS = {dtype for dtype in checks.REDUCIBLE if not dtype.is_complex}


def broadcast(tensor: Tensor, src: int = 0, group: Group = None) -> Tensor:
    """Overwrite `tensor` with the source's, and return it.

    >>> nbdist.broadcast(torch.full((2,), nbdist.get_rank() + 7))
    tensor([7, 7])
    """
    if is_compiling():
        return compiled.in_place("broadcast", tensor, group, root=src)
    return _broadcast(tensor, src, group)


@shortcut
def _broadcast(tensor: Tensor, src: int, group: Group) -> Tensor:
    view = GroupView.of(group)
    src = view.root("src", src)
    _run(view, tensor, view.rank != src, lambda data: view.broadcast_from(src)(_portable(data)))
    return tensor


def all_reduce(tensor: Tensor, op: ReduceOp | str = "sum", group: Group = None) -> Tensor:
    """Overwrite `tensor` with the reduction of all the ranks', and return it.

    >>> nbdist.all_reduce(torch.tensor([1, 2, 3]), op="max")
    tensor([1, 2, 3])
    """
    if is_compiling():
        return compiled.in_place("all_reduce", tensor, group, op=_name_of(op))
    return _all_reduce(tensor, op, group)


@shortcut
def _all_reduce(tensor: Tensor, op: ReduceOp | str, group: Group) -> Tensor:
    view = GroupView.of(group)
    how = _reduction(op, tensor)
    _run(view, tensor, True, lambda data: dist.all_reduce(as_real(data), how, view.group))
    return tensor


def reduce(tensor: Tensor, dst: int = 0, op: ReduceOp | str = "sum", group: Group = None) -> Tensor:
    """Overwrite `tensor` with the reduction on `dst`, leave it alone elsewhere, and return it.

    >>> nbdist.reduce(torch.tensor([2.0]), dst=0, op=nbdist.ReduceOp.AVG)
    tensor([2.])
    """
    if is_compiling():
        return compiled.in_place("reduce", tensor, group, root=dst, op=_name_of(op))
    view = GroupView.of(group)
    dst = view.root("dst", dst)
    how = _reduction(op, tensor)

    def call(data: Tensor) -> None:
        # Gloo uses the other ranks' tensors as scratch space.
        dist.reduce(as_real(data if view.rank == dst else data.clone()), dst, how, view.group)

    _run(view, tensor, view.rank == dst, call)
    return tensor


def scatter(
    tensor: Tensor, tensor_list: Sequence[Tensor] | None = None, src: int = 0, group: Group = None
) -> Tensor:
    """Overwrite `tensor` with this rank's item of the source's list, and return it.

    >>> pieces = [torch.tensor([n]) for n in range(nbdist.get_world_size())]
    >>> nbdist.scatter(torch.tensor([-1]), pieces).item() == nbdist.get_rank()
    True
    """
    if is_compiling():
        return compiled.in_place("scatter", tensor, group, root=src, others=tensor_list)
    return _scatter(tensor, tensor_list, src, group)


@shortcut
def _scatter(tensor: Tensor, tensor_list: Any, src: int, group: Group) -> Tensor:
    view = GroupView.of(group)
    src = view.root("src", src)
    checks.tensor("tensor", tensor)
    pieces = []
    if view.rank == src:
        for index, item in enumerate(checks.one_per_rank("tensor_list", tensor_list, view.size)):
            pieces.append(_detached(f"tensor_list[{index}]", item))
            if item.shape != tensor.shape or item.dtype != tensor.dtype:
                raise ValueError(
                    f"tensor_list[{index}] is {item.dtype} of shape {list(item.shape)}. It must "
                    f"be like tensor: {tensor.dtype} of shape {list(tensor.shape)}."
                )

    def call(data: Tensor) -> None:
        ready = [_portable(layout.plain(piece).to(data.device)) for piece in pieces]
        dist.scatter(_portable(data), ready or None, src, view.group)

    _run(view, tensor, True, call)
    if view.size == 1:
        tensor.detach().copy_(pieces[0])
    return tensor


def all_gather(tensor: Tensor, group: Group = None) -> list[Tensor]:
    """Every rank's tensor, in rank order. They must have one shape and dtype.

    >>> nbdist.all_gather(torch.tensor([nbdist.get_rank()]))[0]
    tensor([0])
    """
    if is_compiling():
        return compiled.all_gather(tensor, group)
    view = GroupView.of(group)
    tensor = _detached("tensor", tensor)
    data = layout.plain(tensor)
    if view.size == 1:
        return [data.clone()]
    if is_moved := (device := view.transfer_device(tensor.is_cuda)) != tensor.device:
        data = data.to(device)
    pieces = [torch.empty_like(data) for _ in view.ranks]
    dist.all_gather([_portable(piece) for piece in pieces], _portable(data), view.group)
    return [piece.to(tensor.device) for piece in pieces] if is_moved else pieces


def barrier(group: Group = None) -> None:
    """Wait until every rank has come here.

    >>> nbdist.barrier()
    """
    if is_compiling():
        compiled.barrier(group)
    else:
        _barrier(group)


@shortcut
def _barrier(group: Group) -> None:
    if (view := GroupView.of(group)).size > 1:
        dist.barrier(view.group)


compiled.register(broadcast, all_reduce, reduce, scatter, all_gather, barrier)


def reduce_tensor(tensor: Tensor, average: bool = False, group: Group = None) -> Tensor:
    """The sum or the mean over the ranks, as a new tensor outside autograd.

    >>> nbdist.reduce_tensor(torch.tensor([3]), average=True)
    tensor([3.])
    """
    if not is_compiling():
        tensor = checks.tensor("tensor", tensor)
    fractional = tensor.is_floating_point() or tensor.is_complex()
    dtype = tensor.dtype
    if dtype == torch.bool or (average and not fractional):
        dtype = torch.int64
    elif average and tensor.element_size() < 4:
        dtype = torch.float32  # The sum may overflow where the mean does not.
    total = all_reduce(tensor.detach().to(dtype, copy=True), "sum", group)
    if not average:
        return total
    mean = total / compiled.size_of(group)
    return mean.to(tensor.dtype) if fractional else mean


def _name_of(op: Any) -> str:
    if isinstance(op, ReduceOp):
        return op.value
    if isinstance(op, str):
        name = "prod" if op.lower() == "product" else op.lower()
        if name in _TORCH_OPS:
            return name
    elif isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType):
        for name, torch_op in _TORCH_OPS.items():
            if op == torch_op:
                return name
    raise ValueError(f"op is {op!r}. It must be one of sum, max, min, prod and avg.")


def _reduction(op: Any, tensor: Tensor) -> Any:
    name = _name_of(op)
    checks.reducible("tensor", checks.tensor("tensor", tensor))
    if tensor.is_complex():
        if name not in ("sum", "avg"):
            raise ValueError(f"op is {name}. For {tensor.dtype} it must be sum or avg.")
    elif name == "avg" and not tensor.is_floating_point():
        raise ValueError(
            f"op is avg, whose result {tensor.dtype} cannot hold. Use sum, max, min or prod, or "
            "nbdist.reduce_tensor(tensor, average=True)."
        )
    elif tensor.dtype == torch.bool:
        # Gloo adds booleans as bytes.
        name = {"sum": "max", "prod": "min"}.get(name, name)
    return _TORCH_OPS[name]


def _run(view: GroupView, tensor: Tensor, writes: bool, call: Callable[[Tensor], Any]) -> None:
    """Give `call` the tensor in a form that any group takes, and bring back what it wrote."""
    target = _detached("tensor", tensor)
    if writes:
        layout.check_writable(target, "This call")
    if view.size > 1:
        as_it_is = writes and view.is_ours and target.is_cpu and target.dtype in _PLAIN_NUMBERS
        data = target if as_it_is else layout.plain(target).to(view.transfer_device(target.is_cuda))
        call(data)
        if writes and data is not target:
            target.copy_(data)


def _detached(name: str, value: Any) -> Tensor:
    """Check a tensor, and keep it the same object if possible, so that its call can be planned."""
    tensor = checks.tensor(name, value)
    return tensor.detach() if tensor.requires_grad else tensor


def _portable(tensor: Tensor) -> Tensor:
    """The same memory, as a dtype that every backend can move."""
    return as_real(tensor) if tensor.dtype in checks.REDUCIBLE else layout.as_bytes(tensor)
