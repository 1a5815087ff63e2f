import pytest

from tests.faults import chaos
from tests.faults.conftest import IPC, NCCL, options


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "gloo", NCCL, IPC])
@pytest.mark.long_if(when=lambda backend: backend in ("gloo", "ipc"))
def test_a_short_chaos_run(ranks, backend):
    cluster = ranks(chaos.SIZE, fresh=True, **options(backend, chaos.SIZE))
    counts, footprints = chaos.run(cluster, faults=24, seed=1)
    assert counts.total() == 24
    if backend == "gloo":  # Gloo can lose a send when its peer dies, and that group is never freed.
        del footprints["rank"]
    for (threads, descriptors, _), after in footprints.values():
        assert after[0] <= threads
        assert after[1] <= descriptors
