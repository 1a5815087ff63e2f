"""The user's threads and futures: their calls outlast others' faults, and hide none."""

import pytest

from nbdist import MismatchError, RankError
from tests.faults.conftest import NCCL, NOT_ON_IPC
from tests.faults.healthy import fails

THREADS = "import asyncio, datetime, threading, concurrent.futures as futures"


@pytest.fixture(scope="module", params=NOT_ON_IPC)
def transport(request):
    return request.param


@pytest.fixture
def cluster(cluster):
    cluster.run(f"{THREADS}\nown = dist.new_group(backend='gloo'); go = threading.Event()")
    yield cluster
    cluster.run("go.set(); dist.destroy_process_group(own)")


@pytest.mark.parametrize(
    ("kind", "slip"),
    [
        (RankError, "dist.barrier(); typo"),
        (RankError, "assert rank; dist.all_reduce(x)"),
        (MismatchError, "if rank: dist.all_reduce(x)"),
    ],
)
def test_a_background_save_outlasts_a_fault(cluster, tmp_path, kind, slip):
    cluster.run(f"""import torch.distributed.checkpoint as dcp
class Slow(dcp.FileSystemWriter):
    def write_data(self, *args):
        if rank: go.wait()
        return super().write_data(*args)
writer = Slow({str(tmp_path)!r})
saving = dcp.async_save({{"x": x * 5}}, storage_writer=writer, process_group=own)""")
    assert "thread" not in fails(kind, cluster, slip)
    cluster.run(f"""go.set(); saving.result()
dcp.load(loaded := {{"x": torch.zeros(4)}}, checkpoint_id={str(tmp_path)!r})
assert loaded["x"].tolist() == [5] * 4""")


HELD_UP = """def work():
    dist.barrier(own); began.set(); go.wait()
    {}
    dist.barrier(own)
began = threading.Event(); result = futures.ThreadPoolExecutor().submit(work); began.wait()
if rank == 0: dist.all_reduce(x.clone())
go.set()
"""


@pytest.mark.parametrize(
    ("wait", "then", "kind"),
    [
        ("x.tolist()", "pass", MismatchError),
        ("x.tolist()", "assert rank == 0", RankError),
        ("torch.cuda.current_stream().synchronize()", "result.result()", MismatchError),
        ("torch.cuda.current_stream().synchronize()", "assert rank; result.result()", RankError),
        ("torch.cuda.synchronize()", "result.result()", MismatchError),
    ],
)
@pytest.mark.parametrize("transport", [NCCL])
def test_a_thread_behind_a_stuck_kernel_holds_back_no_verdict(cluster, wait, then, kind):
    cluster.run("dist.all_reduce(x.clone())")  # A first call would block on the host.
    message = fails(kind, cluster, HELD_UP.format(wait) + then, timeout=15)
    if "result" in then:  # Rank 1's cell waited for its thread, so that had to be released.
        assert "barrier" in message
        cluster.run("result.exception();")
    else:
        assert "thread" not in message
        cluster.run("result.result()")


@pytest.mark.parametrize("transport", [NCCL])
def test_a_thread_that_uses_a_groups_gpus_may_yet_match_a_cells_call(cluster):
    cluster.run("""def work():
    dist.all_reduce(x); began.set(); time.sleep(1); dist.all_reduce(x)
began = threading.Event()
if rank: result = futures.ThreadPoolExecutor().submit(work); began.wait()
else: dist.all_reduce(x); dist.all_reduce(x)""")
    cluster.run("rank and result.result(); assert x.tolist() == [4] * 4")


def test_threads_that_are_in_the_middle_of_their_calls_outlast_a_fault(cluster):
    cluster.run("""def work():
    done = False
    while not done:
        dist.all_reduce(done := torch.tensor(int(go.is_set())), group=own)""")
    code = """go.clear(); result = futures.ThreadPoolExecutor().submit(work)
dist.all_reduce(torch.ones(3 + rank, device=device))"""
    for _ in range(8):  # Each fault finds them at another point.
        assert "thread" not in fails(MismatchError, cluster, code)
        cluster.run("go.set(); result.result()")


def test_a_thread_whose_call_a_fault_ends_is_named_and_gets_an_error(cluster):
    code = """assert rank == 0
pool = futures.ThreadPoolExecutor(thread_name_prefix="saver")
result = pool.submit(dist.barrier, own)"""
    message = fails(RankError, cluster, code, [1])
    assert "The barrier of thread 'saver_0' was ended on rank 0" in message
    cluster.run("assert type(result.exception()) is nbdist.DistributedError", ranks=0)
    cluster.run("dist.barrier(own)")


def test_a_thread_between_two_calls_cannot_go_on_out_of_step(cluster):
    cluster.run("""began = threading.Event()
def work():
    dist.barrier(own); began.set()
    while not go.is_set(): time.sleep(0.01)
    dist.barrier(own)
result = futures.ThreadPoolExecutor(thread_name_prefix="saver").submit(work)
began.wait();""")
    message = fails(RankError, cluster, "if rank: dist.barrier(own, async_op=True)\n1/0", [0, 1])
    assert "The group of thread 'saver_0' was re-formed on ranks 0-1" in message
    cluster.run("go.set(); assert 'no longer meet' in str(result.exception())")


@pytest.mark.parametrize(
    ("kind", "slip"),
    [
        (MismatchError, "if rank == 0: dist.barrier()"),
        (RankError, "assert not rank; dist.barrier()"),
    ],
)
def test_an_idle_thread_holds_back_no_verdict(cluster, kind, slip):
    fails(kind, cluster, f"await asyncio.to_thread(dist.barrier, own)\n{slip}", [1])


@pytest.mark.parametrize(
    "wait",
    [
        "futures.ThreadPoolExecutor().submit(dist.barrier, own).result()",
        "await asyncio.to_thread(dist.barrier, own)",
    ],
)
def test_a_cell_that_waits_for_its_thread_is_released(cluster, wait):
    fails(RankError, cluster, f"assert rank == 0\n{wait}", [1])


def test_a_thread_that_has_yet_to_make_its_call_is_no_fault(cluster):
    cluster.run("""def work():
    time.sleep(rank * 0.8)
    dist.barrier(own)
result = futures.ThreadPoolExecutor().submit(work)
if rank == 0: result.result()""")
    cluster.run("result.result()")


@pytest.mark.parametrize(
    "wait",
    [
        "work.wait(datetime.timedelta(minutes=30))",
        "work.wait(datetime.timedelta(seconds=20))",
        "while not work.is_completed(): time.sleep(0.01)\nkeep = None",
        "torch.futures.wait_all([work.get_future()])[0][0].tolist()",
    ],
)
def test_every_kind_of_wait_is_released(cluster, wait):
    code = f"assert rank == 0\nwork = dist.all_reduce(x, async_op=True)\n{wait}"
    assert "did not complete" not in fails(RankError, cluster, code, [1], timeout=15)


def test_a_future_left_open_is_not_taken_for_the_one_that_is_awaited(cluster):
    cluster.run("""def slowly(future):
    time.sleep(0.1)
on_host = torch.ones(4)
if rank == 0: early = dist.all_reduce(on_host, group=own, async_op=True).get_future()
time.sleep(0.05 * rank)
dist.all_reduce(x, async_op=True).get_future().then(slowly).wait()
if rank == 0: time.sleep(0.8)
dist.barrier()
early.wait() if rank == 0 else dist.all_reduce(on_host, group=own)
assert on_host.tolist() == [2] * 4""")
