"""Holds a rank's variables as they were before a restore, which may yet be given up."""

import gc
from collections.abc import Collection, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from nbdist.rank.state import tensors, walk

_DEFINITIONS = (type, FunctionType, ModuleType)
_UNCHANGING = (*_DEFINITIONS, tuple, frozenset, torch.dtype, torch.device, range)
_ROOM = 1.5  # Building a model takes more than it holds afterwards.


class Before:
    """The variables as a restore found them. Main thread only."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.variables = dict(namespace)
        self._namespace = namespace
        self._on_host: list[tuple[Any, Any]] = []

    def put_back(self) -> None:
        """Give the restore up."""
        for name in self._namespace.keys() - self.variables.keys():
            if not walk.is_history(name):
                del self._namespace[name]
        self._namespace.update({n: v for n, v in self.variables.items() if not walk.is_history(n)})
        gc.collect()
        self.return_to_gpu()

    def make_room(self, names: Collection[str], device: torch.device) -> None:
        """Move these variables' data to the host, if the GPU could not hold them twice."""
        if device.type != "cuda":
            return
        own = {name: self.variables[name] for name in names if name in self.variables}
        storages = [each for each in _storages(own).values() if each.is_cuda and each.resizable()]
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < _ROOM * sum(each.nbytes() for each in storages):
            for storage in storages:
                self._on_host.append((storage, storage.cpu()))
                storage.resize_(0)

    def return_to_gpu(self) -> None:
        while self._on_host:
            storage, data = self._on_host.pop()
            storage.resize_(data.nbytes())
            storage.copy_(data)

    def unrelated(self, names: Collection[str], undone: Collection[str]) -> dict[str, Any]:
        """Give those of `names` that share nothing with the variables that are `undone`."""
        own = {name: self.variables[name] for name in names if name in self.variables}
        replaced = _reach({n: self.variables[n] for n in undone if n in self.variables})
        return {
            name: value
            for name, value in own.items()
            if name not in undone and replaced.isdisjoint(_reach({"value": value}))
        }


def is_bound_to_set_up(value: Any) -> bool:
    """Say whether it is code, or has process groups. A replay of the set-up renews both."""
    if isinstance(value, _DEFINITIONS):
        return True
    found = walk.find({"value": value}, (ProcessGroup, DeviceMesh, Tensor))
    return any(type(each.value) not in (Tensor, torch.nn.Parameter) for each in found)


def addresses(variables: Mapping[str, Any]) -> Collection[int]:
    return _storages(variables).keys()


def _storages(variables: Mapping[str, Any]) -> dict[int, Any]:
    found = [each.value for each in walk.find(variables, Tensor)]
    found += [each.grad for each in found if each.is_leaf and each.grad is not None]
    plain = [
        each for each in map(tensors.local, found) if type(each) in (Tensor, torch.nn.Parameter)
    ]
    storages = (each.untyped_storage() for each in plain if each.layout is torch.strided)
    return {each.data_ptr(): each for each in storages if each.nbytes()}


def _reach(variables: Mapping[str, Any]) -> set[int]:
    """Give the ids of the changeable objects that variables lead to, and their data's addresses."""
    found = (each.value for each in walk.find(variables, object, into_code=False))
    changeable = {
        id(each)
        for each in found
        if not isinstance(each, _UNCHANGING)
        and type(each) not in (int, float, str, bool, bytes, type(None))
    }
    return changeable | set(_storages(variables))
