"""What this host has to offer."""

import os
import platform
import socket
from collections.abc import Sequence
from multiprocessing import Pipe
from pathlib import Path

import torch

import nbdist
from nbdist import cgroups, interfaces
from nbdist.agent import network, processes
from nbdist.protocol.control import HostReady, LaunchedTask

_USERS_CHOICES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "OMP_NUM_THREADS")


def take(urls: Sequence[str], task: LaunchedTask | None, folder: Path) -> HostReady:
    """Survey this host, which reaches the coordinator at `urls`, or with none by a tunnel."""
    routes = network.routes(urls)
    address, interface = next(iter(routes.values()))
    with network.reserve_port("") as holder:
        free_port = holder.getsockname()[1]
    bound = hasattr(os, "sched_getaffinity")
    cores = os.sched_getaffinity(0) if bound else range(os.cpu_count() or 1)
    return HostReady(
        hostname=socket.gethostname(),
        address=address,
        interface=interface,
        free_port=free_port,
        cores=max(1, int(min(len(cores), cgroups.cpu_quota()))),
        gpus=_gpus(folder) if torch.backends.cuda.is_built() else [],
        versions={
            "Python": ".".join(platform.python_version_tuple()[:2]),
            "torch": str(torch.__version__),
            "nbdist": nbdist.__version__,
        },
        task=task,
        routes=routes,
        tunnelled=not urls,
        loopback=interfaces.name_of(interfaces.LOOPBACK) or "lo",
        first_core=min(cores),
        own_variables=[name for name in _USERS_CHOICES if os.environ.get(name)],
    )


def _gpus(folder: Path) -> list[str]:
    """Asked in a child, to keep CUDA out of this process. torch understands UUIDs and MIG ids."""
    ours, theirs = Pipe()

    def count() -> None:
        found = torch.cuda.device_count() if torch.cuda.is_available() else 0
        theirs.send([torch.cuda.get_device_name(index) for index in range(found)])

    child = processes.fork(count, folder / "gpus.out")
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        log = processes.tail(folder / "gpus.out")
        raise SystemExit(f"torch could not list the GPUs.\n{log}") from None
    finally:
        ours.close()
        os.waitpid(child, 0)
