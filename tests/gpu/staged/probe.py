"""Questions for the machine, each in a process of its own: `versions`, `extension` or `nccl`."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata

import torch
import torch.distributed as dist

from tests.gpu.staged import stacks

_PACKAGES = ("ipykernel", "ipyparallel", "ipython", "numpy", "pytest", "pyzmq")
_MAX_RANKS = 5  # That any test asks for.


def versions():
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES))
    for name, command in {
        "commit": "git describe --always --dirty",
        "driver": "nvidia-smi --query-gpu=driver_version --format=csv,noheader --id=0",
        "nvcc": '"${CUDACXX:-nvcc}" --version | grep release',
    }.items():
        status, output = subprocess.getstatusoutput(command)
        print(f"{name}: {'unknown' if status else output}")
    print(f"torch {torch.__version__}, for CUDA {torch.version.cuda}")
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    print("NCCL", ".".join(map(str, torch.cuda.nccl.version())))
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        print(f"GPU {index}: {gpu.name}, {gpu.total_memory >> 30} GiB, sm_{gpu.major}{gpu.minor}")


def extension():
    from nbdist.group.transports import native

    if not native.has_cuda():
        why = native.missing() or "no nvcc was found. Set CUDACXX, and delete build/"
        sys.exit(f"The extension has no GPU kernels: {why}.")


def nccl():
    """With stock torch, so that a failure here is the machine's and not nbdist's."""
    from tests.gpu.support import AS_SEPARATE_HOSTS

    gpus = torch.cuda.device_count()
    size = min(gpus + 1, _MAX_RANKS)
    os.environ.update(NCCL_DEBUG="WARN", NCCL_SOCKET_IFNAME="lo")
    if size > gpus:
        os.environ.update(AS_SEPARATE_HOSTS)
        print(f"{size} ranks share {gpus} GPU(s), each with its own NCCL_HOSTID.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_nccl_rank, (size, gpus, f"file://{folder}/store"), size)


def _nccl_rank(rank, size, gpus, store):
    stacks.enable(f"rank{rank}")
    if size > gpus:
        os.environ["NCCL_HOSTID"] = str(os.getpid())
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=size)
    for turn in ("first", "second"):
        tensor, began = torch.ones(1000, device="cuda"), time.monotonic()
        dist.all_reduce(tensor)
        assert set(tensor.tolist()) == {size}, f"NCCL's sum of {size} ones is {tensor}."
        if rank == 0:
            print(f"The {turn} all_reduce took {time.monotonic() - began:.3f} s.", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    {"versions": versions, "extension": extension, "nccl": nccl}[sys.argv[1]]()
