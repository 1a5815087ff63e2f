import pytest

from tests.faults.healthy import assert_healthy
from tests.faults.training import FORGET, OPTIMIZER, SETUP, WRAPPERS
from tests.gpu.support import ON_ONE_GPU, needs_gpu, on_nccl
from tests.transports.groups import close_fast_path, open_fast_path

NCCL, IPC = (pytest.param(name, marks=needs_gpu) for name in ("nccl", "ipc"))
GENERAL = pytest.param("native-general", marks=pytest.mark.slow)  # Without the fast path.
NOT_ON_IPC = ["native", pytest.param("gloo", marks=pytest.mark.slow), NCCL]


def options(transport, n):
    if transport == "nccl":
        return on_nccl(n)
    return ON_ONE_GPU if transport == "ipc" else {"backend": transport.removesuffix("-general")}


@pytest.fixture(scope="package", params=[*NOT_ON_IPC, IPC, GENERAL])
def transport(request):
    return request.param


@pytest.fixture
def healing(ranks, transport, request):
    """`healing(n)` gives ranks that must still hold `keep`, and sum rightly, after the test."""
    used = []
    general = transport.endswith("-general") or request.config.getoption("slow_path")

    def get(n=2):
        cluster = ranks(n, **options(transport, n))
        cluster.run("import os, signal, time\nkeep = 41\nx = torch.ones(4, device=device)")
        if general:
            cluster.call(close_fast_path)
        used.append(cluster)
        return cluster

    yield get
    for cluster in used[-1:]:
        try:
            assert_healthy(cluster)
        finally:
            if general:
                cluster.call(open_fast_path)


@pytest.fixture
def cluster(healing):
    return healing()


@pytest.fixture
def build(cluster):
    yield lambda wrapper="ddp": cluster.run(SETUP + WRAPPERS.get(wrapper, wrapper) + OPTIMIZER)
    cluster.run(FORGET)
