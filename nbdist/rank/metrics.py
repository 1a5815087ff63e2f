"""Takes what `nbdist.log` is given, at almost no cost to the thread that trains."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from nbdist.protocol.metrics import MAX_KEYS, Logged, NewRun

_EMPTY = 0x7FF4_6E62_6469_7374  # A signalling NaN, which no arithmetic gives.
_MAX_WAITING = 5_000
_CELLS_AT_ONCE = 256
_GPU_SECONDS, _GPU_POLL_SECONDS = 0.2, 0.001


class _Cell(NamedTuple):
    """One number's pinned memory. It shows by itself when the GPU has filled it."""

    tensor: torch.Tensor
    bits: np.ndarray


_Point = tuple[str, int, float, Any]


class MetricsLog:
    """Holds logged points until they are sent. Any thread may `add`; `take` never calls CUDA."""

    def __init__(self, flush: Callable[[], None]) -> None:
        """Begin empty. `flush` has the points taken at once, when too many wait."""
        self._flush = flush
        self._step = 0  # That of a call which gives none.
        self._seen: set[str] = set()  # The keys that this step has had.
        self._last: dict[str, int] = {}  # Each key's step, since one last went back.
        self._keys: set[str] = set()
        # A NewRun, or else None, ends a batch.
        self._points: deque[_Point | NewRun | None] = deque()
        self._doubtful: list[_Point] = []  # They begin a run if the next call's step goes back.
        self._free: deque[_Cell] = deque()

    @property
    def count(self) -> tuple[Any, ...]:
        """What a snapshot keeps, so that a restore sets the steps back that are not given."""
        return self._step, sorted(self._seen), dict(self._last)

    @count.setter
    def count(self, kept: tuple[Any, ...]) -> None:
        self._step, self._seen, self._last = kept[0], set(kept[1]), dict(*kept[2:])

    def add(self, step: int | None, values: dict[str, Any]) -> None:
        if not self._keys.issuperset(values):
            self._admit(values)
        self.add_unchecked(step, values)

    def add_unchecked(self, step: int | None, values: dict[str, Any]) -> None:
        """Add values whose names do not count among the user's."""
        last, is_given = self._last, step is not None
        if step is None:
            step = self._step + (not self._seen.isdisjoint(values))
        add: Callable[[_Point], None] = self._points.append
        for key in values:
            if key in last and last[key] >= step:
                furthest = max(last.get(each, step) for each in values)
                if not is_given:  # Another name, with steps of its own, has moved the count.
                    step = furthest + 1
                elif furthest > step:
                    self._go_back(step)
                elif step < self._step or self._doubtful:
                    add = self._doubtful.append
                break
        if self._doubtful and (add == self._points.append or len(self._doubtful) > MAX_KEYS):
            self._release()
        if step != self._step:
            self._step, self._seen = step, set()
        self._seen.update(values)
        now = time.time()
        for key, value in values.items():
            add((key, step, now, value if type(value) is float else self._from_gpu(key, value)))
            last[key] = step
        if len(self._points) > _MAX_WAITING:
            self._flush()

    def has(self, key: str, step: int | None) -> bool:
        """Say whether that is the step at which this run last logged the key."""
        return step is not None and self._last.get(key) == step

    def new_run(self, new: NewRun) -> None:
        self._release()
        self._points.append(new)
        self.count = 0, ()

    def take(self) -> Iterator[Logged]:
        """Give what has been logged, in order, up to the first number that the GPU still owes."""
        ready: list[_Point] = []
        for _ in range(len(self._points)):
            point = self._points[0]
            if point is None or isinstance(point, NewRun):
                if ready:
                    yield Logged.of(ready)
                if point is not None:
                    yield Logged(new_run=point)
                ready = []
            elif type(cell := point[3]) is float:
                ready.append(point)
            elif cell.bits[0] == _EMPTY:
                break
            else:
                ready.append((*point[:3], float(cell.bits.view(np.float64)[0])))
                self._free.append(cell)
            self._points.popleft()
        if ready:
            yield Logged.of(ready)

    def end_task(self) -> None:
        """Wait briefly for numbers from the GPU, so that a task's last ones come with its end."""
        self._release()
        deadline = time.monotonic() + _GPU_SECONDS
        for *_, cell in filter(None, self._points.copy()):
            while type(cell) is _Cell and cell.bits[0] == _EMPTY and time.monotonic() < deadline:
                time.sleep(_GPU_POLL_SECONDS)

    def _go_back(self, step: int) -> None:
        """End the batch, before any name that was just logged again at the new run's start."""
        if any(point[1] > step for point in self._doubtful):
            self._release()
        self._points.append(None)
        self._last.clear()
        self._last.update(point[:2] for point in self._doubtful)

    def _release(self) -> None:
        while self._doubtful:
            self._points.append(self._doubtful.pop(0))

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
