"""What a supervised rank on a GPU needs because NCCL's calls return before they have run."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nbdist import probes
from nbdist.group import cuda_internals
from nbdist.group.world import World


def install(world: World) -> None:
    def synchronize() -> None:
        if not torch.cuda.is_current_stream_capturing():
            world.complete(lambda record: record.early)

    probes.DEVICE_WAITS.run(cuda_internals.before_synchronize, synchronize)
    probes.DEVICE_WAITS.run(cuda_internals.around_empty_cache, world.ledger.waiting_for_device)
    probes.COMPILED_LAUNCHES.run(cuda_internals.launch_compiled_kernels_without_the_gil)
    cuda_internals.resize_storages_without_the_gil(world.ledger.has_early_calls)


@contextmanager
def without_garbage_on_this_thread() -> Iterator[None]:
    """Freeing a CUDA tensor takes a lock that `empty_cache` holds while it waits for the GPU.

    Python collects cycles on whichever thread it likes. On this one it now only finds them, and
    they are left for a later collection elsewhere.
    """
    thread, flags, kept = threading.get_ident(), 0, 0

    def spare(phase: str, _: Any) -> None:
        nonlocal flags, kept
        if threading.get_ident() != thread:
            return
        if phase == "start":
            flags, kept = gc.get_debug(), len(gc.garbage)
            gc.set_debug(flags | gc.DEBUG_SAVEALL)
        else:
            gc.set_debug(flags)
            del gc.garbage[kept:]

    gc.callbacks.append(spare)
    try:
        yield
    finally:
        gc.callbacks.remove(spare)
