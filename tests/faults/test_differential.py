"""A short, seeded part of `make differential`."""

import pytest

from tests.faults import differential, differential_visits
from tests.faults.conftest import NCCL, options

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]
RUNS = {"native": 30, "gloo": 10, "nccl": 10}


@pytest.fixture(params=["native", "gloo", NCCL])
def transport(request):
    return request.param


def test_mistakes_and_stops_change_no_bit_in_silence(ranks, transport):
    cluster, count = ranks(2, fresh=True, **options(transport, 2)), RUNS[transport]
    endings = differential.run_notebooks(cluster, count, len(transport) + count, shrink=False)
    assert endings.total() == count and endings["same bits"] >= differential.SAME_BITS * count, (
        endings
    )
    differential.run_stops(cluster, count // 5)
    cluster.restart()


def test_visits_and_cancels_change_no_bit(ranks, transport):
    cluster = ranks(2, fresh=True, **options(transport, 2))
    differential_visits.run(cluster, RUNS[transport] // 2, seed=len(transport))
    cluster.restart()
