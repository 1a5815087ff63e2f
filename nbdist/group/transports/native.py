"""Builds the extension's transports. This module imports even where the extension is not built."""

import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from nbdist.group.transports.base import Transport, TransportContext, Unavailable

T = TypeVar("T")

# A rank's buffer is three slots. Each size after the first is for when memory is short.
HOST_SLOT_BYTES = (2**20, 2**17, 2**14)
GPU_SLOT_BYTES = 8 * 2**20


def _load() -> str | None:
    if sys.platform != "linux":
        return "it runs only on Linux"
    try:
        import_module("nbdist._native")
    except ModuleNotFoundError:
        return "it was not built. Install a C++ compiler, then reinstall nbdist"
    except ImportError as error:
        return f"it cannot be loaded ({error}). Reinstall nbdist"
    return None


_MISSING = _load()
if TYPE_CHECKING or _MISSING is None:
    from nbdist import _native
    from nbdist._native import finish_transfer as finish_transfer
    from nbdist.group.transports.native_gpu import IpcTransport, StagedTransport
    from nbdist.group.transports.native_host import HostTransport
    from nbdist.group.transports.native_transfers import Transfer as Transfer


def missing() -> str | None:
    """Why the extension cannot be used here, if it cannot."""
    return _MISSING


def run_signal_handlers() -> None:
    _native.run_signal_handlers()


def has_cuda() -> bool:
    """Whether it was built with nvcc. This does not initialise CUDA."""
    return _MISSING is None and _native.built_with_cuda()


def open_host(
    context: TransportContext, slot_sizes: tuple[int, ...] = HOST_SLOT_BYTES
) -> Transport:
    """For CPU tensors, among ranks on one host."""
    control, note = _share_control_block(context, "host", slot_sizes, on_gpu=False)
    return HostTransport(context, _native.Group(control), note)


def open_shared_gpu(
    context: TransportContext,
    runtime: "_native.Runtime | None" = None,
    slot_bytes: int = GPU_SLOT_BYTES,
) -> Transport:
    """For CUDA tensors, among ranks on one host. `runtime` replaces the context's GPU."""

    def allocate() -> tuple["_native.GpuMemory", str]:
        memory = _native.GpuMemory.allocate(control, runtime or _native.cuda_runtime(gpu))
        return memory, memory.handle().hex()

    def connect() -> tuple[None, None]:
        memory.connect([bytes.fromhex(handle) for handle in handles])
        return None, None

    gpu = context.device.index or 0
    try:
        control, _ = _share_control_block(context, "ipc", (slot_bytes,), on_gpu=True)
        memory, handles = _together(context, "ipc/allocate", allocate)
        _together(context, "ipc/connect", connect)
    except Unavailable as error:
        why = f"GPU data is staged through the host: {error}"
        control, note = _share_control_block(context, "host", HOST_SLOT_BYTES, on_gpu=False)
        return StagedTransport(context, control, "; ".join(filter(None, [why, note])))
    return IpcTransport(context, control, memory)


def _share_control_block(
    context: TransportContext, name: str, slot_sizes: tuple[int, ...], on_gpu: bool
) -> tuple["_native.ControlBlock", str]:
    """The first member makes the shared memory, as large as it can, and the others map it."""

    def create() -> tuple[Any, Any]:
        if _MISSING is not None:
            raise RuntimeError(_MISSING)
        if context.rank != 0:
            return None, None
        oversubscribed = context.size > len(os.sched_getaffinity(0))
        note = ""
        for slot_bytes in slot_sizes:
            layout = context.size, slot_bytes, on_gpu, oversubscribed
            try:
                control = _native.ControlBlock.create(_native.SegmentLayout(*layout))
            except RuntimeError as error:
                problem = str(error)
            else:
                if slot_bytes != slot_sizes[0]:
                    note = f"its buffers are shrunk to {3 * slot_bytes >> 10} KiB a rank: {problem}"
                return control, (control.address(), layout, note)
        raise RuntimeError(problem)

    def join() -> tuple["_native.ControlBlock", None]:
        return made or _native.ControlBlock.join(
            address, _native.SegmentLayout(*layout), context.rank
        ), None

    made, offers = _together(context, f"{name}/create", create)
    try:
        address, layout, note = offers[0]
        control, _ = _together(context, f"{name}/join", join)
    finally:
        if made is not None:
            made.stop_offering()
    return control, note


def _together(
    context: TransportContext, step: str, action: Callable[[], tuple[T, Any]]
) -> tuple[T, list[Any]]:
    """Take a step that may fail on any member, and raise Unavailable on all of them if it does.

    `action` gives something to keep and something to tell. So does this, with what each one told.
    """
    kept: Any = None
    told, problem = None, None
    try:
        kept, told = action()
    except RuntimeError as error:
        problem = str(error)
    context.store.set(f"{step}/{context.rank}", json.dumps([told, problem]))
    keys = [f"{step}/{rank}" for rank in range(context.size)]
    answers = [json.loads(answer) for answer in context.store.multi_get(keys)]
    for _, problem in answers:
        if problem is not None:
            raise Unavailable(problem)
    return kept, [told for told, _ in answers]
