"""What torch's group offers besides collectives: each works here, or says what to do instead."""

import pytest

from nbdist import MismatchError, RankError
from tests.faults.conftest import NCCL, options
from tests.faults.healthy import fails

pytestmark = pytest.mark.slow

SETUP = """import time
from datetime import timedelta
short, x = timedelta(seconds=0.3), torch.ones(1, device=device)
for _ in range(3): dist.all_reduce(x)
"""
# Rank 1 is alive but slow: it waits until rank 0 has given up.
SLOW_PEER = """store = dist.new_group().get_group_store()
{prepare}
if rank:
    while not store.check(["gave up"]): time.sleep(0.02)
    time.sleep({lingers})
else:
    try:
        {call}
        torch.get_device_module(device).synchronize()
    finally:
        store.set("gave up", "")"""
GROUPS = "all_reduce took longer than its group's timeout of 0.3 s"


@pytest.mark.parametrize("transport", ["native", "gloo", NCCL])
@pytest.mark.parametrize(
    ("prepare", "call", "expected"),
    [
        ("dist.group.WORLD.set_timeout(short)", "dist.all_reduce(x)", GROUPS),
        ("dist.distributed_c10d._set_pg_timeout(short)", "dist.all_reduce(x)", GROUPS),
        ("dist.init_process_group(timeout=short)", "dist.all_reduce(x)", GROUPS),
        (
            "how = dist.BarrierOptions(); how.timeout = short",
            "dist.group.WORLD.barrier(how).wait()",
            "barrier took longer than its timeout of 0.3 s",
        ),
        (
            "",
            "dist.group.WORLD.monitored_barrier(short)",
            "Rank 1 did not reach monitored_barrier within 0.3 s",
        ),
    ],
    ids=["set_timeout", "_set_pg_timeout", "init_process_group", "a call's", "monitored_barrier"],
)
def test_a_timeout_ends_the_wait_for_a_slow_rank(ranks, transport, prepare, call, expected):
    cluster = ranks(2, **options(transport, 2))
    cluster.run(SETUP)
    try:
        # NCCL's call stays open, so a rank that finished at once would be blamed for missing it.
        lingers = 3 if transport == "nccl" and expected == GROUPS else 0
        cell = SLOW_PEER.format(prepare=prepare, call=call, lingers=lingers)
        assert expected in fails(RankError, cluster, cell, [0])
    finally:
        cluster.run("dist.destroy_process_group()")
    cluster.run("time.sleep(0.4 * rank); dist.all_reduce(y := torch.ones(1)); assert y == 2")


def test_a_rank_that_will_never_come_is_named_without_waiting_for_the_timeout(ranks):
    cell = "if rank: dist.monitored_barrier(timeout=timedelta(days=1))"
    assert "barrier" in fails(MismatchError, ranks(2), SETUP + cell, [0])


@pytest.mark.parametrize("transport", ["native", NCCL])
def test_a_group_splits_and_so_does_its_part(ranks, transport):
    cluster = ranks(4, fresh=True, **options(transport, 4))
    cluster.run("""def total(group):
    if isinstance(group, dist.ProcessGroup):
        dist.all_reduce(x := torch.tensor(10.0 ** rank, device=device), group=group)
        return x.item()
part = dist.split_group(split_ranks=[[0], [1, 2, 3]])
totals = total(part), total(dist.split_group(part, [[0, 2]])) if rank else None""")
    assert cluster.pull("totals") == [(1, None), (1110, 1010), (1110, None), (1110, 1010)]
    cell = "dist.split_group(split_ranks=[[0, 1], [1, 4]])"
    assert "ranks from 0 to 3" in fails(RankError, cluster, cell, [0, 1, 2, 3])


@pytest.mark.parametrize(
    "code",
    [
        "dist.new_group(backend='ucc')",
        "dist.distributed_c10d.shrink_group([1])",
        "dist.group.WORLD._enable_collectives_timing()",
        "dist.group.WORLD._get_backend(device).register_mem_pool",
    ],
)
def test_what_needs_torchs_own_group_names_the_way_out(ranks, code):
    assert "--backend none" in fails(RankError, ranks(2), code, [0, 1])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("'nccl'", "is gloo, not nccl"),
        ("'mpi'", "--backend none"),
        ("pg_options=object()", "pg_options has no effect"),
    ],
)
def test_what_init_process_group_cannot_change_is_not_passed_over(ranks, arguments, expected):
    ranks(2).run(f"""import pytest
with pytest.warns(UserWarning, match={expected!r}):
    dist.init_process_group({arguments})
dist.destroy_process_group()""")
