import time

import pytest

import nbdist
from nbdist import MismatchError
from tests.faults.healthy import assert_healthy, fails
from tests.launchers.support import healthy
from tests.support.processes import agent_of


@pytest.mark.slow
@pytest.mark.long
def test_32_ranks_run_and_heal():
    began = time.monotonic()
    with nbdist.start(32, device="cpu") as cluster:
        took = time.monotonic() - began
        healthy(cluster)
        agent = agent_of(cluster)
        memory = sum(p.memory_full_info().pss for p in (agent, *agent.children(recursive=True)))
        print(f"32 ranks started in {took:.1f} s, and take {memory / 2**20:.0f} MiB in all (PSS).")
        fails(MismatchError, cluster, "if rank != 17: dist.barrier()", [17])
        assert_healthy(cluster)
        message = fails(MismatchError, cluster, "dist.recv(torch.ones(1), (rank + 1) % 32)")
        assert message.partition("\n")[0].endswith("for rank 5, and so on round 32 ranks.")
        assert_healthy(cluster)
