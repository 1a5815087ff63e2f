"""Runs an action when a training loop next begins an iteration.

By then its scheduler, counters and averages have followed the optimiser, and the next batch has
not been drawn. The loop is found by tracing the stack until a frame jumps back over its place.
That needs no source, costs nothing before it is asked for, and is invisible to torch.compile,
which would recompile for a module hook.
"""

import dis
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from nbdist.group.torch_internals import not_compiled

_COUNTERS = {"range", "trange", "count"}
_DRAWERS = {"zip", "enumerate"}


class _ForLoop(NamedTuple):
    variables: Sequence[str]
    bound_at: int  # The offset of the instruction that sets the last of them.
    counts: bool  # It only counts, so to begin an iteration consumes nothing.


@not_compiled
class LoopTop:
    """The main thread's. It takes `sys.settrace` from `arm` until the action, or `disarm`."""

    def __init__(self) -> None:
        self._places: dict[FrameType, int] = {}
        self._tracers: dict[FrameType, Any] = {}  # A debugger's, to be put back.
        self._global_tracer: Any = None
        self._entering: tuple[FrameType, int] | None = None
        self._action: Callable[[FrameType], None] | None = None

    def arm(self, frames: Sequence[FrameType], action: Callable[[FrameType], None]) -> None:
        """The loop is the innermost around where one of these frames is now."""
        entering = self._entering
        self.disarm()
        self._action, self._global_tracer, self._entering = action, sys.gettrace(), entering
        for frame in frames:
            self._places[frame], self._tracers[frame] = frame.f_lasti, frame.f_trace
            frame.f_trace = self._trace
        sys.settrace(_ignore)

    def disarm(self) -> None:
        if self._action is not None:
            for frame, tracer in self._tracers.items():
                frame.f_trace, frame.f_trace_opcodes = tracer, False
            sys.settrace(self._global_tracer)
        self._places, self._tracers, self._entering, self._action = {}, {}, None, None

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if event in ("line", "opcode") and self._action is not None and self._has_arrived(frame):
            action = self._action
            self.disarm()
            action(frame)
        return frame.f_trace

    def _has_arrived(self, frame: FrameType) -> bool:
        offset = _jumps(frame.f_code).get(frame.f_lasti, frame.f_lasti)
        if self._entering is not None and self._entering[0] is frame:
            return offset > self._entering[1] or offset != frame.f_lasti
        if offset > self._places[frame]:
            return False
        loop = _for_loop(frame.f_code, offset)
        if loop is None:
            return True
        if any(isinstance(frame.f_locals.get(n), torch.optim.Optimizer) for n in loop.variables):
            self._places[frame] = offset - 1  # `for optimizer in optimizers` is part of one step.
            return False
        if loop.counts:  # So that `for step in range(step, n)` resumes at the right one.
            self._entering, frame.f_trace_opcodes = (frame, loop.bound_at), True
            sys.settrace(_ignore)  # Python 3.12 looks for that flag only here.
        return not loop.counts


@not_compiled
def _ignore(*_: Any) -> None:
    return None


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@lru_cache(maxsize=64)
def _jumps(code: CodeType) -> dict[int, int]:
    """From Python 3.13 a loop on one line is traced at its jump, and not where that lands."""
    jumps = (each for each in _instructions(code) if each.opname == "JUMP_BACKWARD")
    return {each.offset: each.argval for each in jumps} if sys.version_info >= (3, 13) else {}


def _for_loop(code: CodeType, offset: int) -> _ForLoop | None:
    real = [each for each in _instructions(code) if each.opname != "EXTENDED_ARG"]
    index = next(i for i, each in enumerate(real) if each.offset >= offset)
    if real[index].opname != "FOR_ITER":
        return None
    stores = list(takewhile(lambda e: e.opname.startswith(("STORE", "UNPACK")), real[index + 1 :]))
    line = _line(real[index])
    header = takewhile(lambda each: _line(each) >= line, reversed(real[:index]))
    names = {each.argval for each in header if each.opcode in dis.hasname}
    return _ForLoop(
        [n for e in stores for n in (e.argval if type(e.argval) is tuple else [e.argval])],
        (stores or [real[index]])[-1].offset,
        bool(names & _COUNTERS) and not names & _DRAWERS,
    )


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0
