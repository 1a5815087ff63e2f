import pytest
import torch.distributed as dist

WORLDS = {"native": (2, "native"), "gloo": (4, "gloo"), "stock": (2, "none")}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("gloo", "stock")]


# Its scope makes pytest run each world's tests together.
@pytest.fixture(scope="package", params=["native", *SLOW])
def world_name(request):
    return request.param


@pytest.fixture
def world(ranks, world_name):
    """Ranks on each of our CPU transports, and on torch's own group."""

    def join_torchs_group():
        if not dist.is_initialized():
            dist.init_process_group("gloo")

    size, backend = WORLDS[world_name]
    cluster = ranks(n=size, backend=backend)
    cluster.call(join_torchs_group)
    return cluster
