"""Tells the walk where the state is in torch's, NumPy's and pandas's objects.

Their own ways of being copied would show equal objects as different, by a hook's number or a
frame's blocks, or would leave state out, as an optimiser's does.
"""

import os
import re
import sys
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from nbdist.protocol.summaries import Path, Role
from nbdist.rank.state import copying, names, plain, tensors, walk
from nbdist.serialization import references, sharded
from nbdist.serialization.references import ATTRIBUTE, MODULE_TABLES, step

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_RANKS = re.compile(r"\._?(global_|local_)?(rank|process_index)")
_OWN_BATCHES = "BatchNorm's statistics follow each rank's own batches"
_OWN_PLACE = "each rank has its own number, GPU and groups"
_OWN_SHARE = "ZeRO gives each rank a share of the state"
# What a wrapper keeps of its model, of its GPU, or for its calls.
_WRAPPERS_OWN = {"module", "modules_buffers", "named_module_buffers", "reducer", "logger"}
_WRAPPERS_OWN |= {"device_ids", "output_device", "forward", "dynamo_ctx", "get_compiler_config"}
_OPTIMIZERS_OWN = re.compile(r"state|param_groups|step|_opt_called|_warned_.*|_optimizer_.*_hooks")
_TABLES = {dict, OrderedDict, set}  # A module has a dozen of these, which are mostly empty.
_NOT_ATTRIBUTES = {*MODULE_TABLES, "_compiled_call_impl", "_is_torch_compile"}
_TENSORS_OWN = ("_dynamo", "_hp_mapping", "_is_param")


class Whole(NamedTuple):
    """What an object is, apart from its children: a tensor to be read, or its kind in words."""

    value: Tensor | str
    by_design: str = ""
    scalars: tuple[tuple[str, Any], ...] = ()  # Attributes that need no walk, by their names.


class Child(NamedTuple):
    steps: Path
    role: Role
    value: Any
    by_design: str = ""


class Unreadable(Exception):
    """An object cannot be read. The message follows its name in a sentence."""


Parts = tuple[Whole, Iterable[Child]]


class Libraries:
    """Takes apart the objects of one value. It searches the variables only if it needs to."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace

    def take_apart(self, path: Path, role: Role, value: Any, data_only: bool) -> Parts | None:
        """Gives None for an object of any other kind."""
        kind, pandas = type(value), sys.modules.get("pandas")
        if issubclass(kind, Tensor):
            return self._tensor(tensors.arrived(value), role, alone=not path or data_only)
        if issubclass(kind, np.ndarray):
            return _array(value, role)
        if pandas and issubclass(kind, pandas.DataFrame | pandas.Series | pandas.Index):
            return Whole(kind.__name__), _pandas(value, role, pandas)
        if data_only:
            return None
        if issubclass(kind, nn.Module):
            return _module(value)
        if issubclass(kind, Optimizer):
            return Whole(kind.__name__), self._optimizer(value)
        if issubclass(kind, torch.fx.Graph):  # Its nodes' notes hold addresses.
            return Whole(kind.__name__), [Child((".<code>",), "detail", str(value))]
        if kind is torch.device:
            return Whole(repr(value), self.why_own("", str(value))), ()
        if issubclass(kind, dist.ProcessGroup):
            ranks = dist.get_process_group_ranks(value)
            return Whole(f"<process group of ranks {ranks}>", _OWN_PLACE), ()
        if issubclass(kind, DeviceMesh):
            members = Child((".mesh",), role, value.mesh.tolist(), _OWN_PLACE)
            return Whole(f"<mesh {value.mesh_dim_names or ''} of {tuple(value.shape)}>"), [members]
        return None

    def why_own(self, last_step: str, value: Any) -> str:
        """Says why a plain value may differ, if it is this rank's number or its GPU's name."""
        if type(value) is int and (name := _RANKS.fullmatch(last_step)):
            own = os.environ.get("LOCAL_RANK" if name[1] == "local_" else "RANK")
            return _OWN_PLACE if str(value) == own else ""
        if type(value) is str and value.startswith("cuda:") and torch.cuda.is_initialized():
            return _OWN_PLACE if value == f"cuda:{torch.cuda.current_device()}" else ""
        return ""

    def _tensor(self, tensor: Any, role: Role, alone: bool) -> Parts:
        """Takes a tensor apart. One that is asked for alone is compared without its gradient."""
        kind = type(tensor)
        if nn.parameter.is_lazy(tensor):
            return Whole(tensor), ()
        whole = Whole(tensor, "", (("requires_grad", tensor.requires_grad),))
        children = []
        if not alone and (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            own: Role = "gradient" if role == "parameter" else role
            children.append(Child((".grad",), own, tensor.grad))
        if sharded.is_dtensor(tensor):
            return whole, children
        if not (tensor.layout is torch.strided or tensor.is_mkldnn or tensor.is_nested):
            inner = tensors.wrapped(tensor.detach().coalesce() if tensor.is_sparse else tensor)
        elif tensor.is_nested:
            inner = {f"[{index}]": row for index, row in enumerate(tensor.unbind())}
        elif inner := tensors.wrapped(tensor):
            children.append(Child((".<state>",), "detail", tensor.__tensor_flatten__()[1]))
        else:
            children += _tensors_details(tensor)
        if inner or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            shape = "" if tensor.is_nested else list(tensor.shape)
            whole = whole._replace(
                value=f"{kind.__name__} of {tensor.dtype}{shape}, {tensor.layout}"
            )
            return whole, [*(Child((key,), role, each) for key, each in inner.items()), *children]
        # Such as the items of a `state_dict`.
        loose = role == "item" and not alone and tensor.dim() == 1 and kind is Tensor
        if loose and not tensor.is_mkldnn and tensor.data_ptr() in self._statistics:
            return whole._replace(by_design=_OWN_BATCHES), children
        return whole, children

    @cached_property
    def _statistics(self) -> set[int]:
        layers = [found.value for found in walk.find(self._namespace, _BATCH_NORMS)]
        return {each.data_ptr() for layer in layers for each in _own_statistics(layer)} - {0}

    @cached_property
    def _names(self) -> dict[int, Path]:
        return names.of_parameters(self._namespace)

    def _optimizer(self, optimizer: Optimizer) -> Iterator[Child]:
        inner = names.unwrapped(optimizer)
        state, by_design = dict(inner.state), "" if inner is optimizer else _OWN_SHARE
        for number, group in enumerate(optimizer.param_groups):
            here = f".param_groups[{number}]"
            for key, setting in group.items():
                if key not in ("params", "param_names"):
                    yield Child((here, f"[{key!r}]"), "setting", setting)
            paths = [
                self._names.get(id(parameter), (here, f"['params'][{index}]"))
                for index, parameter in enumerate(group["params"])
            ]
            yield Child((here, ".<parameters>"), "detail", list(map("".join, paths)))
            for path, parameter in zip(paths, group["params"], strict=True):
                yield Child(path, "parameter", parameter)
                own = state.pop(parameter, {})
                for key, item in own.items() if isinstance(own, dict) else [("state", own)]:
                    yield Child((*path, f" {key}"), "state", item, by_design)
        yield Child((".state",), "detail", state)
        if inner is optimizer:
            for name, item in references.attributes(optimizer).items():
                if not _OPTIMIZERS_OWN.fullmatch(name):
                    yield Child((f".{name}",), "detail", item)


def _tensors_details(tensor: Tensor) -> Iterator[Child]:
    if type(tensor) not in (Tensor, nn.Parameter):
        yield Child((".__class__",), "detail", type(tensor))
    if tensor.is_quantized and tensor.qscheme() is torch.per_tensor_affine:
        yield Child((".q_scale()",), "detail", tensor.q_scale())
        yield Child((".q_zero_point()",), "detail", tensor.q_zero_point())
    elif tensor.is_quantized:
        yield Child((".q_per_channel_scales()",), "detail", tensor.q_per_channel_scales())
        yield Child((".q_per_channel_zero_points()",), "detail", tensor.q_per_channel_zero_points())
    if object.__getstate__(tensor):  # Asking for its __dict__ would give it one, for good.
        if "ds_id" in (own := references.attributes(tensor)):
            raise Unreadable("is partitioned by DeepSpeed, and was not gathered")
        for name, item in own.items():
            if not name.startswith(_TENSORS_OWN):
                yield Child((f".{name}",), "detail", item)


def _module(outer: nn.Module) -> Parts:
    """Takes a module apart. Its parts have the names that they would have without a wrapper."""
    wrappers, module = [], outer
    while child := names.wrapped_child(module):
        own = references.attributes(module)
        own |= {name: item for table in MODULE_TABLES for name, item in own[table].items()}
        wrappers += [
            Child((f" {type(module).__name__}.{name}",), "detail", item)
            for name, item in own.items()
            if name[:1] != "_" and name not in _WRAPPERS_OWN
        ]
        module = getattr(module, child)
    children = list(_registered(module))
    scalars = [("<members>", "".join(child.steps[0] for child in children))]
    for name, item in _modules_attributes(module).items():
        if name in _NOT_ATTRIBUTES or (type(item) in _TABLES and not item):
            continue
        if type(item) in references.SCALARS:
            scalars.append((name, item))
        elif name.startswith("_") and "_hooks" in name and isinstance(item, dict):
            # Their keys count all the hooks that the process has ever had.
            hooks = [hook for hook in item.values() if not sharded.is_parallel_state(name, hook)]
            children.append(Child((f".{name}",), "detail", hooks))
        elif not sharded.is_parallel_state(name, item):
            children.append(Child((f".{name}",), "detail", item))
    return Whole(sharded.own_class(module).__name__, "", tuple(scalars)), children + wrappers


def _registered(module: nn.Module) -> Iterator[Child]:
    statistics = list(map(id, _own_statistics(module)))
    roles: tuple[Role, ...] = "parameter", "buffer", "detail"
    for table, role in zip(MODULE_TABLES, roles, strict=True):
        for name, item in getattr(module, table).items():
            if item is not None:
                by_design = _OWN_BATCHES if id(item) in statistics else ""
                yield Child((step(ATTRIBUTE, name),), role, item, by_design)


def _modules_attributes(module: nn.Module) -> dict[str, Any]:
    """Asks a module for its attributes, unless its way is torch's, which may change it."""
    ask = type(module).__getstate__
    if not ask.__module__.startswith("torch."):
        with suppress(Exception):
            if type(state := copying.undoing(ask, module)) is dict:
                return state
    return references.attributes(module)


def _own_statistics(module: nn.Module) -> list[Tensor]:
    """Gives a BatchNorm's running statistics, once it has trained."""
    if not isinstance(module, _BATCH_NORMS) or (count := module.num_batches_tracked) is None:
        return []
    if count.is_meta or not tensors.local(count).item():
        return []
    return [each for each in (module.running_mean, module.running_var) if each is not None]


def _array(array: Any, role: Role) -> Parts:
    whole = Whole(f"{type(array).__name__} of {array.dtype}{list(array.shape)}")
    if isinstance(array, np.ma.MaskedArray):
        mask = Child((".mask",), role, np.ma.getmaskarray(array))
        return whole, [Child((".filled()",), role, array.filled()), mask]
    own = {} if isinstance(array, np.memmap) else references.attributes(array)
    details = [Child((f".{name}",), "detail", item) for name, item in own.items()]
    if array.dtype.kind in "biufc":
        # torch may lack the type or its order of bytes, and warns of an array that is read-only.
        with suppress(TypeError, ValueError), warnings.catch_warnings(action="ignore"):
            backwards = any(stride < 0 for stride in array.strides)
            return Whole(torch.from_numpy(array.copy() if backwards else array)), details
    return whole, [Child((".tolist()",), role, array.tolist()), *details]


def _pandas(value: Any, role: Role, pandas: Any) -> Iterator[Child]:
    if isinstance(value, pandas.DataFrame):
        for place, (name, column) in enumerate(value.items()):
            key = f"[{name!r}]" if value.columns.is_unique else f".iloc[:, {place}]"
            yield from _column((plain.short(key),), role, column)
        yield Child((".columns",), "detail", value.columns)
    else:
        yield from _column((".values",), role, value)
        yield Child((".name",), "detail", getattr(value, "names", value.name))
    if not isinstance(value, pandas.Index):
        yield Child((".index",), "detail", value.index)
        yield Child((".attrs",), "detail", value.attrs)


def _column(steps: Path, role: Role, column: Any) -> Iterator[Child]:
    yield Child((*steps, ".dtype"), "detail", str(column.dtype))
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O" and role != "detail":
        yield Child(steps, role, column.to_numpy())
    else:
        missing = column.isna() if getattr(column, "nlevels", 1) == 1 else [False] * len(column)
        values = zip(column.tolist(), missing, strict=True)
        yield Child(steps, role, [None if absent else each for each, absent in values])
