"""Makes what a check uses by default: a whole copy of a model, and the whole batch."""

import copy
import dataclasses
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from nbdist.checking.errors import CannotCheck
from nbdist.checking.keeping import reachable
from nbdist.serialization import sharded


class Replica(nn.Module):
    """Stands in for DDP's wrapper in one process, so that the same step can run."""

    def __init__(self, module: nn.Module, device: torch.device | None = None) -> None:
        super().__init__()
        self.module, self.device = module, device
        self.require_backward_grad_sync = True

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:  # A step that suits only the reference knows of no wrapper.
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device is not None:
            args, kwargs = mapped((args, kwargs), lambda each: each.to(self.device))
        return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()


class BatchNorm(nn.BatchNorm1d):
    """Stands in for SyncBatchNorm, which takes inputs of any number of dimensions."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def gather(model: nn.Module, keep: bool) -> dict[int, Tensor]:
    """Give each DTensor of a model whole, by its id. Every rank calls this, and one keeps them."""
    found = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if sharded.is_dtensor(tensor):
            full = sharded.gather(tensor)
            if keep:
                found[id(tensor)] = full
    return found


def copy_of(model: nn.Module, gathered: Mapping[int, Tensor]) -> nn.Module:
    """Copy a model without its parallelism. What only DDP or FSDP2 could be told does nothing."""
    parts = list(model.modules())
    memo: dict[int, Any] = {}
    for value in reachable(map(vars, parts)):
        if isinstance(value, Tensor) and not value.is_leaf:  # Such as the last pass's own loss.
            memo[id(value)] = value.detach()
    for tensor in (*model.parameters(), *model.buffers()):
        whole = gathered[id(tensor)] if id(tensor) in gathered else tensor.detach().clone()
        is_weight = isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = nn.Parameter(whole, tensor.requires_grad) if is_weight else whole
    filled = []
    for module in reversed(parts):
        if isinstance(module, DistributedDataParallel):
            device = module.device if module.device_ids else None
            memo[id(module)] = Replica(memo[id(module.module)], device)
        elif "_orig_mod" in module._modules:
            memo[id(module)] = memo[id(module._modules["_orig_mod"])]
        else:
            memo[id(module)] = object.__new__(_unsharded_class(module))
            filled.append(module)
    for module in filled:
        vars(memo[id(module)]).update(_attributes(module, memo))
    if (
        sharded.own_class(model) is not type(model)
        and (first := next(model.parameters(), None)) is not None
    ):
        _take_inputs_as_fsdp(memo[id(model)], first)
    return memo[id(model)]


def _attributes(module: nn.Module, memo: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in vars(module).items():
        if sharded.is_parallel_state(name, value) or name == "_compiled_call_impl":
            continue
        if "_hooks" in name and isinstance(value, dict):
            hooks = (item for item in value.items() if not sharded.is_parallel_state(*item))
            value = OrderedDict(hooks)
        if isinstance(value, dict | set) and not value:
            value = copy.copy(value)
        elif not isinstance(value, ProcessGroup | DeviceMesh):
            with suppress(Exception):  # What cannot be copied, such as a lock, is shared.
                value = copy.deepcopy(value, memo)
        yield name, value


def _unsharded_class(module: nn.Module) -> type:
    if isinstance(module, nn.SyncBatchNorm):
        return BatchNorm
    own = sharded.own_class(module)
    return own if own is type(module) else _with_idle_methods(own)


@functools.lru_cache(maxsize=32)
def _with_idle_methods(kind: type) -> type:
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", object)
    names = (name for name in vars(fsdp) if name[0] != "_" and not hasattr(kind, name))
    return type(kind.__name__, (kind,), dict.fromkeys(names, lambda *_, **__: None))


def _take_inputs_as_fsdp(model: nn.Module, weight: Tensor) -> None:
    device, dtype = weight.device, weight.dtype

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)

    model.register_forward_pre_hook(lambda _, *inputs: mapped(inputs, convert), with_kwargs=True)


def wrapped_like(reference: nn.Module, model: nn.Module) -> nn.Module:
    """Give a reference the stand-in for DDP's wrapper, if the model has that and it has none."""
    model = model._modules.get("_orig_mod") or model
    if isinstance(model, DistributedDataParallel) and not isinstance(reference, Replica):
        return Replica(reference, next(reference.parameters()).device if model.device_ids else None)
    return reference


def sendable(batch: Any) -> Any:
    """Give a batch without its history, and with its DTensors whole. Every rank calls this."""
    return fresh(mapped(batch, lambda t: sharded.gather(t) if sharded.is_dtensor(t) else t))


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Rebuild a batch with each of its tensors changed."""
    if isinstance(value, Tensor):
        return change(value)
    if (items := _items(value)) is None:
        return value
    return _rebuilt(value, {key: mapped(item, change) for key, item in items.items()})


def fresh(batch: Any, device: torch.device | None = None) -> Any:
    """Copy a batch for one pass, which may write to it. With `device`, move what is on a GPU."""

    def copied(tensor: Tensor) -> Tensor:
        moved = tensor.detach().to(
            device if device and tensor.is_cuda else tensor.device, copy=True
        )
        return moved.requires_grad_(tensor.requires_grad)

    return mapped(batch, copied)


def join(batches: Sequence[Any]) -> tuple[Any, int]:
    """Join the ranks' distinct batches along the first dimension, and say how many there were.

    A stage of a pipeline may have None for the batch, or for a part of it.
    """
    stages: dict[tuple[str, ...], list[Any]] = {}
    for batch in batches:
        own = stages.setdefault(tuple(path for path, _ in _leaves(batch, "batch")), [])
        if not any(_are_equal(batch, other) for other in own):
            own.append(batch)
    stages.pop((), None)
    whole = None
    for own in stages.values():
        rows = [max(_rows(batch), key=_rows(batch).count, default=0) for batch in own]
        whole = _filled(whole, _joined(own, rows, "batch"))
    return batches[0] if whole is None else whole, max(map(len, stages.values()), default=1)


def _joined(values: Sequence[Any], rows: Sequence[int], path: str) -> Any:
    first = values[0]
    if len(values) == 1 or first is None:
        return first
    if (items := _items(first)) is not None:
        all_items = [_items(value) or {} for value in values]
        return _rebuilt(
            first,
            {k: _joined([each[k] for each in all_items], rows, f"{path}[{k!r}]") for k in items},
        )
    has_rows = isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0
    if all(_are_equal(first, value) for value in values) and not (
        has_rows and [len(value) for value in values] == list(rows)
    ):
        return first  # Such as a mask that all rows share.
    if has_rows and isinstance(first, list | tuple):
        return type(first)(item for value in values for item in value)
    if has_rows and len(shapes := {tuple(value.shape[1:]) for value in values}) == 1:
        return torch.cat(list(values)) if isinstance(first, Tensor) else np.concatenate(values)
    how = f"has rows of the shapes {sorted(shapes)}" if has_rows else "differs, and has no rows"
    raise CannotCheck(
        f"The ranks' batches cannot be joined, since `{path}` {how}. Give `whole_batch=`: what "
        "one process would train on in place of them all."
    )


def _filled(batch: Any, other: Any) -> Any:
    """Give a batch with the parts that are None taken from another."""
    if batch is None:
        return other
    items, others = _items(batch), _items(other)
    if items is None or others is None:
        return batch
    return _rebuilt(
        batch, {key: _filled(items.get(key), others.get(key)) for key in items | others}
    )


def _items(value: Any) -> dict[Any, Any] | None:
    """Give the parts of a batch. A list of words or numbers is a leaf, like a tensor."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple) and not all(isinstance(v, str | int | float) for v in value):
        return dict(enumerate(value))
    return None


def _rebuilt(like: Any, items: dict[Any, Any]) -> Any:
    if isinstance(like, list | tuple):
        return getattr(like, "_make", type(like))(items.values())
    if not isinstance(like, Mapping):
        return dataclasses.replace(like, **items)
    rebuilt: Any = copy.copy(like) if hasattr(like, "__setitem__") else {}
    for key, item in items.items():
        rebuilt[key] = item
    return rebuilt


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if (items := _items(value)) is not None:
        for key in sorted(items, key=str):
            yield from _leaves(items[key], f"{path}[{key!r}]")
    elif value is not None:
        yield path, value


def _rows(batch: Any) -> list[int]:
    return [len(leaf) for _, leaf in _leaves(batch, "") if getattr(leaf, "ndim", 0) > 0]


def _are_equal(first: Any, second: Any) -> bool:
    for (_, one), (_, other) in zip(_leaves(first, ""), _leaves(second, ""), strict=False):
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            if one.shape != other.shape or not ((one == other) | (one != one)).all():
                return False
        elif not np.array_equal(one, other):
            return False
    return True
