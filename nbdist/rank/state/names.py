"""Gives a parameter one name, whether or not DDP, FSDP2 or torch.compile wraps its model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from nbdist.protocol.summaries import Path
from nbdist.rank.state import walk
from nbdist.serialization.references import ATTRIBUTE, step

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def wrapped_child(module: Module) -> str | None:
    """Gives the name of the child that a wrapper stands for, or None if it is no wrapper."""
    if isinstance(module, DistributedDataParallel):
        return "module"
    return next((name for name in _WRAPPED if name in module._modules), None)


def unwrapped(value: Any) -> Any:
    """Gives the module or the optimiser that holds a wrapper's state."""
    while isinstance(value, Module) and (child := wrapped_child(value)):
        value = value._modules[child]
    # This wrapper has a state only once it is gathered on one rank.
    return value.optim if type(value).__name__ == "ZeroRedundancyOptimizer" else value


def parameters(module: Module, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Yields a model's parameters, each with its path."""
    module = unwrapped(module)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield (*path, step(ATTRIBUTE, name)), parameter
    for name, child in module._modules.items():
        if child is not None:
            yield from parameters(child, (*path, step(ATTRIBUTE, name)))


def plain_keys(module: Module, keys: Iterable[str]) -> dict[str, str]:
    """Maps the keys of a module's `state_dict` to what they would be with no wrapper inside it."""
    found = {key: key for key in keys}
    if any("_orig_mod" in key or "module" in key for key in found):
        for prefix, child in _wrappers(module, ""):
            for key, own in found.items():
                if f"{own}.".startswith(f"{prefix}{child}."):
                    found[key] = (prefix + own[len(prefix) + len(child) + 1 :]).rstrip(".")
    return found


def _wrappers(module: Module, prefix: str) -> Iterator[tuple[str, str]]:
    """Yields each wrapper's plain prefix and its child's name, the outermost first."""
    if inner := wrapped_child(module):
        yield prefix, inner
    for name, child in module.named_children():
        yield from _wrappers(child, prefix if name == inner else f"{prefix}{name}.")


def of_parameters(namespace: Mapping[str, Any]) -> dict[int, Path]:
    """Names parameters, by their ids, after the largest model among the variables that has them."""
    models = []
    for found in walk.find(namespace, Module, nearby=True):
        with suppress(Exception):  # It may be half built.
            models.append(list(parameters(found.value, (f" {found.path}",))))
    models.sort(key=len, reverse=True)
    return {id(each): path for model in reversed(models) for path, each in reversed(model)}
