"""Stops a model that could not be checked or repaired after a fault from training on."""

import gc
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbdist.errors import DistributedError
from nbdist.group.torch_internals import opaque

_refused: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
_unsaid: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
_hooks: list[Any] = []  # Only while a model is refused, since it slows every module.


def refuse(model: Module, why: str) -> None:
    """Stop a model from training on.

    It needs nothing private of torch's. The model can still evaluate, and be saved.
    """
    _refused[model] = why
    if not _hooks:
        _hooks.append(register_module_forward_pre_hook(_before_forward))


def refuse_unchecked(model: Module, why: str) -> None:
    if model not in _refused:
        _unsaid[model] = why
        refuse(model, why)


def is_refused(model: Module) -> bool:
    return model in _refused


def take_unchecked() -> list[tuple[Module, str]]:
    """Give the unchecked models that no error has named yet."""
    found = list(_unsaid.items())
    _unsaid.clear()
    return found


def refuse_step(optimizer: Optimizer) -> None:
    if _refused and _owner(optimizer) is not None:
        gc.collect()  # The user may have dropped the model, and wrapped its module again.
        if (model := _owner(optimizer)) is not None:
            raise _error(model)


def _owner(optimizer: Optimizer) -> Module | None:
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return next((m for m in list(_refused) if not own.isdisjoint(map(id, m.parameters()))), None)


@opaque
def _before_forward(module: Module, _: Any) -> None:
    if not _refused:
        while _hooks:
            _hooks.pop().remove()
    elif module in _refused:
        if torch.is_grad_enabled():
            raise _error(module)
    elif isinstance(module, DistributedDataParallel):  # A new wrapper is a new model.
        for old in [each for each in _refused if getattr(each, "module", None) is module.module]:
            del _refused[old]


def _error(model: Module) -> DistributedError:
    return DistributedError(
        f"This {type(model).__name__} could not be checked or repaired after a fault "
        f"({_refused[model]}), so it might train on wrong gradients. Build it again."
    )
