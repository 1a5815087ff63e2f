"""Takes a value apart into tensors and plain values, and summarises each.

It never calls `state_dict` or a hook, which may gather shards or change a module.
"""

import dataclasses
import hashlib
import math
import re
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbdist.protocol.summaries import Part, Path, Plain, Role, Summary, TensorSummary
from nbdist.rank import tracebacks
from nbdist.rank.inspect import shards, sketching
from nbdist.rank.inspect.scanning import Scanner
from nbdist.rank.recovery import inventory
from nbdist.serialization.sharded import is_dtensor

MAX_PARTS = 20_000
_MAX_DEPTH = 8
_MAX_TEXT = 120
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
SCALARS = (int, float, bool, str, bytes, complex, type(None))

Leaves = Iterator[tuple[Path, Role, Any]]


def summarise(value: Any, namespace: Mapping[str, Any]) -> tuple[Summary, dict[Path, Tensor]]:
    """Also gives the tensors that were read, by their paths."""
    found = list(islice(_Walk(namespace).leaves(value, (), "item"), MAX_PARTS + 1))
    scanner, parts, tensors = Scanner(), {}, {}
    with torch.no_grad():
        for path, role, leaf in found[:MAX_PARTS]:
            while path in parts:  # Two keys with one repr.
                path = (*path[:-1], path[-1] + "'")
            if isinstance(leaf, Tensor):
                summary, tensors[path] = _tensor(leaf, scanner, alone=not path)
                parts[path] = Part(role, summary)
            else:
                parts[path] = Part(role, _plain(leaf))
    return Summary(type(value).__name__, parts, len(found) <= MAX_PARTS), tensors


class _Walk:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._above: list[int] = []

    def leaves(self, value: Any, path: Path, role: Role) -> Leaves:
        if type(value) in SCALARS or id(value) in self._above or len(self._above) > _MAX_DEPTH:
            yield path, role, value
            return
        self._above.append(id(value))
        inner = self._inside(value, path, role)
        yield next(inner, (path, role, value))
        yield from inner
        self._above.pop()

    def _inside(self, value: Any, path: Path, role: Role) -> Leaves:
        if isinstance(value, nn.Module):
            yield from self._module(value, path)
        elif isinstance(value, Optimizer):
            yield from self._optimizer(value, path)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            with suppress(TypeError, ValueError), warnings.catch_warnings(action="ignore"):
                backwards = any(stride < 0 for stride in value.strides)
                yield path, role, torch.as_tensor(value.copy() if backwards else value)
        else:
            for step, item in _items(value):
                yield from self.leaves(item, (*path, step), role)

    def _module(self, module: nn.Module, path: Path) -> Leaves:
        for name, parameter in module.named_parameters():
            yield from self._parameter(parameter, (*path, *_steps(name)))
        for name, buffer in module.named_buffers():
            yield from self.leaves(buffer, (*path, *_steps(name)), "buffer")

    def _parameter(self, parameter: Tensor, path: Path) -> Leaves:
        yield from self.leaves(parameter, path, "parameter")
        if parameter.is_leaf and parameter.grad is not None:
            yield from self.leaves(parameter.grad, (*path, ".grad"), "gradient")

    def _optimizer(self, optimizer: Optimizer, path: Path) -> Leaves:
        names = _parameter_names(self._namespace)
        for number, group in enumerate(optimizer.param_groups):
            here = (*path, f".param_groups[{number}]")
            for key, setting in group.items():
                if key not in ("params", "param_names"):
                    yield (*here, f"[{key!r}]"), "setting", setting
            for index, parameter in enumerate(group["params"]):
                name = names.get(id(parameter))
                own = (*path, *name) if name else (*here, f"['params'][{index}]")
                yield from self._parameter(parameter, own)
                for key, state in optimizer.state.get(parameter, {}).items():
                    yield from self.leaves(state, (*own, f" {key}"), "state")


def _steps(name: str) -> list[str]:
    return [f"[{word}]" if word.isdigit() else f".{word}" for word in name.split(".")]


def _parameter_names(namespace: Mapping[str, Any]) -> dict[int, Path]:
    """An optimiser's parameters have no names, so these are from the largest model with them."""
    models = []
    for name, value in inventory.variables(namespace).values():
        if issubclass(type(value), nn.Module):
            with suppress(Exception):  # It may be half built.
                models.append((name, list(value.named_parameters())))
    models.sort(key=lambda each: -len(each[1]))
    return {
        id(parameter): (f" {model}", *_steps(name))
        for model, parameters in reversed(models)
        for name, parameter in parameters
    }


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    """Nothing, for what is best shown whole."""
    if isinstance(value, Tensor):
        yield from _inner_tensors(value)
    elif isinstance(value, Mapping):
        if len(value) <= MAX_PARTS or not all_scalars(value.values()):
            yield from ((f"[{_short(_repr(key))}]", item) for key, item in value.items())
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from zip((f".{name}" for name in value._fields), value, strict=True)
    elif isinstance(value, list | tuple | deque):
        if not all_scalars(value):
            yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from ((f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value))
    elif isinstance(value, SimpleNamespace) or type(value).__repr__ is object.__repr__:
        own = getattr(value, "__dict__", {})
        yield from ((f".{name}", item) for name, item in own.items() if name[:1] != "_")


def all_scalars(items: Any) -> bool:
    return all(type(item) in SCALARS for item in items)


def _inner_tensors(tensor: Any) -> Iterator[tuple[str, Tensor]]:
    if tensor.is_nested:
        yield from ((f"[{index}]", row) for index, row in enumerate(tensor.unbind()))
    elif tensor.layout != torch.strided and not (tensor.is_mkldnn or is_dtensor(tensor)):
        sparse = tensor.detach().to_sparse_coo().coalesce()
        yield from ((".indices()", sparse.indices()), (".values()", sparse.values()))
    elif hasattr(tensor, "__tensor_flatten__") and not (is_dtensor(tensor) or _is_pending(tensor)):
        yield from ((f".{name}", getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])


def _is_pending(tensor: Any) -> bool:
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def _tensor(tensor: Any, scanner: Scanner, alone: bool) -> tuple[TensorSummary, Tensor]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if nn.parameter.is_lazy(tensor):
        return TensorSummary((), dtype, str(tensor.device), 0, unread="not initialised"), tensor
    local = tensor.to_local() if is_dtensor(tensor) else tensor
    local = (local.trigger_wait() if _is_pending(local) else local).detach()
    shape = tuple(local.shape)
    summary = TensorSummary(shape, dtype, str(local.device), local.numel() * local.element_size())
    if is_dtensor(tensor):
        summary = summary._replace(sharding=shards.sharding(tensor, shape))
    if local.is_meta:
        return summary._replace(nbytes=0, unread="has no data"), local
    try:
        # FSDP and its like free a storage and keep its tensor. Reading that could crash.
        if summary.nbytes and not local.is_mkldnn and not local.untyped_storage().nbytes():
            return summary._replace(nbytes=0, unread="has had its storage freed"), local
        local = local.dequantize() if local.is_quantized else local.to_dense()
        statistics, digests = scanner.scan(local)
        sketch = sketching.sketch(local, statistics, with_picture=alone)
    except Exception as error:
        why = _short(tracebacks.failure(error).summary)
        return summary._replace(unread=f"could not be read: {why}"), local
    return summary._replace(statistics=statistics, digests=digests, sketch=sketch), local


def _plain(value: Any) -> Plain:
    text = whole = _repr(value)
    if "..." in text and hasattr(value, "to_csv"):  # A data frame.
        whole = value.to_csv()
    elif isinstance(value, np.ndarray):
        whole = _repr(value.tolist())
    hashed = hashlib.blake2b(whole.encode(errors="replace"), digest_size=8).digest()
    items = value if isinstance(value, list | tuple | deque) else [value]
    finite = all(math.isfinite(item) for item in items if isinstance(item, float))
    return Plain(_short(text), int.from_bytes(hashed), finite)


def _repr(value: Any) -> str:
    """Without what differs from one process to the next: addresses, and a set's order."""
    try:
        if type(value) in (set, frozenset) and value:
            return f"{{{', '.join(sorted(map(_repr, value)))}}}"
        return repr(value) if type(value) in SCALARS else _ADDRESS.sub("", repr(value))
    except Exception as error:
        return f"<{type(value).__name__}, whose repr raised {type(error).__name__}>"


def _short(text: str) -> str:
    cut = text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 21]}…{text[-20:]}"
    return tracebacks.escaped(re.sub(r"\s*\n\s*", " ", cut))
