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
from nbdist.rank.resume.frames import position

_COUNTERS = {"range", "trange", "count"}
_DRAWERS = {"zip", "enumerate"}

Action = Callable[[FrameType, bool], None]  # It is told if the loop has counted to its end instead.


class _ForLoop(NamedTuple):
    variables: Sequence[str]
    bound_at: int  # The offset of the instruction that sets the last of them.
    counts: bool  # It only counts, so to begin an iteration consumes nothing.
    ends_at: int


@not_compiled
class LoopTop:
    """Watches for a loop's next turn. It holds `sys.settrace` from `arm` until then."""

    def __init__(self) -> None:
        self._places: dict[FrameType, int] = {}
        self._tracers: dict[FrameType, Any] = {}  # A debugger's, which hear all but instructions.
        self._global_tracer: Any = None
        self._entering: tuple[FrameType, _ForLoop] | None = None
        self._action: Action | None = None

    def arm(self, frames: Sequence[FrameType], action: Action) -> None:
        """The loop is the innermost around where one of these frames is now."""
        self.disarm()
        self._action, self._global_tracer = action, sys.gettrace()
        # For these frames to hear of instructions, Python 3.12 needs the tracer set afterwards.
        # Later versions need it set beforehand, if a profiler is.
        sys.settrace(self._global_tracer or _ignore)
        for frame in frames:
            self._places[frame], self._tracers[frame] = position(frame), frame.f_trace
            # By instruction: a line's event can come at the jump, which no `try` or `with` covers.
            frame.f_trace, frame.f_trace_opcodes = self._trace, True
        sys.settrace(self._global_tracer or _ignore)

    def disarm(self) -> None:
        if self._action is not None:
            for frame, tracer in self._tracers.items():
                frame.f_trace, frame.f_trace_opcodes = tracer, False
            sys.settrace(self._global_tracer)
        self._places, self._tracers, self._entering, self._action = {}, {}, None, None

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event != "opcode" and (tracer := self._tracers.get(frame)):
            tracer = tracer(frame, event, argument) or tracer
            for each in self._places:  # A debugger that has stopped takes every frame's tracer.
                if each.f_trace != self._trace:
                    self._tracers[each], each.f_trace = each.f_trace, self._trace
            if frame in self._places:
                self._tracers[frame] = tracer
        if event == "opcode" and self._action is not None and self._has_arrived(frame):
            action, (owner, loop) = self._action, self._entering or (None, None)
            self.disarm()
            action(frame, loop is not None and owner is frame and frame.f_lasti >= loop.ends_at)
        return frame.f_trace

    def _has_arrived(self, frame: FrameType) -> bool:
        offset, place = position(frame), self._places[frame]
        if self._entering is not None and self._entering[0] is frame:
            return offset > self._entering[1].bound_at
        if offset > place:
            return False
        code = _instructions(frame.f_code)
        index = next(i for i, each in enumerate(code) if each.offset >= offset)
        if code[index + 1].offset > place:  # It resumes the generator that took the step.
            return False
        if code[index].opname != "FOR_ITER":
            return True
        loop = _for_loop(code, index)
        if any(isinstance(frame.f_locals.get(n), torch.optim.Optimizer) for n in loop.variables):
            self._places[frame] = offset - 1  # `for optimizer in optimizers` is part of one step.
            return False
        if loop.counts:  # So that `for step in range(step, n)` resumes at the right one.
            self._entering = frame, loop
        return not loop.counts


@not_compiled
def _ignore(*_: Any) -> None:
    return None


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _for_loop(code: list[dis.Instruction], index: int) -> _ForLoop:
    stores = list(takewhile(lambda e: e.opname.startswith(("STORE", "UNPACK")), code[index + 1 :]))
    line = _line(code[index])
    header = takewhile(lambda each: _line(each) >= line, reversed(code[:index]))
    names = {each.argval for each in header if each.opcode in dis.hasname}
    return _ForLoop(
        [n for e in stores for n in (e.argval if type(e.argval) is tuple else [e.argval])],
        (stores or [code[index]])[-1].offset,
        bool(names & _COUNTERS) and not names & _DRAWERS,
        code[index].argval,
    )


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0
