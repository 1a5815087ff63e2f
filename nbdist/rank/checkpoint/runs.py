"""Tells which run a snapshot belongs to, so that a fresh start never replaces a trained one."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from nbdist.rank.checkpoint import state
from nbdist.rank.integrations import optimizers
from nbdist.rank.state.tensors import local


class Runs:
    """Marks the weights of each snapshot with its run. Weights that are made anew have no mark.

    A snapshot with no weights goes by its names, which a set-up cell makes anew.
    """

    def __init__(self) -> None:
        self._of_weight = WeakIdKeyDictionary()
        self._of_name: dict[str, str] = {}

    def find(self, names: Collection[str], tensors: Iterable[Tensor]) -> str:
        """Give the run that these variables carry on, or "" if they begin one."""
        weights = weights_in(tensors)
        marks = [self._of_weight.get(w) for w in [w for w in weights if w.requires_grad] or weights]
        return next(filter(None, marks or map(self._of_name.get, names)), "")

    def mark(self, run: str, names: Collection[str], tensors: Iterable[Tensor]) -> None:
        weights = weights_in(tensors)
        for weight in weights:
            self._of_weight[weight] = run
        if not weights:
            self._of_name |= dict.fromkeys(names, run)

    def forget(self, names: Collection[str]) -> None:
        self._of_name = {name: run for name, run in self._of_name.items() if name not in names}


def tensors_of(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Module):
            yield from value.parameters()
        else:
            yield from (each for _, each in state.entries(value, ()) if isinstance(each, Tensor))


def stepped_weights(values: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, str]]:
    """Find the weights that were last trained among a snapshot's bytes, which need not name them.

    Gives each one and the key that holds it, by what to call it.
    """
    stepped = {each: h.task for each, h in optimizers.histories.items() if h.steps}
    keys = {value.data_ptr(): key for key, value in values.items() if value.is_contiguous()}
    found, latest = {}, max(stepped.values(), default=0)
    for optimizer in (each for each, task in stepped.items() if task == latest):
        for group, settings in enumerate(optimizer.param_groups):
            for number, weight in enumerate(settings["params"]):
                data = local(weight)
                if type(data) is Tensor and data.layout is torch.strided:
                    key = keys.get(data.data_ptr()) or keys.get(data.untyped_storage().data_ptr())
                    name = f"{type(optimizer).__name__}.param_groups[{group}]['params'][{number}]"
                    if key is not None:
                        found[name] = weight, key
    return found


def weights_in(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t for t in tensors if isinstance(t, Parameter) or (t.requires_grad and t.is_leaf)]
