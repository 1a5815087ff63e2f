"""Every private name of torch.cuda's that nbdist touches, every patch, and the one driver call."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from nbdist import probes
from nbdist.group.torch_internals import not_compiled

STATIC_LAUNCHER = "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"
SYNCHRONIZERS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")

# What torch.cuda's own functions call, after much Python. Absent from the CPU build.
current_stream_handle: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
_set_stream: Any = getattr(torch._C, "_cuda_setStream", None)
Event: Any = getattr(torch._C, "_CudaEventBase", None)
record_event: Any = getattr(Event, "record", None)
wait_for_event: Any = getattr(Event, "wait", None)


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


def launch_compiled_kernels_without_the_gil() -> None:
    """Have Inductor use Triton's launcher, unless the user has chosen.

    Its own holds the GIL while the launch queue is full, so a rank behind a stuck kernel would
    never hear an abort.
    """
    if STATIC_LAUNCHER not in os.environ:
        os.environ[STATIC_LAUNCHER] = "0"
        if config := sys.modules.get("torch._inductor.config"):
            config.use_static_cuda_launcher = False  # type: ignore[attr-defined]
    elif os.environ[STATIC_LAUNCHER] == "1":
        probes.COMPILED_LAUNCHES.fail(f"{STATIC_LAUNCHER} is 1", "Unset it.")


def refuse_symmetric_memory(refusal: Callable[[Any], Exception | None]) -> None:
    """`refusal` takes the name of the group on which it is about to be shared."""
    kind: Any = torch._C._distributed_c10d._SymmetricMemory
    original = kind.rendezvous

    def rendezvous(tensor: torch.Tensor, group_name: Any = None) -> Any:
        if error := refusal(group_name):
            raise error
        return original(tensor, group_name)

    kind.rendezvous = staticmethod(rendezvous)


def before_state_dict(action: Callable[[], None]) -> None:
    """For every module. torch has only a hook for each one, which its copies would carry along."""
    original = torch.nn.Module.state_dict

    @functools.wraps(original)
    def state_dict(module: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            action()
        return original(module, *args, **kwargs)

    torch.nn.Module.state_dict = state_dict  # type: ignore[method-assign,assignment]


def on_capture(action: Callable[[Any], None]) -> None:
    """Call `action` with each CUDA graph whose capture has begun."""
    if register := getattr(torch.cuda.graphs, "register_graph_capture_start_hook", None):
        register(action)
        return

    def capture_begin(original: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        original(graph, *args, **kwargs)
        action(graph)

    wrap_graph_method("capture_begin", capture_begin)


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


def share_peaks(
    device: torch.device, amend: Callable[[dict[str, Any]], None], on_reset: Callable[[], None]
) -> tuple[Callable[[], dict[str, Any]], Callable[[], None]]:
    """Give functions that read a GPU's statistics and reset its peaks, unseen by other code.

    From now on `amend` gets what other code reads, and `on_reset` is called before it resets.
    """
    read = memory_statistics(device)
    reset = functools.partial(torch._C._cuda_resetPeakMemoryStats, device.index)

    def reading(original: Any) -> Any:
        @not_compiled
        def statistics(index: int) -> dict[str, Any]:
            found = original(index)
            if index == device.index:
                amend(found)
            return found

        return statistics

    def resetting(original: Any) -> Any:
        @not_compiled
        def reset_peaks(index: int) -> None:
            if index == device.index:
                on_reset()
            original(index)

        return reset_peaks

    for name in ("_cuda_memoryStats", "_accelerator_getDeviceStats"):
        setattr(torch._C, name, reading(getattr(torch._C, name)))
    for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
        setattr(torch._C, name, resetting(getattr(torch._C, name)))
    return read, reset


@functools.cache
def stream_writer() -> Callable[[Any, Any, int, int], int]:
    """The driver's function by which a stream stores a 32-bit value, after what it holds now.

    It takes the stream and an address in pinned memory, each as a `c_void_p`, then the value and
    0. It gives an error's code, or 0.
    """
    if torch.version.hip:
        return ctypes.CDLL("libamdhip64.so").hipStreamWriteValue32
    return ctypes.CDLL("libcuda.so.1").cuStreamWriteValue32_v2


class Stream:
    """A stream, with the forms of it that take torch microseconds to give."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.torchs = stream
        self.handle: int = stream.cuda_stream
        self.pointer = ctypes.c_void_p(self.handle)
        self.make_current = functools.partial(
            _set_stream, stream.stream_id, stream.device_index, stream.device_type
        )
