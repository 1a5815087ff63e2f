"""Takes what `nbdist.log` is given, at almost no cost to the thread that trains."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from nbdist.protocol.metrics import MAX_KEYS, Logged

_EMPTY = 0x7FF4_6E62_6469_7374  # A signalling NaN, which no arithmetic gives.
_MAX_WAITING = 5_000
_CELLS_AT_ONCE = 256
_GPU_SECONDS, _GPU_POLL_SECONDS = 0.2, 0.001


class _Cell(NamedTuple):
    """One number's pinned memory. It shows by itself when the GPU has filled it."""

    tensor: torch.Tensor
    bits: np.ndarray


class MetricsLog:
    """Holds logged points until they are sent. Any thread may `add`; `take` never calls CUDA."""

    def __init__(self, flush: Callable[[], None]) -> None:
        """Begin empty. `flush` has the points taken at once, when too many wait."""
        self._flush = flush
        self.step = 0  # That of a call which gives none.
        self.seen: set[str] = set()  # The keys that this step has had.
        self._keys: set[str] = set()
        self._points: deque[tuple[str, int, float, Any]] = deque()
        self._on_gpu: list[tuple[str, int, float, Any]] = []
        self._free: deque[_Cell] = deque()

    def add(self, step: int | None, values: dict[str, Any]) -> None:
        if not self._keys.issuperset(values):
            self._admit(values)
        if step is None:
            step = self.step + (not self.seen.isdisjoint(values))
        if step != self.step:
            self.step, self.seen = step, set()
        self.seen.update(values)
        now = time.time()
        for key, value in values.items():
            number = value if type(value) is float else self._from_gpu(key, value)
            self._points.append((key, step, now, number))
        if len(self._points) > _MAX_WAITING:
            self._flush()

    def take(self) -> Logged | None:
        if not (self._points or self._on_gpu):
            return None
        points = [*self._on_gpu, *(self._points.popleft() for _ in range(len(self._points)))]
        ready, self._on_gpu = [], []
        for point in points:
            if type(cell := point[3]) is float:
                ready.append(point)
            elif cell.bits[0] == _EMPTY:
                self._on_gpu.append(point)
            else:
                ready.append((*point[:3], float(cell.bits.view(np.float64)[0])))
                self._free.append(cell)
        return Logged.of(ready) if ready else None

    def await_gpu(self) -> None:
        """Wait briefly for numbers from the GPU, so that a task's last ones come with its end."""
        deadline = time.monotonic() + _GPU_SECONDS
        for *_, cell in [*self._on_gpu, *self._points.copy()]:
            while type(cell) is _Cell and cell.bits[0] == _EMPTY and time.monotonic() < deadline:
                time.sleep(_GPU_POLL_SECONDS)

    def _admit(self, values: dict[str, Any]) -> None:
        if len(keys := self._keys | values.keys()) > MAX_KEYS:
            raise ValueError(
                f"nbdist.log takes {MAX_KEYS} names, and `{min(keys - self._keys)}` is one more. "
                "Does a name hold something that changes, such as the step?"
            )
        self._keys = keys

    def _from_gpu(self, key: str, value: torch.Tensor) -> _Cell:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"nbdist.log of `{key}` cannot be captured. Log after each replay.")
        if not self._free:
            with torch.inference_mode(False):
                block = torch.empty(
                    _CELLS_AT_ONCE, 1, dtype=torch.float64, device="cpu", pin_memory=True
                )
                self._free.extend(map(_Cell, block, block.numpy().view(np.int64)))
        cell = self._free.popleft()
        cell.bits[0] = _EMPTY
        cell.tensor.copy_(value.reshape(1).double(), non_blocking=True)
        return cell
