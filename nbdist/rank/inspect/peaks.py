"""Measures the most memory that a rank held during its last cell.

torch's GPU allocator and Linux each keep a high-water mark, so a cell pays for two readings and
nothing between them. The marks have to be reset, which is hidden from the user's own readings.
"""

import os
import re
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from nbdist import probes
from nbdist.group import cuda_internals
from nbdist.protocol.summaries import Peak

_HIGH_WATER = re.compile(rb"VmHWM:\s*(\d+)")


class Peaks:
    """Keeps the last cell's peak. A halted cell stays the last, and visits do not add to it."""

    def __init__(self, device: torch.device, gpu_may_block: Callable[[], bool]) -> None:
        self._peak: Peak | None = None
        self._process = _ProcessMark()
        self._gpu = _GpuMark(device) if device.type == "cuda" and probes.PEAKS.holds() else None
        self._gpu_may_block = gpu_may_block
        self._counting = False

    @contextmanager
    def cell(self, number: int) -> Iterator[None]:
        if self._peak is not None and self._peak.halted:
            yield
            return
        self._restart(Peak(number, 0, 0))
        try:
            yield
        finally:
            self._collect(halted=False)

    @contextmanager
    def halted(self) -> Iterator[None]:
        self._collect(halted=True)
        try:
            yield
        finally:
            if self._peak is not None:
                self._restart(self._peak._replace(halted=False))

    def last(self) -> Peak | None:
        if self._counting:  # A script can end with its stack left standing.
            self._collect(halted=False)
        return self._peak

    def read_gpu(self) -> tuple[int, int] | None:
        """Give the bytes allocated now and the most since the last reading, if they can be read."""
        if self._gpu is None or self._gpu_may_block():
            return None
        try:
            now, most = self._gpu.take()
        except RuntimeError:  # An allocator of the user's own keeps no statistics.
            return None
        if self._counting and self._peak is not None and self._peak.gpu is not None:
            self._peak = self._peak._replace(gpu=max(self._peak.gpu, most))
        return now, most

    def _restart(self, peak: Peak) -> None:
        self._counting = False
        self._process.restart(peak.process or 0)
        self._peak = peak if self.read_gpu() else peak._replace(gpu=None)
        self._counting = True

    def _collect(self, halted: bool) -> None:
        is_read, mark = self.read_gpu(), self._process.read()
        self._counting = False
        if (peak := self._peak) is not None:
            process = None if mark is None or peak.process is None else max(mark, peak.process)
            self._peak = Peak(peak.cell, process, peak.gpu if is_read else None, halted)


class _ProcessMark:
    """The process's highest resident size. `resource.getrusage` still gives that of its life."""

    def __init__(self) -> None:
        self._earlier = 0  # The highest before the last reset.
        self._stale = 0  # A mark that could not be reset says nothing until it rises.
        original, pid = resource.getrusage, os.getpid()

        def getrusage(who: int, /) -> resource.struct_rusage:
            usage, earlier = original(who), self._earlier // 1024
            if who == resource.RUSAGE_CHILDREN or os.getpid() != pid or usage.ru_maxrss > earlier:
                return usage
            return resource.struct_rusage((*usage[:2], earlier, *usage[3:]))

        getrusage.__module__, getrusage.__qualname__ = "resource", "getrusage"  # For pickle.
        resource.getrusage = getrusage

    def restart(self, harmless: int) -> None:
        """Reset the mark, unless it is no higher than `harmless`."""
        self._stale = 0
        if (mark := self.read() or 0) > harmless:
            self._earlier = max(self._earlier, mark)
            try:
                Path("/proc/self/clear_refs").write_bytes(b"5")
            except OSError:
                self._stale = mark

    def read(self) -> int | None:
        with suppress(OSError):  # The cell may have used every descriptor.
            found = _HIGH_WATER.search(Path("/proc/self/status").read_bytes())
            if found and (mark := int(found[1]) * 1024) > self._stale:
                return mark
        return None


class _GpuMark:
    """The allocator's peaks, shared so that neither we nor the user see the other's resets."""

    def __init__(self, device: torch.device) -> None:
        self._users: dict[str, Any] = {}  # The statistics as the user would have seen them last.
        self._ours = 0  # The most before the user's last reset.
        self._read, self._reset = cuda_internals.share_peaks(
            device, lambda statistics: _raise_peaks(statistics, self._users), self._users_reset
        )

    def take(self) -> tuple[int, int]:
        statistics = self._read()
        allocated = statistics["allocated_bytes"]["all"]
        found = allocated["current"], max(allocated["peak"], self._ours)
        _raise_peaks(statistics, self._users)
        self._users, self._ours = statistics, 0
        self._reset()
        return found

    def _users_reset(self) -> None:
        self._ours = max(self._ours, self._read()["allocated_bytes"]["all"]["peak"])
        self._users = {}


def _raise_peaks(statistics: dict[str, Any], earlier: dict[str, Any]) -> None:
    """Raise each peak among the allocator's nested statistics to its `earlier` value."""
    for name, value in earlier.items():
        if type(value) is dict and (own := statistics.get(name)) is not None:
            if "peak" not in value:
                _raise_peaks(own, value)
            elif value["peak"] > own["peak"]:
                own["peak"] = value["peak"]
