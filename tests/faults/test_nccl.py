"""What is particular to NCCL: calls return early, connect at first use, and can be captured."""

import pytest

from nbdist import MismatchError, RankDiedError, RankError
from tests.faults.conftest import NCCL
from tests.faults.healthy import fails, press_stop, states, when
from tests.gpu.support import ON_ONE_GPU, on_nccl

BATCH = """def batch(sends=(), receives=()):
    ops = [dist.P2POp(dist.isend, tensor, peer) for tensor, peer in sends]
    ops += [dist.P2POp(dist.irecv, tensor, peer) for tensor, peer in receives]
    for work in dist.batch_isend_irecv(ops): work.wait()
large = torch.ones(2**24 if "Simulated" not in torch.cuda.get_device_name() else 2**16).to(device)
"""
CAPTURE = """graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x += 1
    dist.all_reduce(x)
"""


@pytest.fixture(scope="module", params=[NCCL])
def transport(request):
    return request.param


@pytest.fixture
def unused(ranks, healing):
    """`unused(n)` gives ranks on which nothing has been connected yet."""

    def get(n=2):
        ranks(n, fresh=True, **on_nccl(n))
        cluster = healing(n)
        cluster.run(BATCH)
        return cluster

    return get


def values(cluster, name="x"):
    return [tensor.flatten()[0].item() for tensor in cluster.pull(name)]


# Transfers.


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("call", ["send(x, 1)", "send(large, 1)", "recv(x, 1)"])
def test_a_lone_transfer(unused, call, used):
    cluster = unused()
    if used:
        cluster.run("for src in (0, 1): (dist.send if rank == src else dist.recv)(x, 1 - rank)")
    message = fails(MismatchError, cluster, f"if rank == 0: dist.{call}", [1])
    assert message.startswith(f"rank 0 waits in {call[:4]} for a tensor that rank 1 will never")


def test_the_stop_button_ends_a_first_send(unused):
    cluster = unused()
    with when(lambda: states(cluster) == ["waiting", "running"], press_stop):
        fails(KeyboardInterrupt, cluster, "time.sleep(1000) if rank else dist.send(x, 1)")


def test_a_chain_of_batches_whose_ends_have_one_transfer_each(unused):
    cluster = unused(3)
    cluster.run("batch([(x * (rank + 5), rank + 1)] * (rank < 2), [(x, rank - 1)] * (rank > 0))")
    assert values(cluster) == [1, 5, 6]


@pytest.mark.parametrize("used", [False, True])
def test_a_chain_of_batches_whose_last_rank_skips_its_part(unused, used):
    cluster = unused(4)
    code = "batch([(large.clone(), rank + 1)] * (rank < 3), [(large, rank - 1)] * (rank > 0))"
    if used:
        cluster.run(code)
    fails(MismatchError, cluster, f"if rank < 3: {code}", [3])


def test_a_batch_that_expects_one_tensor_too_many(unused):
    cluster = unused()
    fails(
        MismatchError,
        cluster,
        "batch([(x, 0)]) if rank else batch([], [(x, 1), (x.clone(), 1)])",
        [1],
    )


@pytest.mark.parametrize("used", [False, True])
def test_a_batch_does_not_meet_an_unbatched_transfer(unused, used):
    cluster = unused()
    if used:
        cluster.run("dist.send(x, 0) if rank else dist.recv(x, 1)")
        cluster.run("batch([(x, 0)]) if rank else batch([], [(x, 1)])")
    message = fails(MismatchError, cluster, "batch([(x, 0)]) if rank else dist.recv(x, 1)", [0, 1])
    assert "different batching" in message and "Batch both sides or neither" in message


def test_with_a_device_id_it_does_even_on_a_new_rank_and_a_subgroup(unused):
    cluster = unused()
    cluster.run("dist.init_process_group('nccl', device_id=device); dist.new_group();")
    fails(RankDiedError, cluster, "if rank: os._exit(1)", [1])
    cluster.run("""keep, x = 41, torch.full((4,), rank + 1.0, device=device)
for group in (None, dist.distributed_c10d._resolve_process_group("1")):
    if rank:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, x.mul_(3), 0, group)])[0].wait()
    else:
        dist.recv(x, 1, group)
dist.init_process_group("nccl")""")
    assert values(cluster) == [18, 18]


@pytest.mark.parametrize(("error", "slip"), [(RankError, "1 / 0"), (MismatchError, "pass")])
def test_a_batch_that_comes_after_the_abort_is_still_a_batch(unused, error, slip):
    code = f"""while rank == 0 and not dist.group.WORLD.dispatcher.log.down: time.sleep(0.01)
if rank == 0: batch([(x, 1)])
if rank == 1: batch([], [(x, 0), (x.clone(), 2)])
if rank == 2: {slip}"""
    assert "batching" not in fails(error, unused(3), code, [2])


@pytest.mark.parametrize("used", [False, True])
def test_transfers_that_wait_behind_each_other_are_a_cycle_with_a_remedy(unused, used):
    cluster = unused()
    if used:
        cluster.run("for src in (0, 1): (dist.send if rank == src else dist.recv)(x, 1 - rank)")
    code = "dist.isend(large.clone(), 1 - rank); dist.recv(large, 1 - rank)"
    message = fails(MismatchError, cluster, code, [0, 1])
    assert "cycle" in message and "use batch_isend_irecv" in message
    cluster.run("batch([(torch.full_like(large, rank), 1 - rank)], [(large, 1 - rank)])")
    assert values(cluster, "large") == [1, 0]


def test_a_collective_behind_a_batch_is_a_cycle(unused):
    code = """if rank == 0: dist.batch_isend_irecv([dist.P2POp(dist.irecv, x.clone(), 1)])
dist.all_reduce(x); x.tolist()"""
    assert "cycle" in fails(MismatchError, unused(), code, [0, 1])


def test_a_first_receive_does_not_hold_up_collectives_or_other_pairs(unused):
    cluster = unused(3)
    cluster.run("""y = x.clone()
if rank == 0: work = dist.irecv(y, 1); dist.send(x, 2)
if rank == 2: dist.recv(x, 0)
dist.all_reduce(x); x.tolist()
if rank == 1: dist.send(x, 0)
if rank == 0: work.get_future().wait()""")
    assert values(cluster, "y") == [3, 1, 1]


def test_several_communicators_in_flight(unused):
    cluster = unused(4)
    cluster.run("""mesh = dist.device_mesh.init_device_mesh("cuda", (2, 2))
groups = [mesh.get_group(0), mesh.get_group(1), None]
tensors = [large * rank for _ in groups]
works = [dist.all_reduce(t, group=g, async_op=True) for t, g in zip(tensors, groups)]
for work in reversed(works): work.wait()
sums = [tensor[0].item() for tensor in tensors]""")
    assert cluster.pull("sums") == [[2, 1, 6], [4, 1, 6], [2, 5, 6], [4, 5, 6]]
    code = "assert rank < 3\nfor g in groups: dist.all_reduce(x.clone(), group=g, async_op=True)\n"
    fails(RankError, cluster, code + "torch.cuda.synchronize()", [3])


# Where the main thread is blocked.

FILL_THE_CACHE = "torch.empty(2**26, dtype=torch.uint8, device=device)\n"
BLOCKS = {
    "empty_cache": "torch.cuda.empty_cache()",
    "the accelerator's empty_cache": "torch.accelerator.empty_cache()",
    "synchronize": "torch.cuda.synchronize()",
    "the accelerator's synchronize": "torch.accelerator.synchronize()",
}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("error", [RankError, MismatchError])
def test_a_rank_that_waits_for_the_whole_device(cluster, block, async_op, error):
    calls = f"dist.all_reduce(x, async_op={async_op}); {BLOCKS[block]}"
    fault = f"assert rank == 0\n{calls}" if error is RankError else f"if rank == 0: {calls}"
    fails(error, cluster, f"{FILL_THE_CACHE}dist.all_reduce(x)\n{fault}", [1])


def test_a_rank_whose_launches_have_filled_the_queue(cluster):
    fails(RankError, cluster, "assert rank == 0\nwhile True: dist.all_reduce(x); x += 1", [1])


def test_garbage_that_holds_tensors_does_not_stop_the_reports(cluster):
    code = f"""assert rank == 0
import gc
{FILL_THE_CACHE}dist.all_reduce(x)
for _ in range(10): cycle = [x.clone()]; cycle.append(cycle)
del cycle
usual = gc.get_threshold()
try: gc.set_threshold(50, 1, 1); torch._C._cuda_emptyCache()
finally: gc.set_threshold(*usual)"""
    fails(RankError, cluster, code, [1])


def test_emptying_the_cache_beside_a_first_receive_is_no_fault(unused):
    cluster = unused()
    cluster.run(f"{FILL_THE_CACHE}if rank == 0: work = dist.irecv(x, 1); torch.cuda.empty_cache()")
    cluster.run("dist.send(x * 7, 0) if rank else work.wait();")
    assert values(cluster) == [7, 1]


def test_a_trace_reads_no_memory_while_a_thread_holds_the_allocator(cluster, tmp_path):
    cluster.run(f"{FILL_THE_CACHE}y = x.clone(); dist.all_reduce(y)")
    code = f"""import pathlib, threading, time
passed, deadline = pathlib.Path({str(tmp_path / "passed")!r}), time.monotonic() + 20
while rank == 1 and not passed.exists() and time.monotonic() < deadline:
    time.sleep(0.05)
in_time = rank == 0 or passed.exists()
work = dist.all_reduce(y, async_op=True)
if rank == 0:
    freeing = threading.Thread(target=torch.cuda.empty_cache)
    freeing.start(); time.sleep(0.5)
    with torch.profiler.record_function("an edge, at which memory would be read"):
        passed.touch()
    freeing.join()
work.wait();"""
    cluster.run(code, trace=True)
    assert all(cluster.pull("in_time"))


def test_the_code_after_an_aborted_synchronize_does_not_run(cluster):
    code = "assert rank == 0\ndist.all_reduce(x, async_op=True); torch.cuda.synchronize(); keep = 0"
    assert "The tensor in all_reduce on rank 0 may be partly written" in fails(
        RankError, cluster, code, [1]
    )


def test_a_device_side_assert_releases_the_others(ranks, transport):
    cluster = ranks(2, **on_nccl(2))
    code = """x = torch.ones(4, device=device)
index = torch.tensor([9 * rank], device=device)
torch.cuda._sleep(200_000_000); x[index] = 2
dist.all_reduce(x); x.tolist()"""
    assert "`%dist restart --ranks 1`" in fails(RankError, cluster, code, [1])
    cluster.restart(ranks=1)
    cluster.run("y = torch.ones(1, device=device); dist.all_reduce(y)")
    assert values(cluster, "y") == [2, 2]


def test_a_groups_timeout_ends_the_wait_and_not_the_rank(cluster):
    code = """import datetime
hasty = dist.new_group(timeout=datetime.timedelta(seconds=1))
if rank: time.sleep(3)
else: dist.all_reduce(x, group=hasty); torch.cuda.synchronize()"""
    assert "longer than its group's timeout" in fails(RankError, cluster, code, [0])
    cluster.run("dist.destroy_process_group(hasty)")


def test_only_one_rank_runs_backward(cluster):
    cluster.run("net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))")
    message = fails(MismatchError, cluster, "loss = net(x).sum()\nif rank: loss.backward()", [0])
    assert "rank 1   line 2   if rank: loss.backward()" in message
    cluster.run("del net, loss; import gc; gc.collect();")


# Graphs.


def test_a_graph_replays_its_calls(cluster):
    # Reports go out during the capture, while the call before it is still open.
    cluster.run(f"dist.all_reduce(x)\n{CAPTURE}    time.sleep(0.3)\ngraph.replay(); graph.replay()")
    assert values(cluster) == [14, 14]
    cluster.run("graph.replay() if rank else dist.all_reduce(x)\ndel graph")
    assert values(cluster) == [29, 29]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (RankError, "assert rank == 0\ndist.all_reduce(x)"),
        (RankError, "assert rank == 0\ngraph.replay(); x.tolist()"),
        (MismatchError, "if rank == 0: graph.replay()"),
    ],
)
def test_a_fault_while_a_graph_is_alive(cluster, error, code):
    cluster.run(f"{CAPTURE}other = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(other): x *= 5")
    message = fails(error, cluster, code, [1])
    assert "The CUDA graph `graph` held calls of the old group" in message
    assert "`other`" not in message
    assert "Capture it again" in fails(RankError, cluster, "graph.replay()", [0, 1])
    cluster.run(f"x.fill_(1)\n{CAPTURE}graph.replay(); other.replay(); del graph, other")
    assert values(cluster) == [20, 20]


def test_a_call_works_after_a_capture_that_followed_a_completed_one(cluster):
    cluster.run("dist.all_reduce(x, async_op=True).wait(); x.tolist()")
    cluster.run("""graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    for _ in range(8): dist.all_reduce(x, async_op=True).wait()
dist.all_reduce(x); del graph""")
    assert values(cluster) == [4, 4]


def test_a_transfer_is_captured_once_it_has_run(unused):
    cluster = unused()
    transfer = "dist.send(x.add_(1), 1) if rank == 0 else dist.recv(x, 0)"
    capture = f"graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph): {transfer}"
    assert "Run it once before capturing" in fails(RankError, cluster, capture, [0, 1])
    cluster.run(f"{transfer}\n{capture}\ngraph.replay(); graph.replay(); x.tolist(); del graph")
    assert values(cluster) == [4, 4]


def test_ranks_that_share_a_gpu_refuse_a_capture(ranks, transport):
    code = f"x = torch.ones(4, device=device)\n{CAPTURE}"
    assert "only NCCL's calls can" in fails(RankError, ranks(2, **ON_ONE_GPU), code, [0, 1])


# Bad input.


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("all_reduce(x.int(), dist.ReduceOp.BOR)", "NCCL cannot take the bor of int32"),
        ("all_reduce(x.short())", "NCCL cannot take the sum of int16"),
        ("recv(x)", "Give recv a `src`"),
        ("isend(x, rank)", "itself only through batch_isend_irecv"),
        pytest.param(
            "all_reduce(x.to(3))", "on cuda:3, but this rank's GPU is", marks=pytest.mark.simulator
        ),
    ],
)
def test_what_nccl_cannot_do_is_refused_before_it_begins(cluster, call, words):
    generation = "generation = dist.group.WORLD.dispatcher.world.generation"
    cluster.run(generation)
    before = cluster.pull("generation")
    assert words in fails(RankError, cluster, f"dist.{call}", [0, 1])
    cluster.run(generation)
    assert cluster.pull("generation") == before
