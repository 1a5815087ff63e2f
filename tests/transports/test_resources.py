"""Memory, descriptors and processes: what is used, what is left, and what happens without them."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from nbdist.group.calls import ANY_SOURCE
from nbdist.group.transports import native
from nbdist.group.transports.base import Aborted, TransportContext, Unavailable
from tests.transports.threads import CPU, OPENERS, issue, members, recv, run, send, together

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


def mapped_bytes():
    return sum(m.size for m in psutil.Process().memory_maps() if "memfd:nbdist-" in m.path)


def sum_of_ones(transports, count=100_000):
    tensors = [torch.ones(count) for _ in transports]
    together(len(transports), lambda r: run(transports[r], "all_reduce", [tensors[r]], op="sum"))
    return torch.cat(tensors).unique().tolist()


@contextmanager
def forked(action):
    """Gives the id of a child that runs `action`, and exits with what that returns."""
    if (pid := os.fork()) == 0:
        try:
            os._exit(action())
        finally:
            os._exit(99)
    try:
        yield pid
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def exit_code(pid):
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


@contextmanager
def files_limited_to(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("size", [1, 2, 16])
def test_shared_memory_is_under_4_mib_a_rank_whatever_the_tensor(size):
    before = mapped_bytes()
    with members(size) as transports:
        assert sum_of_ones(transports, 2**21) == [size]
        segment = (mapped_bytes() - before) / size  # Each of these ranks has mapped it here.
        assert 0 < segment / size <= 4 * 2**20


@pytest.mark.parametrize("kind", ["native", "emulated-gpu", "staged"])
def test_hundreds_of_aborted_groups_leave_nothing(kind):
    def round_trip():
        with members(2, OPENERS[kind]) as pair:
            issue(pair[0], "barrier")
            return recv(pair[1], torch.ones(1), 0)

    def held():
        return psutil.Process().num_fds(), threading.active_count(), mapped_bytes()

    round_trip()
    before = held()
    kept = [round_trip() for _ in range(200)]  # As a user's old handles would be.
    assert all(now <= then for now, then in zip(held(), before, strict=True))
    assert all(isinstance(pending.error, Aborted) for pending in kept)


def test_a_transfer_that_nobody_holds_keeps_its_tensor_until_its_group_closes():
    with members(2) as pair:
        tensors = [torch.full((1000,), n) for n in range(2)]
        gone = [weakref.ref(tensor) for tensor in tensors]
        while tensors:
            send(pair[0], tensors.pop(), 1)
        assert all(each() is not None for each in gone)
        recv(pair[1], got := torch.zeros(1000, dtype=torch.int64), 0).wait()
        assert (got == 1).all()
    assert all(each() is None for each in gone)


def test_a_gpu_buffer_outlives_its_owner_until_its_readers_have_gone():
    def buffers():  # Only an emulated GPU buffer keeps its descriptor.
        links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        return sum("memfd:nbdist-" in link for link in links)

    with members(2, OPENERS["emulated-gpu"]) as pair:
        both = buffers()
        pair[0].close()
        assert buffers() == both
        pair[1].close()
        assert buffers() == both - 2


@pytest.mark.parametrize("wait", ["collective", "send", "recv", "any-source"])
def test_a_dead_peer_ends_a_wait_and_leaves_no_name_behind(wait, tmp_path):
    def context(rank):
        return TransportContext(dist.FileStore(str(tmp_path / "store"), -1), rank, 2, CPU, 30)

    def peer():
        transport = native.open_host(context(0))
        run(transport, "barrier")
        signal.pause()

    with forked(peer) as pid:
        transport = native.open_host(context(1))
        run(transport, "barrier")
        files = {m.path for m in psutil.Process(pid).memory_maps() if "nbdist-" in m.path}
        assert files and not any(os.path.exists(path) for path in files)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(Aborted, match="rank 0 has ended"):
            if wait == "collective":
                run(transport, "barrier")
            elif wait == "send":
                send(transport, torch.ones(1), 0).wait()
            else:
                recv(transport, torch.ones(1), 0 if wait == "recv" else ANY_SOURCE).wait()
        transport.close()


def test_a_forked_child_holds_no_memory_and_can_do_no_harm():
    def child():
        assert mapped_bytes() == 0
        with pytest.raises(Aborted, match="forked child"):
            run(pair[1], "barrier")
        for transport in pair:
            transport.abort()
            transport.close()
        return 0

    with members(2) as pair:
        tensor = torch.zeros(1)
        pending = recv(pair[0], tensor, 1)
        with forked(child) as pid:
            assert exit_code(pid) == 0
        send(pair[1], torch.ones(1), 0).wait()
        pending.wait()
        assert tensor == 1 and sum_of_ones(pair) == [2]


def test_buffers_shrink_when_memory_is_short():
    with files_limited_to(2**20), members(2) as pair:
        assert all("shrunk to 384 KiB" in transport.note for transport in pair)
        assert sum_of_ones(pair) == [2]


def test_every_member_hears_that_there_is_no_memory_at_all():
    store = dist.HashStore()
    with files_limited_to(4096):
        errors = together(3, lambda rank: native.open_host(TransportContext(store, rank, 3, CPU)))
    assert all(type(error) is Unavailable and "cannot reserve" in str(error) for error in errors)


def test_all_stage_through_the_host_if_one_cannot_use_its_gpu():
    from nbdist import _native

    def opener(context):
        if context.rank == 0:
            return native.open_shared_gpu(context, _native.emulated_runtime())
        return native.open_shared_gpu(
            TransportContext(context.store, 1, 2, torch.device("cpu", 99))
        )

    with members(2, opener) as pair:
        assert pair[0].note == pair[1].note and "staged through the host" in pair[0].note
        assert sum_of_ones(pair) == [2]


def test_a_full_dev_shm_does_not_matter():
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    code = f"""
import shutil
from tests.transports.{Path(__file__).stem} import members, sum_of_ones
with members(2) as pair:
    print(shutil.disk_usage("/dev/shm").free, sum_of_ones(pair), repr(pair[0].note))
"""
    script = 'mount -t tmpfs -o size=4k none /dev/shm && echo full >/dev/shm/full && exec "$@"'
    command = [*private, "sh", "-c", script, "sh", sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout == "0 [2.0] ''\n", done.stderr
