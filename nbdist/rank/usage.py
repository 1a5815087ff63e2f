"""A rank's use of memory and of its GPU."""

import ctypes
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import torch

from nbdist import probes
from nbdist.group import cuda_internals
from nbdist.group.transports.base import TransportThread
from nbdist.protocol.reports import Usage

_REFRESH_SECONDS = 0.4


class Gauge:
    """The latest readings. The link takes them, but for the one that needs the main thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = psutil.Process()
        self.pid = self._process.pid
        self._read_at = 0.0
        self._memory = 0
        self._utilization: int | None = None
        self._allocator = None
        self._utilization_wanted = threading.Event()
        if device.type == "cuda":
            self._allocator = _AllocatorReading(device) if probes.GPU_MEMORY.holds() else None
            TransportThread(self._read_utilization, "nbdist-nvml").start()

    def refresh(self, on_main: bool, gpu_may_be_stuck: bool) -> None:
        due = not on_main and time.monotonic() - self._read_at > _REFRESH_SECONDS
        if self._allocator is not None and not gpu_may_be_stuck:
            if on_main:
                self._allocator.take()
            elif due:
                self._allocator.request()
        if due:
            self._read_at = time.monotonic()
            with suppress(OSError, psutil.Error):  # The cell may have used every descriptor.
                self._memory = self._process.memory_info().rss
            self._utilization_wanted.set()

    def _read_utilization(self) -> None:
        """Read the GPU's load, on a thread of its own, since NVML can take seconds."""
        while self._utilization_wanted.wait():
            self._utilization_wanted.clear()
            try:
                self._utilization = torch.cuda.utilization(self._device)
            except ImportError:  # It needs NVML's bindings.
                return
            except Exception:
                self._utilization = None

    def read(self, calls: int, bytes_moved: int) -> Usage:
        gpu_memory = self._allocator.allocated() if self._allocator else None
        return Usage(calls, bytes_moved, self._memory, gpu_memory, self._utilization)


class _AllocatorReading:
    """torch's count of GPU memory, read on the main thread between two of its bytecodes.

    Reading it holds the GIL while it waits for the allocator, which `empty_cache` and a retry near
    the limit keep locked until every kernel ends. From another thread it could stop the process.
    """

    def __init__(self, device: torch.device) -> None:
        self._latest: deque[dict[str, Any]] = deque(maxlen=1)
        self._fresh: dict[str, Any] | None = None
        self._requested = False
        # No Python frame, in which an interrupt would be lost or a debugger would stop.
        readings = iter(cuda_internals.memory_statistics(device), None)
        self.take = partial(next, map(bool, map(self._latest.append, readings)))
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self.take)

    def request(self) -> None:
        if not self._requested:
            self._requested = ctypes.pythonapi.Py_AddPendingCall(self._callback, None) == 0

    def allocated(self) -> int | None:
        if self._latest:
            self._fresh, self._requested = self._latest.pop(), False
        return self._fresh["allocated_bytes"]["all"]["current"] if self._fresh else None
