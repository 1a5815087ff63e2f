"""What a supervised rank on a GPU needs because NCCL's calls return before they have run."""

import gc
import threading
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist.group import cuda_internals, torch_internals
from nbdist.group.world import World


def install(world: World) -> None:
    def synchronize() -> None:
        if not torch.cuda.is_current_stream_capturing():
            world.complete(lambda record: record.early)

    @torch_internals.opaque
    def before_step(*_: Any) -> None:
        """An aborted call leaves garbage, which a step behind it would put in the weights."""
        if not torch.cuda.is_current_stream_capturing():
            world.complete(
                lambda record: record.early and record.writes and record.awaited_ticket > 0
            )

    cuda_internals.before_synchronize(synchronize)
    cuda_internals.around_empty_cache(world.ledger.waiting_for_device)
    cuda_internals.resize_storages_without_the_gil(world.ledger.has_early_calls)
    register_optimizer_step_pre_hook(before_step)


def keep_garbage_from_this_thread() -> None:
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
