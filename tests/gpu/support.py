"""What tests need to run on GPUs, real or simulated, however few there are."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

# Ranks that share a GPU pass for separate hosts (site/sitecustomize.py), which must then not look
# for InfiniBand or an NVLink fabric between them.
AS_SEPARATE_HOSTS = {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}


def on_nccl(n):
    """The options that put `n` ranks on NCCL, which by default refuses ranks that share a GPU."""
    if torch.cuda.device_count() >= n:
        return {"backend": "nccl", "device": "cuda", "env": None}
    if why := os.environ.get("NBDIST_TEST_NO_SHARED_NCCL"):
        pytest.skip(f"NCCL cannot share a GPU here: {why}", allow_module_level=True)
    path = [str(Path(__file__).parent / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(path), **AS_SEPARATE_HOSTS}
    return {"backend": "nccl", "device": "cuda", "env": env}


def in_small_container():
    """What to put before a command, for it to have a default container's 64 MB of /dev/shm."""
    if shutil.disk_usage("/dev/shm").total <= 64 * 2**20:
        return []
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    command = [
        "unshare",
        "--mount",
        *["--map-root-user"] * bool(os.geteuid()),
        "sh",
        "-c",
        mount,
        "-",
    ]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a /dev/shm of its own")
    return command


ON_ONE_GPU = {"backend": "native", "device": "cuda", "gpus": [0]}
