"""Follows a rank's memory through a traced cell, for the timeline's lane.

It is read at the edges of marks and at calls. A GPU's allocator also says how high it went between
two readings. Nothing counts CPU tensors, so there it is the C heap that is read, by a timer too.
"""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import psutil
import torch

from nbdist.group.transports.base import TransportThread
from nbdist.protocol.reports import MemorySample

Reader = Callable[[], tuple[int, int] | None]  # Gives the bytes now, and the most since its last.

_FREE_READINGS = 40  # About five steps are read at every edge, however quick they are.
_CPU_SHARE, _GPU_SHARE = 0.0025, 0.02  # Of the time, for later ones. A GPU's host has more spare.
_SAVED_SECONDS = 2.0  # For how long an unused share can be saved up.
_TIMER_SECONDS = 0.01
_RESTING_SECONDS = 0.1  # The timer's, while edges come quickly: each waking takes the GIL.
_TRIAL_BYTES = 2**22


class MemoryLog:
    """One cell's readings. Any thread may `sample`."""

    def __init__(self, room: int, gpu: Reader | None) -> None:
        """Keep at most `room` readings, of the `gpu` or else of this process."""
        self.kind, self._read = ("GPU memory", gpu) if gpu else _host_reader()
        self._on_gpu, self._room = gpu is not None, room // 2 * 2
        self._samples: list[tuple[float, Any, int, int]] = []
        self._due = 0.0
        self._edges = 0
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._timer: TransportThread | None = None

    def start(self) -> None:
        self._stopped.clear()
        self._read()  # What came before is not this cell's.
        self._take(None)
        if not self._on_gpu:
            self._timer = TransportThread(self._keep_sampling, "nbdist-memory")
            with suppress(RuntimeError):  # There is no room for a thread.
                self._timer.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._timer is not None and self._timer.is_alive():
            self._timer.join()
        self._take(None)

    def sample(self, event: Any = None) -> None:
        """Take a reading if there is time for one. On a GPU, `event` places it on the stream."""
        self._edges += 1
        if (now := time.perf_counter()) < self._due or self._stopped.is_set():
            return
        cost = self._take(event)
        if len(self._samples) > _FREE_READINGS:
            share = _GPU_SHARE if self._on_gpu else _CPU_SHARE
            self._due = max(self._due or now, now - _SAVED_SECONDS) + cost / share

    def read(self, time_of: Callable[[Any], float], shift: float) -> Iterator[MemorySample]:
        latest = 0.0
        for moment, event, held, most in list(self._samples):
            latest = max(latest, time_of(event) if event is not None and event.query() else moment)
            yield MemorySample(latest + shift, held, most)

    def _take(self, event: Any) -> float:
        """Take a reading, and give the seconds that it cost."""
        began = time.thread_time()
        if self._lock.acquire(blocking=False):  # In a forked child it may be held for ever.
            try:
                if reading := self._read():
                    self._samples.append((time.perf_counter(), event, *reading))
                if len(self._samples) >= self._room:  # Join neighbours, and keep their peaks.
                    pairs = zip(self._samples[1::2], self._samples[2::2], strict=False)
                    joined = [(*b[:3], max(a[3], b[3])) for a, b in pairs]
                    self._samples = [self._samples[0], *joined, self._samples[-1]]
            finally:
                self._lock.release()
        return time.thread_time() - began

    def _keep_sampling(self) -> None:
        seconds, edges = _TIMER_SECONDS, self._edges
        while not self._stopped.wait(seconds):
            is_busy, edges = self._edges - edges > 2 * seconds / _TIMER_SECONDS, self._edges
            affordable = min(self._take(None) / _CPU_SHARE, _SAVED_SECONDS)
            seconds = max(_RESTING_SECONDS if is_busy else _TIMER_SECONDS, affordable)


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo2`. We read the bytes in use, mapped alone and in the arenas."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


@cache
def _host_reader() -> tuple[str, Reader]:
    """Read the heap if torch's tensors are in it, or else the resident size, which lags."""
    process = psutil.Process()

    def resident() -> tuple[int, int] | None:
        try:
            return (size := process.memory_info().rss), size
        except (OSError, psutil.Error):
            return None

    def heap() -> tuple[int, int]:
        found = statistics()
        return (size := found.mapped + found.used), size

    with suppress(AttributeError, RuntimeError):  # An older C library; no memory left.
        statistics = ctypes.PyDLL(None).mallinfo2
        statistics.restype = _HeapStatistics
        before = heap()[0]
        trial = torch.UntypedStorage(_TRIAL_BYTES, device="cpu")
        if heap()[0] - before > trial.nbytes() // 2:
            return "heap memory", heap
    return "resident memory", resident
