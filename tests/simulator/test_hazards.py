"""Stock torch meets, on the simulator, the faults that nbdist has to keep away from its users."""

import ctypes
import itertools
import os
import signal
import threading
import time
from concurrent import futures
from functools import partial

import pytest
import torch

from tests.gpu.support import in_small_container, needs_gpu
from tests.simulator.stock import IS_NEW_BACKEND, Pair, blocks_in, in_new_process, on, ones

pytestmark = [*needs_gpu, pytest.mark.simulator]


def connect_a_pair():
    try:
        print(Pair().both(lambda rank: "connected"))
    except RuntimeError as error:
        print(" ".join(str(error).split()))


@pytest.mark.parametrize(("at_first_use", "words"), [("1", "connected"), ("0", "in /dev/shm")])
def test_connecting_everything_at_once_fills_a_containers_shared_memory(at_first_use, words):
    ended = in_new_process(connect_a_pair, *in_small_container(), NCCL_RUNTIME_CONNECT=at_first_use)
    assert words in ended[1]


def test_a_communicator_and_each_algorithm_take_gpu_memory(pair):
    ones(0, 2**15), ones(0)  # So that torch's own cache does not grow below.
    before, ranks = torch.cuda.mem_get_info(0)[0], pair()
    one_algorithm = torch.cuda.mem_get_info(0)[0]
    ranks.both(partial(ranks.sum, count=2**15))
    assert before > one_algorithm > torch.cuda.mem_get_info(0)[0]


def test_an_abort_lets_a_peers_call_succeed_with_garbage(pair):
    ranks = pair()
    ranks.start_sum(0)
    ranks.ranks[0].abort()
    assert on(1, partial(ranks.sum, 1)).result() > 1e30


def send_and_end():
    """Between two hosts. Prints what arrives."""
    ranks = Pair(connected=False)
    os.environ["NCCL_HOSTID"] = "first"
    first = on(0, partial(ranks.sum, 0))
    blocks_in("ncclCommInitRank", first)
    time.sleep(0.2)
    os.environ["NCCL_HOSTID"] = "second"
    on(1, partial(ranks.sum, 1)).result()
    ranks.both(ranks.transfer_in_batch)
    received = on(1, partial(ranks.transfer_in_batch, 1))
    blocks_in("an NCCL kernel", received)
    on(
        0, lambda: (ranks.transfer_in_batch(0), getattr(ranks.ranks[0], os.environ["END"])())
    ).result()
    time.sleep(0.5)
    print(received.result() if received.done() else "nothing")


@pytest.mark.parametrize(("end", "arrives"), [("shutdown", "5.0"), ("abort", "nothing")])
def test_an_abort_drops_a_send_that_has_completed(end, arrives):
    assert in_new_process(send_and_end, END=end) == (0, arrives)


def abort_under_a_thread():
    ranks = Pair()
    inside = on(0, partial(ranks.start_sum, 0, 2**15))
    blocks_in("connecting", inside)
    if os.environ["FIRST"] == "revoke":
        ctypes.CDLL(None).ncclCommRevoke(ctypes.c_void_p(ranks.ranks[0]._comm_ptr()), 0)
        assert inside.exception()
    ended, _ = futures.wait([on(0, ranks.ranks[0].abort)], timeout=2)
    print("aborted" if ended else "blocked")


def test_an_abort_under_a_thread_fails_unless_a_revoke_has_got_it_out():
    words = "simulator: a communicator was aborted under a thread that is using it"
    # The new backend never gets that far: the thread holds a lock that its abort needs.
    expected = (0, "blocked") if IS_NEW_BACKEND else (signal.SIGABRT, words)
    assert in_new_process(abort_under_a_thread, FIRST="abort") == expected
    can_revoke = torch.cuda.nccl.version() >= (2, 28)
    assert hasattr(ctypes.CDLL(None), "ncclCommRevoke") == can_revoke
    if can_revoke:
        assert in_new_process(abort_under_a_thread, FIRST="revoke") == (0, "aborted")


def broadcast_from_null():
    comm, stream = ctypes.c_void_p((ranks := Pair()).ranks[0]._comm_ptr()), None
    time.sleep(1)  # While the watchdog has calls to ask about, the error would end the process.
    status = ctypes.CDLL(None).ncclBcast(None, ctypes.c_size_t(4), 0, 0, comm, stream)
    errors = [on(0, use).exception() for use in (torch.cuda.synchronize, torch.cuda.synchronize)]
    print(status, ["illegal memory access" in str(error) for error in errors], bool(ranks))


def test_a_bad_pointer_is_accepted_and_then_spoils_every_call():
    assert in_new_process(broadcast_from_null) == (0, "0 [True, True] True")


def launch_into_a_full_queue():
    """Prints the longest time for which another thread could not run."""
    driver, ticks = ctypes.CDLL(None), [time.monotonic()]
    driver.simulator_empty_kernel.restype = ctypes.c_void_p
    kernel, stream = driver.simulator_empty_kernel(), torch.cuda.current_stream().cuda_stream

    def tick():
        while True:
            time.sleep(0.01)
            ticks.append(time.monotonic())

    threading.Thread(target=tick, daemon=True).start()
    torch.cuda._sleep(3_000_000_000)
    for _ in range(1100):
        torch._C._StaticCudaLauncher._launch_kernel(kernel, 1, 1, 1, 1, 0, "i", (0,), stream)
    time.sleep(0.05)
    print(max(later - earlier for earlier, later in itertools.pairwise(ticks)))


def test_inductors_own_launcher_holds_the_gil_while_the_queue_is_full():
    assert float(in_new_process(launch_into_a_full_queue)[1]) > 1


def list_gpus():
    torch.cuda.init()
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # Too late.
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    print([gpu.uuid.bytes[15] - 1 for gpu in gpus])


@pytest.mark.parametrize(("visible", "gpus"), [("3,1", "[3, 1]"), ("2,9,1", "[2]")])
def test_cuda_visible_devices_renumbers_the_gpus_once(visible, gpus):
    assert in_new_process(list_gpus, CUDA_VISIBLE_DEVICES=visible) == (0, gpus)


def test_a_thread_in_a_pageable_copy_stalls_anothers_copy_on_any_stream():
    x, side, pinned = ones(0), torch.cuda.Stream(0), torch.zeros(ones(0).shape).pin_memory()

    def copy_aside():
        with torch.cuda.stream(side):
            pinned.copy_(x, non_blocking=True)
            side.synchronize()
        return slept.query()

    torch.cuda.synchronize(0)
    torch.cuda._sleep(10**9)
    slept = torch.cuda.current_stream(0).record_event()
    assert not on(0, copy_aside).result()
    blocks_in("cudaStreamSynchronize", listing := on(0, x.tolist))
    assert on(0, copy_aside).result() and listing.result()
