"""Wraps torch's own functions for a while, in a way that makes torch.compile compile nothing."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch


class Wrappers:
    """Functions that stand in for torch's until they are removed. Main thread only."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any, Any]] = []

    def add(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        ours = functools.wraps(original)(_frame_not_compiled(wrap(original)))
        self._replaced.append((owner, name, original, ours))
        setattr(owner, name, ours)
        _tell_the_compiler(original, ours)

    def remove(self) -> None:
        replaced, self._replaced = self._replaced, []
        for owner, name, original, ours in replaced:
            if getattr(owner, name) is ours:  # Else the cell has put its own over it.
                setattr(owner, name, original)
                _tell_the_compiler(ours, original)


def _frame_not_compiled(function: Any) -> Any:
    """Keep the compiler out of a function. Unlike `not_compiled`, what it calls is compiled."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def _tell_the_compiler(old: Any, new: Any) -> None:
    """Have the compiler take our `__call__` for torch's own, and so compile no guard on it."""
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        if getattr(sys.modules.get(name), "unpatched_nn_module_call", None) is old:
            vars(sys.modules[name])["unpatched_nn_module_call"] = new
