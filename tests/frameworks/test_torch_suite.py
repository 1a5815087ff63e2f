"""torch's own distributed tests, in our group. Most skip themselves, since they need GPUs."""

import pytest

from nbdist import DistributedError, MismatchError, RankError
from tests.frameworks import torch_suite

pytestmark = pytest.mark.slow

# These leave a barrier unmatched on purpose, to see it time out. Here they name the absent ranks.
UNMATCHED = {
    "test_barrier_timeout_global": [1, 2],  # Only rank 0 calls it.
    "test_barrier_timeout_full_group": [1, 2],  # The same, on a new group.
    "test_monitored_barrier_gloo": [1],  # Rank 1 leaves out the second.
    "test_monitored_barrier_gloo_rank_0_timeout": [1, 2],  # Only rank 0 calls it.
    "test_monitored_barrier_gloo_subgroup": [1],  # Of ranks 0 and 1, only rank 0 does.
}
# It asserts that DDP's log names gloo, and gloo's two threads. Our group has neither.
ABOUT_GLOO_ITSELF = "test_ddp_logging_data_cpu"


@pytest.fixture(scope="module")
def cluster(ranks):
    cluster = ranks(torch_suite.SIZE, fresh=True)
    yield cluster
    cluster.restart()


@pytest.mark.timeout(600)
def test_all_that_match_their_calls_pass(cluster):
    outcomes = {}
    for name in cluster.call(torch_suite.names)[0]:
        if name not in (*UNMATCHED, ABOUT_GLOO_ITSELF):
            try:
                outcomes[name] = torch_suite.run(cluster, name)
            except DistributedError as error:
                outcomes[name] = str(error)
    assert {name: how for name, how in outcomes.items() if how not in ("passed", "skipped")} == {}
    assert list(outcomes.values()).count("passed") >= 75


@pytest.mark.parametrize("name", UNMATCHED)
def test_one_that_leaves_a_call_unmatched_is_diagnosed(cluster, name):
    with pytest.raises(MismatchError, match=r"in barrier, which ranks? \S+ will never") as caught:
        torch_suite.run(cluster, name, patient=True)
    assert caught.value.ranks == UNMATCHED[name]


def test_ddps_log_names_our_group(cluster):
    with pytest.raises(RankError, match="'nbdist' != 'gloo'"):
        torch_suite.run(cluster, ABOUT_GLOO_ITSELF)
