"""Gives safe points to a loop that updates its weights by hand, with no optimiser."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer

from nbdist import probes
from nbdist.group.torch_internals import in_backward, opaque
from nbdist.rank.integrations import optimizers
from nbdist.rank.integrations.wrapping import Wrappers

_WITHOUT_OPTIMIZERS = 2  # One backward pass alone may only be a trial.
_BESIDE_OPTIMIZERS = 256  # More than one step would accumulate.


@contextmanager
def counted(done: int) -> Iterator[None]:
    """Count a cell's backward passes as steps, once it is clear that no optimiser will step.

    A cell that is resumed may have `done` some such steps already.
    """
    passes, first, steps = 0, _BESIDE_OPTIMIZERS, optimizers.steps_taken
    task, stand_in = optimizers.task, SimpleNamespace(param_groups=[])

    @opaque
    def count() -> None:
        nonlocal passes, first
        if optimizers.steps_taken != steps or optimizers.task != task or in_backward():
            return
        if optimizers.rehearsing:
            return
        if done and not passes:
            passes = first = done
        passes += 1
        if passes == _WITHOUT_OPTIMIZERS < first and not _any_optimizer():
            first = passes
        if passes >= first:
            optimizers.count_turn(stand_in, passes)

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def backward(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            count()

        return backward

    wrappers = Wrappers()
    probes.MARKS.run(lambda: wrappers.add(torch.autograd, "backward", wrap))
    try:
        yield
    finally:
        wrappers.remove()


def _any_optimizer() -> bool:
    def exists() -> bool:
        return any(issubclass(kind, Optimizer) for kind in set(map(type, gc.get_objects())))

    if not exists():
        return False
    gc.collect()  # So that every rank finds the same.
    return exists()
