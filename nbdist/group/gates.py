"""Places in a CUDA stream that the GPU passes at once, unless the host has closed them.

Closing, opening and watching a gate touch only pinned memory, so they never wait for the driver.
"""

import ctypes
import functools
import itertools
import time

import torch

from nbdist.group import cuda_internals

POLL_SECONDS = 0.001
_SLOTS = 4096  # Used in turn. A stream's launch queue holds far fewer gates.

_tickets = itertools.count(1)
_closed: set["Gate"] = set()


class Gate:
    def __init__(self, device: torch.device) -> None:
        self._device, self._ticket = device, next(_tickets) % 2**32
        address = _words().data_ptr() + 8 * (self._ticket % _SLOTS)
        self._reached_by = ctypes.c_uint32.from_address(address)
        self._is_closed = ctypes.c_uint32.from_address(address + 4)

    def queue(self) -> None:
        """Put it behind all that the current stream holds."""
        stream = ctypes.c_void_p(cuda_internals.current_stream_handle(self._device.index))
        write, wait = cuda_internals.stream_writer(), cuda_internals.stream_waiter()
        status = write(stream, ctypes.byref(self._reached_by), self._ticket, 0)
        if status := status or wait(stream, ctypes.byref(self._is_closed), 0, 1):
            raise RuntimeError(f"CUDA error {status} from a stream's operation on pinned memory.")

    def close(self) -> None:
        _closed.add(self)
        self._is_closed.value = 1

    def open(self) -> None:
        self._is_closed.value = 0
        _closed.discard(self)

    def is_reached(self) -> bool:
        return self._reached_by.value == self._ticket


def any_closed() -> bool:
    return bool(_closed)


def wait_until_open(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _closed and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


@functools.cache
def _words() -> torch.Tensor:
    """Never freed, since a stream may yet read a gate that the host has forgotten."""
    return torch.zeros(2 * _SLOTS, dtype=torch.int32, device="cpu").pin_memory()
