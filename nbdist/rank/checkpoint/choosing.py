"""Chooses the variables that a snapshot names, when the user has named none."""

import random
from collections import deque
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from nbdist.rank.checkpoint import state
from nbdist.rank.resume.objects import names_in
from nbdist.serialization.references import SCALARS

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MAX_ITEMS = 100_000
_MAX_BYTES = 2**20  # Of an array, or of a view. A larger one is taken for data.


def used_by(names: Iterable[str], variables: Mapping[str, Any]) -> dict[str, Any]:
    """Give these variables, and those that the cells' functions and classes among them read."""
    todo, found = list(names), {}
    while todo:
        if (name := todo.pop()) in variables and name not in found:
            value = found[name] = variables[name]
            for each in vars(value).values() if isinstance(value, type) else (value,):
                if type(each) is FunctionType and each.__module__ == "__main__":
                    todo += names_in(each.__code__)
    return {name: variables[name] for name in variables if name in found}


def candidates(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Give the models, optimisers and other things with a state, and then the plain data."""
    public = {n: v for n, v in variables.items() if n[:1] != "_"}
    built = {n: v for n, v in public.items() if state.kind_of(v) != "value" and _is_harmless(v)}
    return built | {name: value for name, value in public.items() if is_data(value)}


def _is_harmless(value: Any) -> bool:
    """Say whether asking for its state leaves it as it is. A loader's may not."""
    return not (isinstance(value, DataLoader) or hasattr(type(value), "__next__"))


def is_data(value: Any, depth: int = 4) -> bool:
    """Say whether a value is a number, a tensor, a generator, or a container of those."""
    kind = type(value)
    if kind in SCALARS or issubclass(kind, (*_GENERATORS, np.generic)):
        return True
    if kind in (Tensor, torch.nn.Parameter):
        if value.grad_fn is not None or value.layout is not torch.strided or value.is_nested:
            return False
        return value.nbytes <= _MAX_BYTES or value.nbytes == value.untyped_storage().nbytes()
    if kind is np.ndarray:
        return value.nbytes <= _MAX_BYTES and not value.dtype.hasobject
    if not issubclass(kind, list | tuple | dict | set | deque) or len(value) > _MAX_ITEMS:
        return False
    if kind.__module__ not in ("builtins", "collections") or getattr(
        value, "default_factory", int
    ) not in (None, int, float, list):
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    if SCALARS.issuperset(map(type, items)):
        return True
    return (
        depth > 0 and len(items) <= _MAX_ITEMS // 50 and all(is_data(v, depth - 1) for v in items)
    )
