"""The tensor collectives inside torch.compile: one operator that makes the eager call.

Each call claims to write to one token, so the compiler neither drops it on a rank that ignores its
result, nor moves it past another. (Inductor reorders operators that only declare an ordered
effect.) Compiled and eager ranks can therefore meet in one collective.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.group.torch_internals import group_named

with torch.inference_mode(False):
    _token = torch.zeros(1, device="cpu")

_eager: dict[str, Callable[..., Any]] = {}


def register(*collectives: Callable[..., Any]) -> None:
    """The eager functions that the operator calls, by their names."""
    _eager.update({collective.__name__: collective for collective in collectives})


@torch.library.custom_op("nbdist::collective", mutates_args=("token",))
def _collective(
    token: Tensor, name: str, tensors: list[Tensor], root: int, op: str, group_name: str, size: int
) -> Tensor:
    eager = _eager[name]
    group = group_named(group_name) if group_name else None
    if name == "all_gather":
        return torch.stack(eager(tensors[0], group))
    result = tensors[0].clone(memory_format=torch.contiguous_format)
    arguments = {
        "all_reduce": (result, op),
        "barrier": (),
        "broadcast": (result, root),
        "reduce": (result, root, op),
        "scatter": (result, tensors[1:], root),
    }
    eager(*arguments[name], group)
    return result


@_collective.register_fake
def _result_shape(
    token: Tensor, name: str, tensors: list[Tensor], root: int, op: str, group_name: str, size: int
) -> Tensor:
    shape = tensors[0].shape
    return tensors[0].new_empty((size, *shape) if name == "all_gather" else shape)


def size_of(group: Any) -> int:
    if group is not None:
        return group.size()
    return dist.get_world_size() if dist.is_initialized() else 1


def _call(name: str, tensors: Sequence[Tensor], group: Any, root: int = 0, op: str = "") -> Tensor:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} got {type(tensor).__name__}. It takes a torch.Tensor.")
    inputs = [tensor.detach() for tensor in tensors]
    group_name = "" if group is None else group.group_name
    return _collective(_token, name, inputs, root, op, group_name, size_of(group))


def in_place(
    name: str,
    tensor: Tensor,
    group: Any,
    root: int = 0,
    op: str = "",
    others: Sequence[Tensor] | None = None,
) -> Tensor:
    result = _call(name, [tensor, *(others or ())], group, root, op)
    tensor.detach().copy_(result)
    return tensor


def all_gather(tensor: Tensor, group: Any) -> list[Tensor]:
    return list(_call("all_gather", [tensor], group).unbind())


def barrier(group: Any) -> None:
    _call("barrier", [torch.empty(0)], group)
