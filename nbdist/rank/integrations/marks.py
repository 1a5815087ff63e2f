"""Times forward, backward, the optimiser's step and the user's `record_function` ranges.

The patches are in place only during a traced cell. torch's profiler would cost more than the
target, and a module hook would make `torch.compile` compile again.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from nbdist import probes
from nbdist.frames import is_users
from nbdist.group.torch_internals import not_compiled
from nbdist.protocol.reports import BACKWARD, DATA, FORWARD, OPTIMISER, Mark
from nbdist.rank.integrations.wrapping import Wrappers
from nbdist.rank.tracebacks import escaped

_MAX_NAME = 80
_TORCHS_RANGES = {"Optimizer.step": OPTIMISER, "enumerate(DataLoader)": DATA}


class _Open:
    __slots__ = ("depth", "end", "events", "name", "own", "start")

    def __init__(self, name: str, own: bool, depth: int) -> None:
        self.name, self.own, self.depth = name, own, depth
        self.events: list[Any] = []
        self.start = self.end = perf_counter()


class Marks:
    """One traced cell's newest marks. Only the thread that runs the cell is followed."""

    def __init__(
        self, room: int, event: Callable[[], Any] | None, at_edge: Callable[..., None]
    ) -> None:
        """Keep at most `room` marks. `event` records one on the GPU's current stream.

        `at_edge` is called just inside each end of a mark, with its event if it has one.
        """
        self.count = 0
        self.in_pass = False
        self.thread = get_ident()
        self._event, self._at_edge = event, at_edge
        self._open: dict[int, _Open] = {}
        self._closed: deque[_Open] = deque(maxlen=room)
        self._wrappers = Wrappers()

    def install(self) -> None:
        probes.MARKS.run(self._install)

    def _install(self) -> None:
        for owner, name, wrap in (
            (Module, "__call__", _forward),
            (torch.autograd, "_engine_run_backward", _backward),
            (record_function, "__enter__", _enter),
            (record_function, "__exit__", _exit),
        ):
            self._wrappers.add(owner, name, wrap)
        _current[0] = self

    def remove(self) -> None:
        _current[0] = None
        self._wrappers.remove()

    def open(self, key: int, name: str, own: bool = False) -> None:
        mark = self._open[key] = _Open(name, own, len(self._open))
        if self._event is None:
            self._at_edge()
        elif not torch.cuda.is_current_stream_capturing():
            mark.events.append(self._event())
            self._at_edge(mark.events[0])

    def close(self, key: int) -> None:
        if (mark := self._open.pop(key, None)) is not None:
            if self._event is None:
                self._at_edge()
            mark.end = perf_counter()
            self._closed.append(mark)
            self.count += 1
            if self._event and mark.events and not torch.cuda.is_current_stream_capturing():
                mark.events.append(self._event())
                self._at_edge(mark.events[1])

    def read(self, time_of: Callable[[Any], float], shift: float) -> Iterator[Mark]:
        """Give the marks. On a GPU they are the stream's times, since the host runs ahead of it."""
        for mark in list(self._closed):
            start, end = mark.start, mark.end
            if len(mark.events) == 2 and mark.events[1].query():
                start, end = map(time_of, mark.events)
            yield Mark(mark.name, mark.own, mark.depth, start + shift, end + shift)


_current: list[Marks | None] = [None]
_PASS = 0  # The key of a forward or backward pass. Those inside another are not marked.


@contextmanager
def suspended() -> Iterator[None]:
    """Mark nothing for a while, and leave the patches in, which spares a recompilation."""
    marks, _current[0] = _current[0], None
    try:
        yield
    finally:
        _current[0] = marks


def _forward(original: Any) -> Any:
    # The ledger knows a model's calls by this name.
    def _wrapped_call_impl(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (marks := _current[0]) or marks.in_pass:
            return original(module, *args, **kwargs)
        begun = _begin_pass(marks, FORWARD)
        try:
            return original(module, *args, **kwargs)
        finally:
            _end_pass(begun)

    return _wrapped_call_impl


def _backward(original: Any) -> Any:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (marks := _current[0]) or marks.in_pass:
            return original(*args, **kwargs)
        begun = _begin_pass(marks, BACKWARD)
        try:
            return original(*args, **kwargs)
        finally:
            _end_pass(begun)

    return run_backward


@not_compiled
def _begin_pass(marks: Marks, name: str) -> Marks | None:
    if get_ident() != marks.thread:
        return None
    marks.in_pass = True
    marks.open(_PASS, name)
    return marks


@not_compiled
def _end_pass(marks: Marks | None) -> None:
    if marks is not None:
        marks.in_pass = False
        marks.close(_PASS)


def _enter(original: Any) -> Any:
    def enter(self: Any) -> Any:
        if not is_dynamo_compiling():
            _open_range(self, sys._getframe(1))
        return original(self)

    return enter


def _exit(original: Any) -> Any:
    def leave(self: Any, *exception: Any) -> Any:
        if not is_dynamo_compiling():
            _close_range(self)
        return original(self, *exception)

    return leave


@not_compiled
def _open_range(span: Any, caller: FrameType) -> None:
    if (marks := _current[0]) is None or get_ident() != marks.thread:
        return
    code, name = caller.f_code, str(span.name)
    if code.co_qualname.startswith("ContextDecorator."):  # As in `@record_function("name")`.
        code = getattr(caller.f_locals.get("func"), "__code__", code)
    if is_users(code.co_filename):
        marks.open(id(span), escaped(name[:_MAX_NAME]), own=True)
    elif phase := _TORCHS_RANGES.get(name.partition("#")[0]):
        marks.open(id(span), phase)


@not_compiled
def _close_range(span: Any) -> None:
    if (marks := _current[0]) is not None:
        marks.close(id(span))
