"""Joining the other processes, and asking which one this is."""

import builtins
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbdist.collectives import checks
from nbdist.collectives.group_view import own_device
from nbdist.collectives.launch import Launch, read_launch
from nbdist.collectives.rendezvous import open_store

_plain_print = builtins.print


@dataclass(frozen=True)
class DistributedEnv:
    """`effective_batch_size` is the batch size over all ranks, or None if none was given."""

    rank: int
    world_size: int
    local_rank: int
    device: torch.device
    distributed: bool
    effective_batch_size: int | None


def init_distributed_env(
    batch_size: int | None = None, timeout: timedelta = timedelta(hours=1)
) -> DistributedEnv:
    """Choose this process's device and join the others, unless that is done, as it is in a cell.

    >>> env = nbdist.init_distributed_env(batch_size=32)
    >>> env.effective_batch_size == 32 * env.world_size
    True
    """
    if batch_size is not None:
        batch_size = checks.positive("batch_size", batch_size)
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout is {timeout!r}. It must be a datetime.timedelta.")
    if timeout <= timedelta(0):
        raise ValueError(f"timeout is {timeout!r}. It must be positive.")
    launch = read_launch(os.environ)
    if dist.is_initialized():
        device = own_device()
    else:
        device = _choose_device(launch)
        if launch.size > 1 or (launch.launcher == "torchrun" and launch.port):
            _join(launch, device, timeout)
    size = get_world_size()
    if launch.launcher != "none" and size != launch.size:
        raise RuntimeError(
            f"The process group has {size} ranks, but the launcher ({launch.launcher}) started "
            f"{launch.size}. Unset its variables, or let this function create the group."
        )
    total = None if batch_size is None else batch_size * size
    return DistributedEnv(get_rank(), size, _local_rank(), device, size > 1, total)


def _choose_device(launch: Launch) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Slurm may show each task just its own GPU, and there may be more ranks than GPUs.
    device = torch.device("cuda", launch.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _join(launch: Launch, device: torch.device, timeout: timedelta) -> None:
    from nbdist.group import patches
    from nbdist.group.world import join

    if patches.is_supervised():  # Under `nbdist run` the group is ready.
        return dist.init_process_group(timeout=timeout)
    store, host, port = open_store(launch, timeout)
    # Torchrun's store outlives the workers that it restarts.
    prefix = f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    join(dist.PrefixStore(prefix, store), launch.rank, launch.size, device=device, timeout=timeout)
    # Other libraries read only torchrun's variables.
    variables = {
        "RANK": launch.rank,
        "WORLD_SIZE": launch.size,
        "LOCAL_RANK": launch.local_rank,
        "LOCAL_WORLD_SIZE": launch.local_size,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(v) for name, v in variables.items() if v is not None})
    if device.type == "cpu":
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    """This process's rank. Before the group exists, and after, it is what the launcher said.

    >>> 0 <= nbdist.get_rank() < nbdist.get_world_size()
    True
    """
    return dist.get_rank(group) if dist.is_initialized() else read_launch(os.environ).rank


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    """The number of ranks, which is 1 for a process on its own.

    >>> len(nbdist.all_gather_object("here")) == nbdist.get_world_size()
    True
    """
    return dist.get_world_size(group) if dist.is_initialized() else read_launch(os.environ).size


def _local_rank() -> int:
    launch = read_launch(os.environ)
    return get_rank() if launch.launcher == "none" else launch.local_rank


def is_main_proc(local_rank: int | None = None, shared_fs: bool = True) -> bool:
    """Whether to write files here: on rank 0, or on each host's first without a shared disk.

    >>> nbdist.all_gather_object(nbdist.is_main_proc()).count(True)
    1
    """
    if shared_fs:
        return get_rank() == 0
    return (_local_rank() if local_rank is None else checks.integer("local_rank", local_rank)) == 0


def print_on_main(enabled: bool = True) -> None:
    """Silence `print` on every rank but 0, except with `force=True`. False undoes this.

    >>> nbdist.print_on_main()
    >>> print("from every rank", force=True)
    from every rank
    >>> nbdist.print_on_main(False)
    """
    global _plain_print
    if enabled and builtins.print is not _print:
        _plain_print, builtins.print = builtins.print, _print
    elif not enabled and builtins.print is _print:
        builtins.print = _plain_print


def _print(*values: Any, force: bool = False, **options: Any) -> None:
    if force or is_main_proc():
        _plain_print(*values, **options)
