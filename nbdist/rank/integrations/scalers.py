"""Follows each GradScaler through its steps, so that a fault leaves none in the middle of one."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch

from nbdist.group.torch_internals import opaque
from nbdist.rank.integrations import optimizers

_scalers: WeakSet[Any] = WeakSet()
_LENT = ("grad_scale", "found_inf")  # What a scaler sets on a fused optimiser, for one step.


def watch(confirm_gradients: Callable[[], None]) -> None:
    """Follow every GradScaler.

    `confirm_gradients` raises if they may be an aborted call's garbage.
    """
    original = torch.amp.GradScaler.step

    @opaque
    def after_skipped_step(optimizer: Any) -> None:
        confirm_gradients()  # Or `update` would lower the scale, on this rank alone.
        optimizers.count_skipped_step(optimizer)

    @functools.wraps(original)
    def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        _scalers.add(scaler)
        steps, own = optimizers.steps_taken, vars(optimizer).keys() & _LENT
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        except BaseException:
            for name in set(_LENT) - own:  # Its next step would multiply the two scales.
                vars(optimizer).pop(name, None)
            raise
        if optimizers.steps_taken == steps:
            after_skipped_step(optimizer)
        return result

    torch.amp.GradScaler.step = step  # type: ignore[method-assign,assignment]


def forget_gradients() -> None:
    """Tell the scalers that the gradients were dropped, so that none takes them for unscaled."""
    for scaler in list(_scalers):
        scaler.update(new_scale=scaler.get_scale())
