from pathlib import Path

import pytest
import torch

from tests.faults.healthy import assert_healthy

SITE = {"PYTHONPATH": f"{Path(__file__).parent / 'site'}:{Path(__file__).parents[2]}"}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("gloo", "early")]
NCCL = pytest.param(
    "nccl",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


def options(transport, n):
    if transport == "early":
        return {"backend": "gloo", "env": SITE | {"TEST_RETURN_EARLY": "1"}}
    if transport == "nccl":
        sharing = {"TEST_SHARE_A_GPU": "1", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
        env = SITE | sharing if torch.cuda.device_count() < n else None
        return {"backend": "nccl", "device": "cuda", "env": env}
    return {"backend": transport}


@pytest.fixture(scope="package", params=["native", *SLOW, NCCL])
def transport(request):
    return request.param


@pytest.fixture
def healing(ranks, transport):
    """`healing(n)` gives ranks that must still hold `keep`, and sum rightly, after the test."""
    used = []

    def get(n=2):
        cluster = ranks(n, **options(transport, n))
        cluster.run("import os, signal, time\nkeep = 41\nx = torch.ones(4, device=device)")
        used.append(cluster)
        return cluster

    yield get
    for cluster in used[-1:]:
        assert_healthy(cluster)


@pytest.fixture
def cluster(healing):
    return healing()
