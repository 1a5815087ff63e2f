"""The tensor collectives inside torch.compile: one operator that makes the eager call.

The operator has an ordered effect, so the compiler neither drops it on a rank that ignores its
result, nor moves it past another. Compiled and eager ranks can therefore meet in one collective.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._library.effects import EffectType
from torch.distributed.distributed_c10d import _resolve_process_group


@torch.library.custom_op("nbdist::collective", mutates_args=())
def _collective(
    name: str, tensors: list[Tensor], root: int, op: str, group_name: str, size: int
) -> Tensor:
    eager = getattr(import_module("nbdist.collectives.tensors"), name)
    group = _resolve_process_group(group_name) if group_name else None  # type: ignore[arg-type]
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
    name: str, tensors: list[Tensor], root: int, op: str, group_name: str, size: int
) -> Tensor:
    shape = tensors[0].shape
    return tensors[0].new_empty((size, *shape) if name == "all_gather" else shape)


_collective.register_effect(EffectType.ORDERED)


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
    return _collective(name, inputs, root, op, group_name, size_of(group))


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
