"""Holds observations until their numbers have reached the host, so that no step waits for a GPU."""

import time
import warnings
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from nbdist.protocol.mistakes import Filter, Finding, Observed, Shared, filters_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GPU_SECONDS, _GPU_POLL_SECONDS = 1.0, 0.001

Build = Callable[[], Shared | Finding | None]


def checksum(tensor: Tensor) -> Tensor:
    """Sum a tensor's bits with wrap-around, on its device.

    Unlike a digest this needs no spare memory, and the order of the elements does not matter.
    """
    kind = _INTEGERS[tensor.element_size()]
    return tensor.view(kind).sum(dtype=kind)


class Outbox:
    """One cell's observations on their way out. Autograd's threads may `copy` too."""

    def __init__(self, send: Callable[[Observed], None]) -> None:
        self.waiting: deque[tuple[list[torch.cuda.Event], Build, list[Filter]]] = deque()
        self._send = send
        self._copies: list[torch.cuda.Event] = []
        self._filters: list[Filter] | None = None

    def note_filters(self) -> None:
        """Keep the filters that hold in the loop, since a `with` around it may end before we do."""
        self._filters = filters_of(warnings.filters)

    def copy(self, tensor: Tensor) -> Tensor:
        """Give a copy on the host, which may be read in a later `post`'s function."""
        if tensor.is_cpu:
            return tensor.clone(memory_format=torch.contiguous_format)
        copy = tensor.to("cpu", non_blocking=True, memory_format=torch.contiguous_format)
        self._copies = [event for event in self._copies if not event.query()]
        self._copies.append(torch.cuda.current_stream(tensor.device).record_event())
        return copy

    def post(self, build: Build) -> None:
        """Send what `build` gives, once all copies so far have arrived."""
        filters = filters_of(warnings.filters) if self._filters is None else self._filters
        self.waiting.append((list(self._copies), build, filters))

    def tell(self, finding: Finding) -> None:
        self.post(lambda: finding)

    def send_ready(self) -> None:
        while self.waiting and all(event.query() for event in self.waiting[0][0]):
            _, build, filters = self.waiting.popleft()
            if (observation := build()) is not None:
                self._send(Observed(observation, filters))

    def drain(self) -> None:
        """Wait briefly for the GPU, so that a cell's last observations come with its end."""
        deadline = time.monotonic() + _GPU_SECONDS
        self.send_ready()
        while self.waiting and time.monotonic() < deadline:
            time.sleep(_GPU_POLL_SECONDS)
            self.send_ready()
