"""A cell's calls for the timeline. The ledger always keeps times; --trace adds the rest."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from nbdist.rank.inspect.memory_log import MemoryLog, Reader
from nbdist.rank.integrations import marks
from nbdist.rank.integrations.marks import Marks

TRACED_HISTORY = 250_000
_TRACED_BY_ALL_RANKS = 1_000_000  # The notebook has to hold them all at once.
_MARKS_OF_ALL_RANKS = 200_000
_READINGS_OF_ALL_RANKS, _FEWEST_READINGS = 100_000, 1000
_MAX_VALUES = 32
_MAX_CALLS_WITH_VALUES = 200
_CLOCK_SAMPLES = 5


class Tracer:
    """Keeps the recording that the timeline shows. Any thread may ask for its `trace`."""

    def __init__(self, world: World, gpu_memory: Reader) -> None:
        self._world = world
        self._gpu_memory = gpu_memory if world.device.type == "cuda" else None
        self._latest = self._running = _Recording(world, detailed=False)
        self._halted: _Recording | None = None

    @contextmanager
    def cell(self, detailed: bool) -> Iterator[None]:
        """Record a cell. A visit takes the job's place on the timeline only if it is detailed."""
        if self._halted is not None and not detailed:
            self._latest = self._halted
            yield
            return
        recording = self._latest = self._running = _Recording(self._world, detailed)
        recording.begin(self._gpu_memory)
        try:
            yield
        finally:
            recording.end()
            self._latest = recording

    @contextmanager
    def halted(self) -> Iterator[None]:
        """Keep what visits do out of the halted cell's recording."""
        self._halted = self._running
        with self._halted.suspended():
            yield
        self._running, self._halted = self._halted, None

    def trace(self, coordinator_time: Callable[[], float]) -> Trace:
        return self._latest.trace(_clock_shift(coordinator_time))


class _Recording:
    """One cell's calls, and if it is `detailed` their values, its phases and its memory."""

    def __init__(self, world: World, detailed: bool) -> None:
        self._world, self._detailed = world, detailed
        traced = min(TRACED_HISTORY, max(HISTORY, _TRACED_BY_ALL_RANKS // world.size))
        self._records: deque[Record] = deque(maxlen=traced if detailed else HISTORY)
        self._start = self._end = 0.0
        self._first_call = self._last_call = 0
        self._origin: Any = None
        self._marks: Marks | None = None
        self._memory: MemoryLog | None = None

    def begin(self, gpu_memory: Reader | None) -> None:
        world = self._world
        if self._detailed:
            on_gpu = world.device.type == "cuda"
            readings = max(_FEWEST_READINGS, _READINGS_OF_ALL_RANKS // world.size)
            self._memory = MemoryLog(readings, gpu_memory)
            room = _MARKS_OF_ALL_RANKS // world.size
            self._marks = Marks(room, _event if on_gpu else None, self._memory.sample)
            self._marks.install()
            if on_gpu:
                self._origin = _event()
                self._origin.synchronize()
        self._start = time.perf_counter()  # The first step counts from here, so we set up before.
        self._attach()

    def end(self) -> None:
        self._detach()
        if self._marks is not None:
            self._marks.remove()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self._detach()
        with marks.suspended():
            yield
        self._attach()

    def trace(self, shift: float) -> Trace:
        ledger = self._world.ledger
        ledger.sweep()
        end, last_call = self._end, self._last_call
        if ledger.history is self._records:
            end, last_call = time.perf_counter(), ledger.calls
        records = list(self._records)
        site = cache(site_of)  # One object for each line, which pickle then writes once.
        spans = [
            self._span(r, site(r.code, r.line) if r.code else None, end, shift) for r in records
        ]
        groups = {record.log.name: record.log.ranks for record in records}
        full = len(spans) == self._records.maxlen
        dropped = last_call - self._first_call - len(spans) if full else 0
        read = list(self._marks.read(self._time_of, shift)) if self._marks else []
        lost = max(0, self._marks.count - len(read)) if self._marks else 0
        rank, start = self._world.rank, self._start + shift
        memory = list(self._memory.read(self._time_of, shift)) if self._memory else []
        kind = self._memory.kind if self._memory else ""
        return Trace(rank, start, end + shift, spans, groups, dropped, read, lost, memory, kind)

    def _attach(self) -> None:
        ledger = self._world.ledger
        self._first_call += ledger.calls - self._last_call  # Those between were not its own.
        ledger.history = self._records
        self._world.tracer = self._detail if self._detailed else None
        if self._memory is not None:
            self._memory.start()

    def _detach(self) -> None:
        ledger = self._world.ledger
        if self._memory is not None:
            self._memory.stop()
        self._end, self._last_call = time.perf_counter(), ledger.calls
        ledger.earlier, ledger.history = self._records, deque(maxlen=HISTORY)
        self._world.tracer = None

    def _time_of(self, event: Any) -> float:
        return self._start + self._origin.elapsed_time(event) / 1000

    def _detail(self, call: Call) -> "_Detail | None":
        early = self._world.ledger.calls - self._first_call <= _MAX_CALLS_WITH_VALUES
        with_values = early and not current_label.get()  # A labelled call moves only bytes.
        with_values = with_values and (_is_small(call.inputs) or _is_small(call.outputs))
        detail = _Detail(call, with_values) if with_values or call.on_gpu else None
        if self._memory is not None and (call.on_gpu or self._origin is None):
            self._memory.sample(*(detail.events if detail else ()))
        return detail

    def _span(self, record: Record, site: Site | None, until: float, shift: float) -> Span:
        start, end, detail = record.start, record.end, record.detail
        blocked = None
        if record.waited_from is not None:
            blocked = record.waited_from, record.waited_until or end or until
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
    """Give the shift from perf_counter to the coordinator's clock, by the quickest round trip."""
    samples = []
    for _ in range(_CLOCK_SAMPLES):
        sent = time.perf_counter()
        theirs = coordinator_time()
        back = time.perf_counter()
        samples.append((back - sent, theirs - (sent + back) / 2))
    return min(samples)[1]
