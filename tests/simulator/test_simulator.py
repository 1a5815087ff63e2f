"""Stock torch on the simulator hangs and fails where README.md's sources say that it does.

Ranks here are threads, each on a GPU of its own. Nothing of nbdist's is involved.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from tests.gpu.support import needs_gpu
from tests.simulator.stock import IS_NEW_BACKEND, Pair, blocks_in, in_new_process, on, ones

pytestmark = [*needs_gpu, pytest.mark.simulator]
LONG_KERNEL = partial(torch.cuda._sleep, 400_000_000)


def last_words(code):
    """The signal that ends a process that runs `code`, and what it says."""
    script = f"import ctypes\ncuda = ctypes.CDLL('libcuda.so.1')\n{code}"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return -ended.returncode, ended.stderr.strip()


# CUDA.


@pytest.mark.parametrize("name", ["cudaMallocManaged", "ncclCommSplit", "cuMemCreate"])
def test_what_is_not_written_fails_by_name(name):
    assert last_words(f"cuda.{name}()") == (signal.SIGABRT, f"simulator: {name} is not written")


def test_the_host_cannot_read_device_memory():
    code = "at = ctypes.c_void_p(); cuda.cudaMalloc(ctypes.byref(at), 8); ctypes.string_at(at, 8)"
    assert last_words(code) == (signal.SIGSEGV, "")


def test_a_forked_child_cannot_use_cuda():
    code = "import os\ncuda.cudaSetDevice(0)\nif not os.fork(): os._exit(cuda.cudaSetDevice(0))\n"
    code += "os._exit(os.waitstatus_to_exitcode(os.wait()[1]))"
    assert last_words(code) == (-3, "")  # cudaErrorInitializationError


def test_a_copy_to_registered_memory_returns_at_once():
    runtime, host, ones = torch.cuda.cudart(), torch.zeros(4096), torch.ones(4096, device="cuda")
    assert not int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    LONG_KERNEL()
    assert not host.copy_(ones, non_blocking=True).any()
    torch.cuda.synchronize()
    assert host.all() and not int(runtime.cudaHostUnregister(host.data_ptr()))


def test_streams_run_later_in_order_and_apart():
    tensor, side = ones(0), torch.cuda.Stream(0)
    torch.cuda.synchronize(0)
    with torch.cuda.stream(side):
        LONG_KERNEL()
        tensor.add_(1).mul_(5)
    assert (tensor.tolist(), side.query()) == ([1] * 4, False)
    torch.cuda.current_stream(0).wait_stream(side)
    assert tensor.tolist() == [10] * 4


def test_operators_give_the_cpus_numbers():
    def gradient(device):
        torch.manual_seed(0)
        layers = torch.nn.Embedding(9, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 3)
        model = torch.nn.Sequential(*layers).to(device)
        labels = torch.tensor([2, 0, 1], device=device)
        torch.nn.functional.cross_entropy(model(labels * 3), labels).backward()
        return model[0].weight.grad.cpu()

    assert gradient(1).equal(gradient("cpu")) and gradient(1).any()


def test_random_numbers_follow_the_gpus_generator_alone():
    torch.manual_seed(3)
    state, draw = torch.get_rng_state(), lambda: torch.nn.functional.dropout(ones(0, 99)).tolist()
    first, second = draw(), draw()
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(3)
    assert draw() == first != second


def test_another_devices_tensor_or_stream_is_an_error(pair):
    with pytest.raises(RuntimeError, match="same device"):
        ones(0) + ones(1)
    nccl, comm = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(pair().ranks[0]._comm_ptr())

    def broadcast(tensor, stream):
        data, handle = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(stream.cuda_stream)
        return nccl.ncclBcast(data, ctypes.c_size_t(4), 0, 0, comm, handle)

    assert broadcast(ones(0), torch.cuda.Stream(1)) == 5  # ncclInvalidUsage


def test_memory_runs_out_and_comes_back():
    allocate = partial(torch.empty, torch.cuda.mem_get_info(3)[0] // 3 * 2, dtype=torch.uint8)
    held = allocate(device=3)
    with pytest.raises(torch.OutOfMemoryError):
        allocate(device=3)
    del held
    assert allocate(device=3).numel()
    torch.cuda.empty_cache()


def query_during_a_capture():
    event, tensor = torch.cuda.current_stream(0).record_event(), ones(0)
    with pytest.raises(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor += 1
        assert "stream is capturing" in str(on(0, event.query).exception())
    print("spoiled")


def test_a_query_from_another_thread_spoils_a_capture():
    # After a failed capture, torch 2.10's allocator never frees memory again.
    assert in_new_process(query_during_a_capture) == (0, "spoiled")


# NCCL.


@pytest.mark.parametrize(
    ("connected", "place", "call"),
    [
        (False, "ncclCommInitRank", Pair.start_sum),
        (True, "connecting", partial(Pair.start_sum, count=2**15)),  # Another algorithm.
        # The old backend gives a pair a communicator of its own.
        (True, "connecting" if IS_NEW_BACKEND else "ncclCommInitRank", Pair.transfer),
    ],
)
def test_a_first_use_blocks_on_the_host_until_the_peer_comes(pair, connected, place, call):
    ranks = pair(connected=connected)
    first = on(0, lambda: call(ranks, 0))
    blocks_in(place, first)
    on(1, lambda: call(ranks, 1)).result()
    first.result()


def abort_behind_a_first_send():
    """Prints how the send ended, and how long after its start the abort did."""
    ranks, began = Pair(blocking=0), time.monotonic()
    send = on(0, partial(ranks.transfer, 0))
    blocks_in("ncclCommInitRank", send)
    on(0, ranks.ranks[0].abort).result()
    seconds = time.monotonic() - began
    print(send.exception(), seconds, sep="\n", flush=True)
    os._exit(0)


@pytest.mark.skipif(IS_NEW_BACKEND, reason="only the old backend has that lock")
def test_an_abort_waits_for_the_lock_that_a_nonblocking_first_send_holds(monkeypatch):
    # The peer never comes, or torch's send would go on to use what its abort is freeing.
    # torch reads this timeout once, so it takes a new process.
    monkeypatch.setenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "3")
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    code = "from tests.simulator.test_simulator import abort_behind_a_first_send as run; run()"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100)
    assert printed.startswith("NCCL timeout") and float(printed.splitlines()[-1]) >= 3


def test_a_small_send_completes_alone_and_a_large_one_does_not(pair):
    ranks = pair()
    assert ranks.both(ranks.transfer) == [5, 5]
    assert ranks.transfer(0) == 5
    large = on(0, partial(ranks.transfer, 0, 2**20))
    blocks_in("an NCCL kernel", large)
    assert [ranks.transfer(1), ranks.transfer(1, 2**20), large.result()] == [5, 5, 5]


@pytest.mark.parametrize(
    ("place", "action"),
    [("cudaDeviceSynchronize", torch.cuda.synchronize), ("cudaFree", torch.cuda.empty_cache)],
)
def test_the_device_waits_for_a_stuck_kernel(pair, place, action):
    ranks = pair()
    torch.cuda.empty_cache()
    torch.empty(2**25, device=0)  # Too large for a segment that an earlier test still uses.
    tensor, peers = ranks.start_sum(0), ones(1)
    waiting = on(0, action)
    blocks_in(place, waiting)
    ranks.ranks[1].allreduce([peers])
    waiting.result()
    assert tensor.tolist() == [2] * 4


def test_calls_that_differ_hang_or_give_garbage_in_silence(pair):
    ranks = pair()
    floats, integers = ones(0), ones(1).int()
    for rank, tensor in enumerate([floats, integers]):
        ranks.ranks[rank].allreduce([tensor]).wait()
    assert integers[0].item() not in (1, 2)
    sums = [on(rank, partial(ranks.sum, rank, 4 + rank)) for rank in (0, 1)]
    blocks_in("an NCCL kernel", *sums)
    blocks_in("cudaStreamSynchronize", *sums)


def test_an_abort_lets_the_stream_run_on_with_garbage(pair):
    ranks = pair()
    doubled = ranks.start_sum(0) * 2
    ranks.ranks[0].abort()
    assert doubled.min().item() > 1e30


def test_an_abort_waits_for_another_communicators_kernel(pair):
    first, second = pair(), pair()
    second.start_sum(0)
    abort = on(0, first.ranks[0].abort)
    blocks_in("cudaFree", abort)
    second.ranks[0].abort()
    abort.result()


def test_a_graph_holds_its_communicator(pair):
    ranks, graph, tensor = pair(), torch.cuda.CUDAGraph(), ones(0)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        ranks.ranks[0].allreduce([tensor]).wait()
    graph.replay()
    assert (ranks.sum(1), tensor.tolist()) == (2, [2] * 4)
    abort = on(0, ranks.ranks[0].abort)
    blocks_in("reclaiming a communicator", abort)
    graph.reset()
    abort.result()


def test_two_ranks_on_one_gpu_are_refused(pair):
    ranks = pair(connected=False, gpus=[0, 0])
    attempts = [on(0, partial(each.allreduce, [ones(0)])) for each in ranks.ranks]
    assert all("using the same GPU" in str(attempt.exception()) for attempt in attempts)
