"""What a rank's libraries put in /dev/shm ends with the rank."""

import os
from pathlib import Path

import psutil
import pytest

import nbdist
from nbdist import RankDiedError
from tests.faults.healthy import fails
from tests.support.leaks import wait_until

pytestmark = pytest.mark.slow


def segments_of(rank):
    mapped = psutil.Process(rank.pid).memory_maps()
    found = [area.path for area in mapped if area.path.startswith("/dev/shm/mpich_")]
    return list(filter(os.path.exists, found))


@pytest.mark.parametrize("end", ["death", "restart", "stop"])
def test_mpich_started_by_a_cell_leaves_nothing(end):
    with nbdist.start(2, device="cpu") as cluster:
        cluster.run("from mpi4py import MPI")  # As Lightning does, unasked.
        first, second = map(segments_of, cluster.status())
        assert first and second
        if end == "death":
            fails(RankDiedError, cluster, "import os\nif rank: os.kill(os.getpid(), 9)", [1])
            assert all(map(os.path.exists, first)) and not any(map(os.path.exists, second))
            return
        getattr(cluster, end)()
        wait_until(lambda: not any(map(os.path.exists, first + second)), 5, "them to go")


def test_the_semaphores_of_spawned_workers_end_with_the_rank(ranks):
    cluster = ranks(1, fresh=True)
    cluster.run("import multiprocessing as mp; lock = mp.get_context('spawn').Lock()")
    file = Path("/dev/shm", "sem." + cluster.pull("name=lock._semlock.name", rank=0)[1:])
    assert file.exists()
    cluster.restart()
    wait_until(lambda: not file.exists(), 5, "it to go")
