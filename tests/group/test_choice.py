import pytest

from nbdist.group.transports.choice import Location, choose


def locations(*where, missing=None):
    return [Location(host, gpu, missing) for host, gpu in where]


CPU, TWO_HOSTS = locations(("a", None), ("a", None)), locations(("a", None), ("b", None))
GPUS, SHARED = locations(("a", "0"), ("a", "1")), locations(("a", "0"), ("a", "0"))


@pytest.mark.parametrize(
    ("members", "backend", "asked", "expected"),
    [
        (CPU, "auto", "gloo", ("native", None)),
        (CPU, "gloo", "gloo", ("gloo", None)),
        (TWO_HOSTS, "native", "gloo", ("gloo", None)),
        (locations(("a", None), missing="not built"), "auto", "gloo", ("gloo", None)),
        (GPUS, "auto", "nccl", ("native", "nccl")),
        (GPUS, "auto", "gloo", ("native", "gloo")),
        (GPUS, "native", "nccl", ("native", "native")),
        (SHARED, "auto", "nccl", ("native", "native")),
        (SHARED, "nccl", "nccl", ("native", "nccl")),
        (locations(("a", "0"), ("b", "0")), "auto", "nccl", ("gloo", "nccl")),
        (locations(("a", "0"), ("a", "0"), ("b", "1")), "auto", "nccl", ("gloo", "gloo")),
    ],
)
def test_the_transports_for_cpu_and_cuda_tensors(members, backend, asked, expected):
    assert choose(members, backend, asked) == expected
