"""What `doctor` wants to know of a host. Run as a module, it prints that as JSON."""

import importlib
import itertools
import json
import os
import platform
import shutil
import socket
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata

import psutil
import torch
import torch.distributed as dist

import nbdist
from nbdist import probes
from nbdist.group.transports import native
from nbdist.probes.probe import Probe
from nbdist.protocol.control import Checkup


def take() -> Checkup:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    pairs = itertools.combinations(range(count), 2)
    return Checkup(
        hostname=socket.gethostname(),
        versions={
            "Python": platform.python_version(),
            "torch": str(torch.__version__),
            "nbdist": nbdist.__version__,
            "ipyparallel": metadata.version("ipyparallel"),
        },
        cuda=torch.version.cuda,
        driver=os.path.exists("/proc/driver/nvidia/version"),
        visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
        gpus=[torch.cuda.get_device_name(index) for index in range(count)],
        no_peer_access=[pair for pair in pairs if not torch.cuda.can_device_access_peer(*pair)],
        nccl=torch.cuda.nccl.version()[:3] if dist.is_nccl_available() else None,
        extension_missing=native.missing(),
        extension_has_cuda=native.has_cuda(),
        shm_free=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        interfaces={name: _address(entries) for name, entries in psutil.net_if_addrs().items()},
        named_interfaces={
            name: value
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
            if (value := os.environ.get(name))
        },
        failed_probes=[(each.kind, each.notice()) for each in _failed_probes(on_gpu=count > 0)],
        resolves=_resolves(socket.gethostname()),
    )


def _failed_probes(on_gpu: bool) -> list[Probe]:
    """With every library loaded, which a rank's own probes cannot afford as it starts."""
    for module in dict.fromkeys(module for each in probes.ALL for module in each.needs):
        if not module.startswith("deepspeed"):  # Its import takes the GPU, and may compile.
            with suppress(ImportError):  # The probe says so.
                importlib.import_module(module)
    return probes.check(on_gpu)


def _address(entries: list) -> str:
    return next((entry.address for entry in entries if entry.family == socket.AF_INET), "")


def _resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except (OSError, UnicodeError):
        return False


if __name__ == "__main__":
    print(json.dumps(asdict(take())))
