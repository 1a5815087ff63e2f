"""What a rank's libraries put in /dev/shm ends with the rank."""

import os

import psutil
import pytest

import nbdist
from nbdist import RankDiedError
from tests.faults.healthy import fails
from tests.support.leaks import wait_until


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
