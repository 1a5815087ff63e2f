"""A cell's calls for the timeline. The ledger always keeps times; --trace adds the rest."""

import time
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nbdist.frames import site_of
from nbdist.group.calls import Call
from nbdist.group.ledger import HISTORY, current_label
from nbdist.group.records import Record
from nbdist.group.world import World
from nbdist.protocol.reports import Site, Span, Trace
from nbdist.rank.integrations.marks import Marks

TRACED_HISTORY = 250_000
_TRACED_BY_ALL_RANKS = 1_000_000  # The notebook has to hold them all at once.
_MARKS_OF_ALL_RANKS = 200_000
_MAX_VALUES = 32
_MAX_CALLS_WITH_VALUES = 200
_CLOCK_SAMPLES = 5


class Tracer:
    """Collects the last cell's calls. The main thread begins, ends and reads a trace."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._start = self._end = 0.0
        self._first_call = self._last_call = self._room = 0
        self._origin: Any = None
        self._records: list[Record] = []
        self._marks: Marks | None = None

    def begin(self, detailed: bool) -> None:
        if self._marks is not None:  # A cell may begin inside another.
            self._marks.remove()
        ledger = self._world.ledger
        traced = min(TRACED_HISTORY, max(HISTORY, _TRACED_BY_ALL_RANKS // self._world.size))
        self._room = traced if detailed else HISTORY
        ledger.history = deque(maxlen=self._room)
        self._first_call, self._origin = ledger.calls, None
        if detailed and self._world.device.type == "cuda":
            self._origin = _event()
            self._origin.synchronize()
        self._world.tracer = self._detail if detailed else None
        self._start, self._marks = time.perf_counter(), None
        if detailed:
            self._marks = Marks(_MARKS_OF_ALL_RANKS // self._world.size, self._origin and _event)
            self._marks.install()

    def end(self) -> None:
        self._end = time.perf_counter()
        self._world.tracer = None
        if self._marks is not None:
            self._marks.remove()
        self._records = list(self._world.ledger.history)
        self._last_call = self._world.ledger.calls

    def trace(self, coordinator_time: Callable[[], float]) -> Trace:
        shift = _clock_shift(coordinator_time)
        self._world.ledger.sweep()
        site = cache(site_of)  # One object for each line, which pickle then writes once.
        spans = [
            self._span(record, site(record.code, record.line) if record.code else None, shift)
            for record in self._records
        ]
        groups = {record.log.name: record.log.ranks for record in self._records}
        dropped = self._last_call - self._first_call - len(spans)
        start, end = self._start + shift, self._end + shift
        full = len(spans) == self._room
        marks = list(self._marks.read(self._time_of, shift)) if self._marks else []
        lost = self._marks.count - len(marks) if self._marks else 0
        return Trace(self._world.rank, start, end, spans, groups, dropped * full, marks, lost)

    def _time_of(self, event: Any) -> float:
        return self._start + self._origin.elapsed_time(event) / 1000

    def _detail(self, call: Call) -> "_Detail | None":
        early = self._world.ledger.calls - self._first_call <= _MAX_CALLS_WITH_VALUES
        with_values = early and not current_label.get()  # A labelled call moves only bytes.
        with_values = with_values and (_is_small(call.inputs) or _is_small(call.outputs))
        return _Detail(call, with_values) if with_values or call.on_gpu else None

    def _span(self, record: Record, site: Site | None, shift: float) -> Span:
        start, end, detail = record.start, record.end, record.detail
        blocked = None
        if record.waited_from is not None:
            blocked = record.waited_from, record.waited_until or end or self._end
        if detail is not None and len(detail.events) == 2 and detail.events[1].query():
            start, end = map(self._time_of, detail.events)
            blocked = (start, end) if record.waited_from == record.start else blocked
        return Span(
            record.log.name,
            record.seq,
            record.signature,
            site,
            record.nbytes,
            start + shift,
            None if end is None else end + shift,
            blocked and (blocked[0] + shift, blocked[1] + shift),
            record.peer,
            record.tag,
            _text(detail.before) if detail else None,
            _text(detail.after) if detail else None,
            record.by_model(),
        )


class _Detail:
    """Copies and events only: reading them would synchronise, so that waits for the timeline."""

    def __init__(self, call: Call, with_values: bool) -> None:
        self._completed = False
        self.before = _snapshot(call.inputs) if with_values else []
        self.after: list[Tensor] = []
        self._outputs = call.outputs if with_values and _is_small(call.outputs) else []
        self.events = [_event()] if call.on_gpu else []

    def completed(self, call: Call) -> None:
        if not self._completed:
            self._completed = True
            self.after, self._outputs = _snapshot(self._outputs), []
            if self.events:
                self.events.append(_event())


def _event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _is_small(tensors: list[Tensor]) -> bool:
    return 0 < sum(map(Tensor.numel, tensors)) <= _MAX_VALUES and not any(
        t.is_sparse for t in tensors
    )


def _snapshot(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors] if _is_small(tensors) else []


def _text(tensors: list[Tensor]) -> str | None:
    def show(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(show, value))}]"
        return f"{value:.4g}" if isinstance(value, float | complex) else str(value)

    return " ".join(show(tensor.tolist()) for tensor in tensors) or None


def _clock_shift(coordinator_time: Callable[[], float]) -> float:
    """From this process's perf_counter to the coordinator's clock, by the quickest round trip."""
    samples = []
    for _ in range(_CLOCK_SAMPLES):
        sent = time.perf_counter()
        theirs = coordinator_time()
        back = time.perf_counter()
        samples.append((back - sent, theirs - (sent + back) / 2))
    return min(samples)[1]
