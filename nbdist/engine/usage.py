"""A rank's use of memory and of its GPU."""

import time
from contextlib import suppress

import psutil
import torch

from nbdist.protocol.reports import Usage

_REFRESH_SECONDS = 0.4


class Gauge:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = psutil.Process()
        self.pid = self._process.pid
        self._read_at = 0.0
        self._levels: tuple[int, int | None, int | None] = 0, None, None

    def read(self, calls: int, bytes_moved: int, refresh: bool) -> Usage:
        if refresh and time.monotonic() - self._read_at > _REFRESH_SECONDS:
            self._read_at = time.monotonic()
            gpu_memory = utilization = None
            if self._device.type == "cuda":
                # Utilisation needs NVML's bindings, and a failed GPU answers nothing.
                with suppress(Exception):
                    gpu_memory = torch.cuda.memory_allocated(self._device)
                    utilization = torch.cuda.utilization(self._device)
            self._levels = self._process.memory_info().rss, gpu_memory, utilization
        return Usage(calls, bytes_moved, *self._levels)
