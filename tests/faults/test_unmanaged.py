"""`--backend none`: torch's own groups, and no ledger."""

import pytest

from nbdist import RankDiedError, RankError
from tests.faults.healthy import assert_healthy, fails

pytestmark = pytest.mark.slow

INIT = "dist.init_process_group('gloo'); keep = 41; x = torch.ones(1)"


@pytest.fixture
def cluster(ranks):
    return ranks(2, "none", fresh=True)


def test_the_group_is_torchs_own(cluster):
    cluster.run(f"assert not dist.is_initialized(); {INIT}")
    cluster.run("assert type(dist.group.WORLD) is dist.ProcessGroup")
    fails(RankError, cluster, "1 / 0", [0, 1])
    assert_healthy(cluster)


@pytest.mark.parametrize(
    ("fault", "kind", "timeout"),
    [
        ("1 / 0", RankError, None),
        ("import os; os._exit(1)", RankDiedError, None),
        ("pass", TimeoutError, 0.3),
    ],
)
def test_a_waiting_rank_comes_back(cluster, fault, kind, timeout):
    cluster.run(INIT)
    message = fails(
        kind, cluster, f"if rank:\n    {fault}\nelse:\n    dist.all_reduce(x)", timeout=timeout
    )
    assert "call init_process_group again" in message
    assert cluster.pull("keep", rank=0) == 41
    cluster.run(INIT)
    assert_healthy(cluster)


def test_an_error_before_the_group_is_made(cluster):
    fails(RankError, cluster, f"assert rank == 1\n{INIT}", [0])
