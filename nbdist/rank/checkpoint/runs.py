"""Tells which run a snapshot belongs to, so that a fresh start never replaces a trained one."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from nbdist.rank.checkpoint import state


class Runs:
    """Marks the weights of each snapshot with its run. Weights that are made anew have no mark.

    A snapshot with no weights goes by its names, which a set-up cell makes anew.
    """

    def __init__(self) -> None:
        self._of_weight = WeakIdKeyDictionary()
        self._of_name: dict[str, str] = {}

    def find(self, names: Collection[str], tensors: Iterable[Tensor]) -> str:
        """Give the run that these variables carry on, or "" if they begin one."""
        weights = _weights(tensors)
        marks = [self._of_weight.get(w) for w in [w for w in weights if w.requires_grad] or weights]
        return next(filter(None, marks or map(self._of_name.get, names)), "")

    def mark(self, run: str, names: Collection[str], tensors: Iterable[Tensor]) -> None:
        weights = _weights(tensors)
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


def _weights(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t for t in tensors if isinstance(t, Parameter) or (t.requires_grad and t.is_leaf)]
