"""Every private name of torch.cuda's that nbdist touches, every patch, and the one driver call."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from nbdist.group.torch_internals import not_compiled

SYNCHRONIZERS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")

# What torch.cuda's own functions call, after much Python. Absent from the CPU build.
current_stream_handle: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
record_event: Any = getattr(torch._C._CudaEventBase, "record", None)


def before_synchronize(action: Callable[[], None]) -> None:
    """Call `action` whenever code is about to wait for all the work on this process's GPU."""
    own = torch.cuda.current_device()

    def wrapped(original: Any) -> Any:
        @not_compiled
        def synchronize(*index: int) -> None:
            if (index[0] if index and index[0] >= 0 else torch.cuda.current_device()) == own:
                action()
            original(*index)

        return synchronize

    for name in SYNCHRONIZERS:
        setattr(torch._C, name, wrapped(getattr(torch._C, name)))


def around_empty_cache(context: Callable[[], AbstractContextManager[None]]) -> None:
    original = torch._C._cuda_emptyCache

    @not_compiled
    def empty_cache() -> None:
        with context():
            original()

    # torch.accelerator's own would hold the GIL while it waits.
    torch._C._cuda_emptyCache = torch._C._accelerator_emptyCache = empty_cache


def resize_storages_without_the_gil(when: Callable[[], bool]) -> None:
    """FSDP grows storages, and torch holds the GIL if that must free its cache, and so wait."""
    original = torch.UntypedStorage.resize_

    @not_compiled
    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if size and storage.is_cuda and when():
            # Freed at once, this leaves a block in the cache for the real allocation to find.
            torch.empty(size, dtype=torch.uint8, device=storage.device)
        return original(storage, size)

    torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign,assignment]


def wrap_graph_method(name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` takes the original method, the graph, and the arguments."""
    original = getattr(torch.cuda.CUDAGraph, name)

    @functools.wraps(original)
    def method(graph: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, graph, *args, **kwargs)

    setattr(torch.cuda.CUDAGraph, name, method)


def memory_statistics(device: torch.device) -> Callable[[], dict[str, Any]]:
    """A function that runs no Python. It takes the allocator's lock while it holds the GIL."""
    return functools.partial(torch._C._cuda_memoryStats, device.index)


def runs_now_on(gpu: int) -> bool:
    """Whether that GPU is the current one, and its current stream is not being captured."""
    return torch._C._cuda_getDevice() == gpu and not torch._C._cuda_isCurrentStreamCapturing()


@contextmanager
def switched(current: torch.cuda.Stream, other: torch.cuda.Stream) -> Iterator[None]:
    """A quicker `torch.cuda.stream(other)`, given the current stream of the same GPU."""
    gpu = torch._C._cuda_getDevice()
    torch.cuda.set_stream(other)
    try:
        yield
    finally:
        torch.cuda.set_stream(current)
        if gpu != current.device_index:
            torch.cuda.set_device(gpu)


def write_in_turn(stream: int, address: int, value: int) -> None:
    """Have `stream` store a 32-bit value in pinned memory, when it has done what it holds now."""
    if status := _stream_write_value()(stream, address, value, 0):
        raise RuntimeError(f"CUDA error {status} from cuStreamWriteValue32.")


@functools.cache
def _stream_write_value() -> Any:
    if torch.version.hip:
        function = ctypes.CDLL("libamdhip64.so").hipStreamWriteValue32
    else:
        function = ctypes.CDLL("libcuda.so.1").cuStreamWriteValue32_v2
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint
    return function
