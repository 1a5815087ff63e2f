"""A short, seeded part of `make differential`."""

import pytest

from tests.faults import differential
from tests.faults.conftest import NCCL, options

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]
RUNS = {"native": 30, "gloo": 10, "nccl": 10}


@pytest.fixture(params=["native", "gloo", NCCL])
def transport(request):
    return request.param


def test_mistakes_and_stops_change_no_bit_in_silence(ranks, transport):
    cluster, count = ranks(2, fresh=True, **options(transport, 2)), RUNS[transport]
    endings = differential.run_notebooks(cluster, count, len(transport) + count, shrink=False)
    assert endings.total() == count and endings["same bits"] > count // 3
    differential.run_stops(cluster, count // 5)
    cluster.restart()
