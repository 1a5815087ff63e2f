"""Undoes what modules change by themselves, in a forward pass or on a change of mode."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, jit
from torch.nn import Module
from torch.nn.parameter import is_lazy

from nbdist.rank.integrations import models
from nbdist.rank.isolation import patching, weights
from nbdist.rank.isolation.journal import Journal

_MODES = "The job's modules are back in the train or eval mode that it had them in."
_MAX_ITEMS = 10_000  # A longer attribute is taken for data, which no pass changes.
_MAX_FROZEN = 2**20  # Elements of a parameter that needs no gradient, and so may be an average.
SCRIPTED = getattr(jit, "ScriptModule", ())  # torch is dropping TorchScript.
_HOOKS = vars(Module()).keys() - {"_buffers", "_parameters", "_modules"}


def all_parts(roots: Iterable[Module]) -> dict[int, Module]:
    """Give these modules and all those inside them, by id."""
    found: dict[int, Module] = {}
    todo = list(roots)
    while todo:
        if id(module := todo.pop()) not in found and _is_built(module):
            found[id(module)] = module
            todo += (part for part in module._modules.values() if part is not None)
    return found


def shield(own: Mapping[int, Module], journal: Journal, undo: ExitStack) -> None:
    """Watch every pass through these modules, and put back their modes and shards afterwards."""

    def watched(original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if not journal.can_watch or id(_uncompiled(module)) not in own:
            return weights.call(original, module, *args, **kwargs)
        parts = all_parts([module]).values()
        with journal.call(holders(parts)), weights.watching(parts, journal):
            return weights.call(original, module, *args, **kwargs)

    if not own:
        return
    classes = set(map(type, own.values()))
    for name in ("train", "eval"):
        overriding = [each for each in classes if getattr(each, name) is not getattr(Module, name)]
        patching.wrap(overriding, name, watched, undo)
    patching.wrap([Module], "__call__", watched, undo)
    patching.wrap(classes, "forward", watched, undo)
    modal = [each for each in own.values() if hasattr(each, "training")]  # A frozen one is not.
    undo.callback(_restore_modes, [(module, module.training) for module in modal])
    for module in models.sharded_modules():
        if not models.is_gathered(module):
            undo.callback(module.reshard)


def _is_built(module: Module) -> bool:
    if isinstance(module, SCRIPTED):  # A traced one forwards this to another.
        return hasattr(module, "_modules")
    return "_modules" in vars(module)


def _uncompiled(module: Module) -> Module | None:
    parts = vars(module).get("_modules")  # TorchScript's is no dict.
    return parts.get("_orig_mod", module) if isinstance(parts, dict) else module


def holders(parts: Iterable[Module]) -> Iterator[object]:
    """Give what a pass may change unannounced: attributes, buffers and a few weights."""
    for module in parts:
        yield (attributes := vars(module))
        for name, value in attributes.items():
            if isinstance(value, Tensor):
                if not value.requires_grad:
                    yield value
            elif name not in _HOOKS and _is_short(value):
                yield value
        yield from module._buffers.values()
        renormalised = attributes.get("max_norm") is not None  # An embedding does that in place.
        for each in module._parameters.values():
            if each is not None and (renormalised or _is_small_and_frozen(each)):
                yield each


def _is_short(value: object) -> bool:
    return isinstance(value, list | dict | set | deque) and len(value) <= _MAX_ITEMS


def _is_small_and_frozen(parameter: Tensor) -> bool:
    return (
        not parameter.requires_grad and not is_lazy(parameter) and parameter.numel() <= _MAX_FROZEN
    )


def _restore_modes(modes: list[tuple[Module, bool]]) -> None:
    changed = [(module, training) for module, training in modes if module.training != training]
    for module, training in changed:
        module.training = training
    if changed:
        print(_MODES, file=sys.stderr)
