"""Records running frames and suspended generators as plain data, and runs them on from there."""

import builtins
import functools
import inspect
import itertools
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

from nbdist.rank.resume import bytecode, slots
from nbdist.rank.resume.bytecode import Step
from nbdist.rank.resume.slots import Slot, Unresumable

_CALLS = {"PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# What these have done so far is in no frame, as with `list(map(train, rates))`.
_OPAQUE = {
    id(each)
    for owner in (builtins, itertools, list, set, dict, deque, str)
    for each in (functools.reduce, *vars(owner).values())
    if callable(each) and each not in (exec, eval)
}


@dataclass(eq=False)
class Frame:
    """One frame, and what it waits for. Running it uses it up."""

    code: CodeType
    globals: dict[str, Any]
    names: dict[str, Any] | None  # The namespace of code that is no function's.
    slots: list[Any]  # Its locals, and then its value stack.
    offset: int  # Of the instruction at which it goes on,
    call: int | None = None  # after the call that is here has returned.
    callee: "Frame | None" = None  # With none, that call gives None.

    def chain(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.callee

    def drop(self, name: str) -> bool:
        """Set a local to None if the function has no more use for it, and say whether it has."""
        if bytecode.may_read(self.code, self.offset, name):
            return False
        slot = self.code.co_varnames.index(name)
        was, self.slots[slot] = self.slots[slot], None
        return was is not None

    def variables(self) -> dict[str, Any]:
        """Give its locals by name, and what its loops and blocks hold, to say where a value is."""
        code = self.code
        names = [*dict.fromkeys((*code.co_varnames, *code.co_cellvars)), *code.co_freevars]
        found = dict(zip(names, self.slots, strict=False))
        owner = code.co_name.replace("<module>", "the cell")
        held = enumerate(self.slots[len(names) :], 1)
        return found | {f"<loop or block {number} of {owner}>": each for number, each in held}


def capture(frames: Sequence[FrameType], traced: bool) -> tuple[Frame | None, dict[Any, Frame]]:
    """Record a stack, which comes innermost first. Give its outermost frame.

    The innermost is about to run an instruction if it is `traced`, and else makes a call. A
    generator that runs in it is given apart, with its own frames: its loop asks it again.
    """
    running: dict[Any, Frame] = {}
    inner: Frame | None = None
    for live in (each for each in frames if each.f_code.co_filename != __file__):
        code, step = _place(live)
        if code.co_flags & _ASYNC:
            raise _unresumable(live, "is `async`", "Train in an ordinary function")
        if inner is None and traced:
            assert live.f_lasti == position(live)  # In a prologue the stack is not as that says.
            inner = _record(live, step.depth, step.start)
        elif inner is not None and inner.code.co_flags & inspect.CO_GENERATOR:
            outer = _asking_again(live, step)
            running[_asked(outer, step, live)], inner = inner, outer
        else:
            inner = _calling(live, step, inner)
    return inner, running


def of_generator(generator: Any) -> tuple[Frame, bool]:
    """Record a generator that is not running. Also say whether it stands at a `yield`."""
    live, supply = generator.gi_frame, _supply_of(generator.gi_code)
    if supply is not None and not generator.gi_suspended:
        return supply.frame, False
    code, step = _place(live)
    steps = bytecode.steps_of(code)
    if not generator.gi_suspended:
        first = next(each for each in steps if each.name == "RESUME")
        return _record(live, first.depth, first.start), False
    step = [s for s in steps if s.name == "YIELD_VALUE" and s.start <= step.start][-1]
    frame = _record(live, step.depth - 1, step.start)
    frame.slots.append(None)
    return frame, True


def runnable(frame: Frame) -> CodeType:
    """Give code that goes on from this frame. Its values are read only when that runs."""
    filled = [each is not Slot.EMPTY for each in frame.slots]
    call = None if frame.call is None else _step_at(frame.code, frame.call)
    return bytecode.beginning_at(frame.code, frame.offset, filled, _Supply(frame), call)


def run(frame: Frame) -> Any:
    """Go on with a frame, and give its result. A generator's gives a generator, yet to begin."""
    code = runnable(frame)
    if frame.names is not None:
        return eval(code, frame.globals, frame.names)
    closure = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, frame.globals, closure=closure)(*[None] * code.co_argcount)


def position(frame: FrameType) -> int:
    """Give a frame's `f_lasti`, which for a call that was resumed is where that call is."""
    supply = _supply_of(frame.f_code)
    if supply is None or frame.f_lasti >= (shift := _shift(frame.f_code, supply)):
        return frame.f_lasti
    return shift + (supply.frame.call or supply.frame.offset)


class _Supply:
    """Hands a frame's values to its prologue, and then makes its call."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self._values: deque[Any] | None = None

    def __neg__(self) -> Any:
        frame = self.frame
        if self._values is None:  # From here on, nothing of ours keeps them alive.
            self._values = deque(each for each in frame.slots if each is not Slot.EMPTY)
            frame.slots = []
        if self._values:
            return self._values.popleft()
        callee, frame.callee = frame.callee, None
        if callee is None:
            return None
        if callee.code.co_name != "__init__":
            return run(callee)
        made = callee.slots[0]
        run(callee)  # Its caller called a class.
        return made.cell_contents if type(made) is CellType else made


def _supply_of(code: CodeType) -> _Supply | None:
    return next((each for each in code.co_consts[-1:] if type(each) is _Supply), None)


def _shift(code: CodeType, supply: _Supply) -> int:
    return len(code.co_code) - len(supply.frame.code.co_code)


def _place(live: FrameType) -> tuple[CodeType, Step]:
    """Give the code that a frame had before it was resumed, and its instruction there."""
    code, offset = live.f_code, position(live)
    if (supply := _supply_of(code)) is not None:
        code, offset = supply.frame.code, offset - _shift(code, supply)
    return code, _step_at(code, offset)


def _step_at(code: CodeType, offset: int) -> Step:
    return next(each for each in bytecode.steps_of(code) if each.end > offset)


def _record(live: FrameType, depth: int, offset: int) -> Frame:
    code, names = _place(live)[0], None
    if not code.co_flags & inspect.CO_OPTIMIZED:  # In a comprehension, `f_locals` is a copy.
        names = live.f_globals if code.co_varnames else live.f_locals
    values = slots.read(live, bytecode.count_locals(code) + depth)
    return Frame(code, live.f_globals, names, values, offset)


def _calling(live: FrameType, step: Step, callee: Frame | None) -> Frame:
    code = _place(live)[0]
    if step.name not in _CALLS:
        raise _unresumable(live, "trains in an operator or an import", "Call a function there")
    last = _step_at(code, step.end) if step.name == "PRECALL" else step
    depth = _step_at(code, last.end).depth - 1
    function = bytecode.count_locals(code) + depth
    if slots.addresses(live, function, 1 + (sys.version_info < (3, 13))) & _OPAQUE and (
        live.f_lasti == position(live)
    ):
        raise _through_a_builtin(live)
    frame = _record(live, depth, last.end)
    frame.call, frame.callee = last.start, callee
    return frame


def _asking_again(live: FrameType, step: Step) -> Frame:
    """Record a frame that waits for a generator's next item, as if it had yet to ask."""
    if step.name == "FOR_ITER":
        return _record(live, step.depth, step.start)
    if step.name != "SEND":
        raise _through_a_builtin(live)
    frame = _record(live, step.depth - 1, step.start)
    frame.slots.append(None)
    return frame


def _asked(frame: Frame, step: Step, live: FrameType) -> Any:
    values = frame.slots[: -1 if step.name == "SEND" else None]
    iterator = next(each for each in reversed(values) if each is not Slot.EMPTY)
    if type(iterator) is enumerate:
        iterator = iterator.__reduce__()[1][0]
    if type(iterator) is not GeneratorType:
        raise _through_a_builtin(live)
    return iterator


def _through_a_builtin(live: FrameType) -> Unresumable:
    remedy = "Write it as a `for` loop or a list comprehension"
    return _unresumable(live, "trains inside a built-in function, such as `map` or `sum`", remedy)


def _unresumable(live: FrameType, what: str, remedy: str) -> Unresumable:
    where = f"line {live.f_lineno} of {live.f_code.co_name.replace('<module>', 'the cell')}"
    return Unresumable(f"{where} {what}. {remedy}")
