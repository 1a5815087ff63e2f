"""A rank's process ends."""

import os
import signal

import pytest

from nbdist import RankDiedError
from tests.faults.healthy import fails, remedy, states
from tests.support.leaks import wait_until


def assert_replaced(cluster, victims):
    cluster.run("kept = 'keep' in globals(); keep = 41")
    assert [rank for rank, kept in enumerate(cluster.pull("kept")) if not kept] == victims


@pytest.mark.parametrize("victim", [0, 1])
def test_sigkill_in_a_cell(cluster, victim):
    code = f"if rank == {victim}: os.kill(os.getpid(), signal.SIGKILL)\ndist.all_reduce(x)"
    message = fails(RankDiedError, cluster, code, [victim])
    assert message.startswith(f"rank {victim} was killed by SIGKILL.")
    assert "out of memory" in message
    assert f"rank {victim} is a new, empty process" in message
    assert_replaced(cluster, [victim])


def test_a_plain_model_is_handed_to_the_new_rank_and_to_no_other(healing):
    cluster = healing(3)
    cluster.run("stage = torch.nn.Linear(1, 1 + rank)\nif rank == 0: own = torch.nn.Linear(1, 1)")
    cluster.run(remedy(fails(RankDiedError, cluster, "if rank == 1: os._exit(1)", [1])))
    assert [stage.out_features for stage in cluster.pull("stage")] == [1, 1, 3]
    cluster.run("keep, stage, own = 41, None, None")


def test_a_segfault_comes_with_its_stack(cluster):
    code = """import ctypes
def crash():
    ctypes.string_at(0)
dist.barrier() if rank else crash()"""
    message = fails(RankDiedError, cluster, code, [0])
    assert "rank 0 was killed by SIGSEGV" in message
    assert "line 3, in crash\n    ctypes.string_at(0)" in message
    assert "memory" not in message and "thread" not in message
    assert_replaced(cluster, [0])


@pytest.mark.parametrize(
    ("start", "where"),
    [
        (
            "threading.Thread(target=lambda: ctypes.string_at(0)).start()",
            r"a background thread:\n  cell \d+, line 3, in <lambda>",
        ),
        (
            "libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.strlen, None)",
            "a thread that runs no Python",
        ),
    ],
)
def test_a_segfault_on_another_thread_is_not_blamed_on_the_main_one(ranks, start, where):
    cluster = ranks(2, fresh=True)
    code = f"import ctypes, threading\nlibc = ctypes.CDLL(None)\n{start}; threading.Event().wait()"
    with pytest.raises(RankDiedError, match=f"(?s)It happened in {where}.*main thread was at:"):
        cluster.run(code, ranks=1)


def test_between_cells(cluster):
    os.kill(cluster.status()[0].pid, signal.SIGKILL)
    wait_until(lambda: states(cluster) == ["dead", "idle"])
    assert "This cell was not run." in fails(RankDiedError, cluster, "keep = 0", [0])
    assert cluster.pull("keep", rank=1) == 41
    assert_replaced(cluster, [0])


def test_every_rank_at_once(cluster):
    message = fails(RankDiedError, cluster, "os._exit(7)", [0, 1])
    assert "exited with code 7" in message
    assert_replaced(cluster, [0, 1])


def test_the_new_rank_takes_its_groups(healing):
    cluster = healing(4)
    cluster.run("""dist.destroy_process_group(dist.new_group())
pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
names = [pair.group_name]""")
    fails(RankDiedError, cluster, "if rank == 2: os._exit(1)\ndist.all_reduce(x, group=pair)", [2])
    assert_replaced(cluster, [2])
    cluster.push({"names": cluster.pull("names", rank=3)}, ranks=2)
    cluster.run("""pair = dist.distributed_c10d._resolve_process_group(names[0])
later = dist.new_group([1, 2])
y = torch.tensor([rank], device=device)
dist.all_reduce(y, group=pair)
if rank in (1, 2): dist.all_reduce(y, group=later)""")
    assert [y.item() for y in cluster.pull("y")] == [1, 6, 6, 5]
    cluster.run("for group in (pair, later): dist.destroy_process_group(group)")
