"""Where snapshots lie: what they outlive, how much they take, and what is not copied."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
import torch

import nbdist
from nbdist.agent.lease import Lease
from nbdist.client import jobs
from nbdist.client.observer import Observer
from nbdist.protocol import keeping
from nbdist.rank.checkpoint.memory import Extent, memfd
from nbdist.rank.checkpoint.unchanged import Unchanged
from nbdist.ranksets import BadOption
from tests.gpu.support import in_small_container
from tests.long_runs.support import bytes_held, keeper_of, set_up
from tests.support.leaks import assert_all_end, wait_until

MIB = 2**20
SHORT_OF_MEMORY = """
from nbdist import cgroups
free_memory, cgroups.free_memory = cgroups.free_memory, lambda: 2**20
"""


@pytest.mark.slow
def test_a_snapshot_outlives_every_process_of_its_cluster_and_not_a_stop(start):
    ranks = start()
    ranks.run(set_up("fsdp"), setup=True)
    ranks.train(2)
    ranks.snapshot()
    expected, (keeper, _) = ranks.state(), keeper_of(ranks)
    assert not [file for file in keeper.open_files() if file.path.startswith("/dev/shm")]

    def kill(process):
        everyone = [process, *process.children(recursive=True)]
        process.kill()
        assert_all_end(everyone, 30)

    kill(psutil.Process(ranks.cluster.status()[0].pid).parent().parent())
    wait_until(lambda: ranks.session.cluster_status().failure)
    assert "in memory" in ranks.restart() and ranks.state() == expected

    kill(psutil.Process(ranks.session._found.record.pid))
    wait_until(lambda: ranks.session.lost)
    assert "in memory" in ranks.restart() and ranks.state() == expected

    kill(psutil.Process(ranks.session._found.record.pid))
    wait_until(lambda: ranks.session.lost)
    assert keeper.is_running()
    ranks.session.stop()
    assert_all_end([keeper])


@pytest.mark.slow
def test_a_named_cluster_takes_over_a_snapshot_after_a_kill_or_a_failed_start():
    name = f"heir-{secrets.token_hex(4)}"
    cluster = nbdist.start(n=1, device="cpu", name=name)
    cluster.run("x = 5")
    cluster.snapshot("x")
    folder = cluster._session._found.folder
    address = keeping.read_note(folder)[0]
    os.kill(cluster._session._found.record.pid, signal.SIGKILL)
    wait_until(lambda: cluster._session.lost)
    with pytest.raises(ValueError, match="hosts"):
        nbdist.start(n=1, device="cpu", name=name, launcher="ssh")
    cluster = nbdist.start(n=1, device="cpu", name=name)
    with pytest.raises(nbdist.StartError):
        cluster.restart(env={"PYTHONHOME": "/nowhere"}, restore=True)
    cluster = nbdist.start(n=1, device="cpu", name=name)
    cluster.restore()
    assert cluster.pull("x") == [5]
    cluster.stop()
    assert not keeping.is_alive(address) and not (folder / keeping.NOTE).exists()


@pytest.mark.slow
def test_a_snapshot_may_be_larger_than_a_containers_shared_memory():
    script = """
import nbdist
with nbdist.start(n=1, device="cpu") as cluster:
    cluster.run("x = torch.ones(2**25)")
    cluster.snapshot("x")
    cluster.restart(restore=True)
    cluster.run("assert x.all() and x.nbytes == 2**27")
"""
    subprocess.run([*in_small_container(), sys.executable, "-c", script], check=True, timeout=100)


@pytest.mark.parametrize("holds", [False, True])
def test_a_keeper_ends_by_itself(holds):
    address = f"nbdist-test-{secrets.token_hex(8)}"
    with closing(Lease(1 if holds else 1000)) as lease, open(memfd("x"), "wb") as file:
        lease.hold(address)
        if holds:
            keeping.put(address, "name", file.fileno()).close()
    try:
        assert not holds or keeping.names(address) == ["name"]
        wait_until(lambda: not keeping.is_alive(address), 10)
    finally:
        keeping.free(address)


def test_when_memory_is_lost_a_folder_serves_only_its_own_run_and_says_so(two, tmp_path):
    def lose_memory():
        keeper, address = keeper_of(two)
        keeper.kill()
        assert_all_end([keeper])
        wait_until(lambda: keeping.is_alive(address), what="the agent to start another")

    two.run("x = torch.zeros(1, requires_grad=True)")
    two.snapshot(["x"], folder=tmp_path)
    two.run("x.data += 1")
    two.snapshot(["x"])
    lose_memory()
    assert f"has gone from memory, and {tmp_path} is older" in two.restore()
    assert two.value("x.item()") == [0, 0]
    two.run("x = torch.ones(1, requires_grad=True)")
    two.snapshot(["x"])
    lose_memory()
    with pytest.raises(BadOption, match=r"not in this host's memory.*%dist restore --dir"):
        two.restore()


def test_with_too_little_memory_a_snapshot_goes_to_its_folder_or_is_refused(two, tmp_path):
    two.run(f"x = torch.full((2**20,), float(rank)){SHORT_OF_MEMORY}")
    try:
        with pytest.raises(BadOption, match=r"too little memory: .* 4.* MiB .* --dir PATH"):
            two.snapshot(["x"])
        for _ in range(2):
            two.run("x += 1")
            two.snapshot(["x"], folder=tmp_path)
    finally:
        two.run("cgroups.free_memory = free_memory")
    files = [os.readlink(each.path) for each in os.scandir(f"/proc/{keeper_of(two)[0].pid}/fd")]
    assert sum(file.startswith(str(tmp_path)) for file in files) == 4
    for folder in (None, tmp_path):
        two.run("x += 1")
        two.restore(folder)
        assert two.value("x.unique().tolist()") == [[2], [3]]


def test_what_never_changes_is_held_once_and_what_is_dropped_is_freed(two):
    two.run("data, w, log = torch.rand(2**22), torch.zeros(2**18), []")
    address = keeper_of(two)[1]
    for step in range(12):
        two.run(f"w += 1; log.append(torch.full((2**12,), {step}.0))")
        two.snapshot(["data", "w", "log"])
    assert 2 * 18 * MIB < bytes_held(address) < 2 * 20 * MIB
    two.restore(back=1)
    assert two.value("w.unique().tolist(), [each[-1].item() for each in log]") == (
        [([11], list(range(11)))] * 2
    )
    two.run("x = torch.ones(4)")
    for _ in range(3):
        two.snapshot(["x"])
    assert bytes_held(address) < MIB


def test_what_has_stopped_changing_comes_to_be_held_once(two):
    two.run("w, small = torch.zeros(2**21), torch.zeros(1)")
    for change in ["w += 1"] * 3 + ["small += 1"] * 4:
        two.run(change)
        two.snapshot(["w", "small"])
    assert 2 * 8 * MIB < bytes_held(keeper_of(two)[1]) < 2 * 9 * MIB


@pytest.mark.parametrize("in_a_job", [False, True])
def test_a_write_that_no_sample_or_version_shows_is_kept(two, in_a_job):
    def another():
        if not in_a_job:
            return two.snapshot(["data", "writes"])
        taken = two.session.events(routine=True)[-1].time
        wait_until(lambda: sealed_since(taken) > 1)

    def sealed_since(time):
        events = two.session.events(routine=True)
        return sum(event.change == "sealed" and event.time > time for event in events)

    two.run("import time; data, writes = torch.zeros(2**20), 0")
    two.snapshot(["data", "writes"], every=0.01)
    if in_a_job:
        two.background("while True: time.sleep(0.001); nbdist.safe_point()")
    for _ in range(2):
        another()
        another()
        two.run("writes += 1; data.numpy()[1000 + rank] = writes")
    another()
    if in_a_job:
        jobs.cancel(two.session, None, Observer())
    two.run("data.zero_();")
    two.restore()
    assert two.value("writes, data.sum().item()") == [(2, 2)] * 2


@pytest.mark.parametrize("mishap", ["written", "freed"])
def test_a_wrong_guess_is_found_and_not_made_again(mishap):
    live, copy = torch.zeros(2**24), torch.zeros(2**24)
    unchanged = Unchanged({"s": SimpleNamespace(address=copy.data_ptr())})
    tensors, extents = {"x": live}, {"x": Extent("s", 0, live.nbytes)}

    def shares():
        found = unchanged.find(tensors, {}, set(extents.values()))
        unchanged.note(tensors, extents)
        return bool(found)

    assert not shares() and shares() and unchanged.verify()
    live[5] = 1
    assert shares()  # The sample has missed it.
    if mishap == "freed":
        live.untyped_storage().resize_(0)
    assert not unchanged.verify()
    if mishap == "written":
        copy[5] = 1
        assert shares() and shares()
        live[5] = 2
        assert not shares()
