"""Turning what is spread over the ranks into ordinary objects that need no process group."""

import functools
import logging
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nbdist.serialization import groups
from nbdist.serialization.tensors import Reduced, dress, same

_PARALLEL_CODE = tuple(f"torch.distributed.{name}" for name in ("fsdp", "tensor", "_composable"))
_PARALLEL_STATE = ("__composable_api", "_is_fsdp_managed_module", "_fsdp_use_orig_params")


def is_dtensor(obj: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(obj, module.DTensor)


def gather(dtensor: Any) -> Tensor:
    """Gives the whole tensor. Every rank of its mesh must call this."""
    advice = logging.getLogger("torch.distributed.tensor._redistribute")  # On speed, over a mesh.
    was_disabled, advice.disabled = advice.disabled, True
    try:
        with torch.no_grad():
            full = dtensor.detach().full_tensor()
    finally:
        advice.disabled = was_disabled
    return full if type(full) is Tensor else full.wait()


class _Gathered:
    """Pickles as the whole of a DTensor, which is gathered once the pickle has succeeded."""

    def __init__(self, recipe: Reduced) -> None:
        self.recipe = recipe

    def __reduce__(self) -> Reduced:
        return self.recipe


def reduce(obj: Any, set_aside: Callable[[Tensor], Reduced]) -> Reduced:
    if is_dtensor(obj):
        kind = nn.Parameter if isinstance(obj, nn.Parameter) else Tensor
        return dress, (_Gathered(set_aside(obj)), kind, obj.requires_grad)
    if isinstance(obj, torch.distributed.ProcessGroup):
        return groups.reduce(obj)
    if isinstance(obj, nn.parallel.DistributedDataParallel):
        return same, (obj.module,)
    if isinstance(obj, nn.Module):
        return _reduce_module(obj)
    return NotImplemented


def _reduce_module(module: nn.Module) -> Reduced:
    """Pickles the module as it was before `fully_shard` or `parallelize_module`."""
    hooks = {
        name: table
        for name, table in vars(module).items()
        if "_hooks" in name and isinstance(table, dict) and table
    }
    ours = {key for table in hooks.values() for key, hook in table.items() if _is_parallel(hook)}
    kind = own_class(module)
    if kind is type(module) and not ours:
        return NotImplemented
    state = {
        name: value
        for name, value in module.__getstate__().items()
        if not is_parallel_state(name, value)
    }
    for name, table in hooks.items():
        state[name] = OrderedDict(item for item in table.items() if item[0] not in ours)
    return _blank, (kind,), state


def own_class(module: nn.Module) -> type:
    """Gives the class that a module had before `fully_shard` gave it another."""
    if not _is_parallel(type(module)):
        return type(module)
    bases = (kind for kind in type(module).__mro__ if issubclass(kind, nn.Module))
    return next(kind for kind in bases if not _is_parallel(kind))


def is_parallel_state(name: object, value: Any) -> bool:
    """Says whether FSDP2 or tensor parallelism put this attribute or hook on a module."""
    return (isinstance(name, str) and name.startswith(_PARALLEL_STATE)) or _is_parallel(value)


def _is_parallel(obj: Any) -> bool:
    while isinstance(obj, functools.partial):
        obj = obj.func
    return not isinstance(obj, nn.Module | Tensor) and str(
        getattr(obj, "__module__", "")
    ).startswith(_PARALLEL_CODE)


def _blank(kind: type) -> Any:
    return object.__new__(kind)
