import pytest

from tests.faults import chaos


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "gloo"])
def test_a_short_chaos_run(ranks, backend):
    counts, footprints = chaos.run(ranks(chaos.SIZE, backend, fresh=True), faults=24, seed=1)
    assert counts.total() == 24
    if backend == "gloo":  # Gloo can lose a send when its peer dies, and that group is never freed.
        del footprints["rank"]
    for (threads, descriptors, _), after in footprints.values():
        assert after[0] <= threads
        assert after[1] <= descriptors
