"""What this host has to offer."""

import os
import platform
import socket
from multiprocessing import Pipe
from pathlib import Path

import torch
import torch.distributed as dist

import nbdist
from nbdist.group.transports import native
from nbdist.host import network, processes
from nbdist.messages.control import HostReady

_TASK_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


def take(url: str, folder: Path) -> HostReady:
    address, interface = network.route_to(url)
    with network.reserve_port("") as holder:
        free_port = holder.getsockname()[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return HostReady(
        hostname=socket.gethostname(),
        address=address,
        interface=interface,
        free_port=free_port,
        cores=cores or 1,
        gpus=_gpus(folder) if torch.backends.cuda.is_built() else [],
        versions={
            "Python": ".".join(platform.python_version_tuple()[:2]),
            "torch": str(torch.__version__),
            "nbdist": nbdist.__version__,
        },
        has_nccl=dist.is_nccl_available(),
        extension_missing=native.missing(),
        task_rank=next((int(os.environ[name]) for name in _TASK_RANKS if name in os.environ), None),
    )


def _gpus(folder: Path) -> list[str]:
    """Asked in a child, to keep CUDA out of this process. torch understands UUIDs and MIG ids."""
    ours, theirs = Pipe()

    def count() -> None:
        found = torch.cuda.device_count() if torch.cuda.is_available() else 0
        theirs.send([torch.cuda.get_device_name(index) for index in range(found)])

    child = processes.fork(count, folder / "gpus.log")
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        log = processes.tail(folder / "gpus.log")
        raise SystemExit(f"torch could not list the GPUs.\n{log}") from None
    finally:
        ours.close()
        os.waitpid(child, 0)
