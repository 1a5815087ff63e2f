"""What tests need to run on GPUs, real or simulated, however few there are."""

import os
from pathlib import Path

import pytest
import torch

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def on_nccl(n):
    """The options that put `n` ranks on NCCL, which by default refuses ranks that share a GPU."""
    path = [str(Path(__file__).parent / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(path)} if torch.cuda.device_count() < n else None
    return {"backend": "nccl", "device": "cuda", "env": env}


ON_ONE_GPU = {"backend": "native", "device": "cuda", "gpus": [0]}
