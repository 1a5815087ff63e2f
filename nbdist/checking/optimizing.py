"""Finds the optimisers inside the user's, and builds their like for the reference."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbdist.checking.errors import CannotCheck
from nbdist.checking.keeping import reachable

_NOT_OPTIONS = ("params", "param_names")
_KERNELS = ("fused", "foreach", "capturable")  # They may not suit the reference's device.


class Rule(NamedTuple):
    """How a weight is updated: by which class of optimiser, with which group's options."""

    kind: type[Optimizer]
    options: dict[str, Any]
    dtype: torch.dtype  # That of the tensor which it steps.


def innermost(optimizer: object) -> list[Optimizer]:
    """Give torch's optimisers that do this one's work: itself, or those that it holds."""
    if not callable(getattr(optimizer, "step", None)):
        raise CannotCheck(f"`optimizer` is a {type(optimizer).__name__}, which has no `step()`.")
    found = [each for each in reachable([optimizer]) if isinstance(each, Optimizer)]
    inner = [
        each
        for each in found
        if not any(isinstance(part, Optimizer) for part in vars(each).values())
    ]
    if not inner:
        raise CannotCheck(
            f"This {type(optimizer).__name__} holds no torch.optim.Optimizer, so there is none to "
            "build for the reference. Leave out `optimizer=`, or have it step one of torch's."
        )
    if any(isinstance(each, torch.optim.LBFGS) for each in inner):
        raise CannotCheck("LBFGS makes passes of its own in its step. Leave out `optimizer=`.")
    return inner


def rules(optimizer: Optimizer) -> Iterator[tuple[Tensor, Rule]]:
    """Yield each tensor that an optimiser holds, with its rule."""
    for group in optimizer.param_groups:
        options = {k: _plain(v) for k, v in group.items() if k not in _NOT_OPTIONS + _KERNELS}
        yield from ((each, Rule(type(optimizer), options, each.dtype)) for each in group["params"])


def first_state(optimizer: Optimizer) -> Any:
    """Give the state that an optimiser had before its first step."""
    groups = [dict(group) for group in optimizer.param_groups]
    return _build(type(optimizer), groups).state


def build(weights: Sequence[tuple[Tensor, Rule]]) -> list[Optimizer]:
    """Make the optimisers that update these weights, each by its rule."""
    groups: dict[type[Optimizer], list[dict[str, Any]]] = defaultdict(list)
    for weight, (kind, options, _) in weights:
        same = (group for group in groups[kind] if group["given"] is options)
        if (group := next(same, None)) is None:
            groups[kind].append(group := {**options, "params": [], "given": options})
        group["params"].append(weight)
    return [_build(kind, own) for kind, own in groups.items()]


def _build(kind: type[Optimizer], groups: list[dict[str, Any]]) -> Optimizer:
    accepted = inspect.signature(kind).parameters.keys() - {*_NOT_OPTIONS, *_KERNELS}
    try:
        return kind(groups, **{key: groups[0][key] for key in accepted if key in groups[0]})
    except Exception as error:
        raise CannotCheck(
            f"Another {kind.__name__} cannot be built from its groups' options "
            f"({type(error).__name__}: {error}). Leave out `optimizer=`."
        ) from error


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
