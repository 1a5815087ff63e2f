"""Counts each optimiser's steps, so that ranks can stop together and be compared afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any, Protocol
from weakref import WeakKeyDictionary, ref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.errors import DistributedError
from nbdist.group.step_guard import Fate
from nbdist.group.torch_internals import opaque
from nbdist.rank.integrations import passes, refusals

_STEP = Optimizer.profile_hook_step(lambda: None).__code__


class Observer(Protocol):
    """Hears of the steps that are `due`, and of every step while it is `eager`."""

    eager: bool

    def before_step(self, optimizer: Optimizer) -> None: ...

    def after_step(self) -> None: ...


@dataclass
class History:
    """One optimiser's steps, and their fate. Whichever thread steps it writes this."""

    steps: int = 0  # Since it was made, or loaded its state.
    task: int = 0  # The last in which it had a turn.
    steps_before: int = 0  # When that task began.
    turns: int = 0  # In that task, with those that a GradScaler skipped.
    stepping: bool = False
    sees_loads: bool = False
    undone: bool = False  # Its last step was taken back, and no error has said so yet.
    leaked: bool = False  # Later work on the GPU may have read what that step wrote.
    spoiled: bool = False  # One could not be. It takes no more until it has loaded a state.
    uncounted: bool = False  # Its steps are parts of a library's one.
    due: int = 0  # The observer is told of its step after so many turns.
    used: tuple[Callable[[], Any], int] | None = (
        None  # Its last step's first gradient, and version.
    )


histories: WeakKeyDictionary[Optimizer, History] = WeakKeyDictionary()
task = 0  # The user's that runs, or ran last.
steps_taken = 0  # By every optimiser.
before_next_step: Callable[[], None] | None = None  # It is called once.
rehearsing = False  # Steps and passes are being made that will be undone.
observer: Observer | None = None
_after_turn: Callable[[Optimizer, int], None]


def watch(after_turn: Callable[[Optimizer, int], None]) -> None:
    """Follow every optimiser.

    `after_turn` is told how many turns that optimiser has had in this task.
    """
    global _after_turn
    _after_turn = after_turn

    @opaque
    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        global before_next_step
        if rehearsing:
            return
        if before_next_step is not None:
            action, before_next_step = before_next_step, None
            action()
        refusals.refuse_step(optimizer)
        history = history_of(optimizer)
        if history.spoiled:
            raise DistributedError(
                "This optimiser's last step ran on an aborted call's garbage. Load a checkpoint "
                "into it and its model, or build both again."
            )
        passes.refuse_dropped_gradients(optimizer)
        if observer is not None and (observer.eager or history.turns >= history.due):
            observer.before_step(optimizer)
        # A closure runs the whole forward and backward pass, which is where it would fail.
        closure = (kwargs or len(args) > 1) and any(map(callable, [*args[1:], *kwargs.values()]))
        history.stepping = not closure

    @opaque
    def after_step(optimizer: Optimizer, *_: Any) -> None:
        global steps_taken
        if rehearsing:
            return
        history = history_of(optimizer)
        history.stepping, steps_taken = False, steps_taken + 1
        gradient = _first_gradient(optimizer)
        history.used = None if gradient is None else (ref(gradient), gradient._version)
        if not history.uncounted:
            count_step(optimizer)
        if observer is not None and observer.eager:
            observer.after_step()

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)


def count_turn(stand_in: Any, turn: int) -> None:
    """Count a step that no optimiser has taken."""
    _after_turn(stand_in, turn)


def count_skipped_step(optimizer: Optimizer) -> None:
    history = history_of(optimizer)
    if not history.uncounted:
        history.turns += 1
        _after_turn(optimizer, history.turns)


@opaque
def count_step(optimizer: Optimizer) -> None:
    history = history_of(optimizer)
    history.steps, history.turns = history.steps + 1, history.turns + 1
    _after_turn(optimizer, history.turns)


def note_fate(optimizer: Optimizer, fate: Fate) -> None:
    """An abort caught its last step on the GPU."""
    history = history_of(optimizer)
    if fate == "spoiled":
        history.spoiled = True
        restart_count_on_load(optimizer)
    else:
        history.steps, history.undone, history.stepping = max(0, history.steps - 1), True, False
        history.leaked = fate == "undone late"


@contextmanager
def uncounted(optimizer: Optimizer) -> Iterator[None]:
    """Count no step meanwhile, as when a library's own step calls the optimiser's in a loop."""
    history = history_of(optimizer)
    history.uncounted = True
    try:
        yield
    finally:
        history.uncounted = False


@contextmanager
def rehearsed() -> Iterator[None]:
    """Count no step and no pass of any model meanwhile, since they are all to be undone."""
    global rehearsing
    outer, rehearsing = rehearsing, True
    try:
        yield
    finally:
        rehearsing = outer


@opaque
def history_of(optimizer: Optimizer) -> History:
    history = histories.get(optimizer)
    if history is None:
        history = histories[optimizer] = History()
    if history.task != task:
        history.task, history.steps_before, history.turns = task, history.steps, 0
        history.due = 0
    return history


def spent_gradients() -> set[int]:
    """The ids of the parameters whose gradients are as the last step left them."""
    spent: set[int] = set()
    for optimizer, history in list(histories.items()):
        gradient = _first_gradient(optimizer)
        if (
            history.used
            and gradient is not None
            and history.used[0]() is gradient
            and history.used[1] == gradient._version
        ):
            spent.update(id(each) for group in optimizer.param_groups for each in group["params"])
    return spent


def _first_gradient(optimizer: Optimizer) -> torch.Tensor | None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                return gradient
    return None


Counts = list[tuple[History, int, int]]  # Each optimiser's steps and turns in one task.


def counts() -> Counts:
    return [(h, h.steps - h.steps_before, h.turns) for h in histories.values() if h.task == task]


def count_on(earlier: Counts) -> None:
    """Have this task count on from where another had got to."""
    for history, steps, turns in earlier:
        history.task, history.steps_before, history.turns = task, history.steps - steps, turns


@contextmanager
def counted_apart() -> Iterator[None]:
    """Let the halted task count on from where it was, after the tasks in this block."""
    global task
    halted, earlier = task, counts()
    try:
        yield
    finally:
        task = halted
        count_on(earlier)


def restart_count_on_load(optimizer: Optimizer) -> None:
    """Loading a state is how the user brings optimisers together."""
    history = history_of(optimizer)
    if not history.sees_loads:
        history.sees_loads = True
        with suppress(AttributeError):  # A wrapper, such as accelerate's, may have no hooks.
            optimizer.register_load_state_dict_post_hook(note_load)


def note_load(optimizer: Optimizer) -> None:
    history = history_of(optimizer)
    history.steps, history.steps_before, history.spoiled = 0, 0, False


def is_step(code: CodeType) -> bool:
    return code is _STEP
