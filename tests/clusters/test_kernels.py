"""A named cluster, and real kernels that come and go."""

import os
import re
import signal
import time

import pytest

import nbdist
from nbdist.client.cluster import Cluster
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.protocol.options import Options
from tests.faults.healthy import states
from tests.support import leaks
from tests.support.kernel import Kernel
from tests.support.processes import processes_of

START = "%dist start --name lab -n 2 --device cpu"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def watcher():
    """The cluster as the test's own process sees it."""
    with Cluster(Session(Options(2, "cpu"), Observer(), "lab")) as cluster:
        cluster.run("import os, time")
        cluster.run("def until(gate):\n    while not os.path.exists(gate): time.sleep(0.01)")
        yield cluster._session


def kill_during(folder, code, began):
    with Kernel(folder) as kernel:
        kernel.ok("%dist attach lab")
        cell = kernel.begin(f"%%distributed\n{code}", allow_stdin=True)
        kernel.until(lambda: began(cell))
        os.kill(kernel.pid, signal.SIGKILL)


def test_variables_the_dashboard_and_tab_survive_a_restart(tmp_path):
    start = "%dist start --name 'my run' -n 2 --device cpu"
    with Kernel(tmp_path) as kernel:
        assert "Attached" not in kernel.ok(start).text
        kernel.ok("%%distributed\nsurvivor = 40 + rank")
        kernel.manager.restart_kernel()
        kernel.client.wait_for_ready(60)
        kernel.ok("%load_ext nbdist")
        dashboard = kernel.ok(start)
        assert "Attached to 'my run'. It was running already" in dashboard.text
        assert "my run: 2 ranks on the CPU" in dashboard.text
        assert kernel.ok("%dist pull survivor\nsurvivor").text == "[40, 41]"
        assert kernel.reply(kernel.client.complete("%%distributed\nsurv"))["matches"] == [
            "survivor"
        ]
        cell = kernel.begin("%%distributed\nimport time; time.sleep(99 * rank); dist.barrier()")
        kernel.until(lambda: re.search(r"0 +waiting .*\n1 +running", dashboard.text))
        kernel.interrupt()
        assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt"
        assert "%dist attach 'my run'" in kernel.ok("%dist detach").text
        kernel.until(lambda: "Detached" in dashboard.text)
        assert re.search(r"'my run' +2 +cpu +idle +\d+ s +\d+ s", kernel.ok("%dist list").text)
        processes = processes_of("my run")
        kernel.ok("%dist stop 'my run'")
        leaks.assert_all_end(processes)


@pytest.mark.parametrize(
    ("ending", "flags", "waits"),
    [
        ("restart", "", "until('gate')"),
        ("shutdown", "--trace", "until('gate')"),
        ("restart", "", "rank and input('Go on? ')"),
    ],
)
def test_a_cell_goes_on_when_jupyter_ends_its_kernel(watcher, tmp_path, ending, flags, waits):
    """Each of these begins with an interrupt, as a press of stop does."""
    code = f"ended = False; print('begun'); {waits}; dist.barrier(); ended = True"
    prompts = "input" in waits
    with Kernel(tmp_path) as kernel:
        kernel.ok("%dist attach lab")
        cell = kernel.begin(f"%%distributed {flags}\n{code}", allow_stdin=True)
        kernel.until(lambda: "begun" in cell.text)
        if prompts:
            kernel.client.get_stdin_msg(timeout=60)
        process = kernel.manager.provisioner.process
        kernel.manager.shutdown_wait_time = 60
        if ending == "restart":
            kernel.manager.restart_kernel()
        else:
            kernel.manager.shutdown_kernel()
        assert process.returncode == 0
    leaks.wait_until(lambda: watcher.cluster_status().clients == 1)
    assert watcher.cluster_status().job.state == "running"
    (tmp_path / "gate").touch()
    if prompts:
        with Kernel(tmp_path) as kernel:
            following = kernel.begin("%dist attach lab\n%dist output --follow", allow_stdin=True)
            kernel.answer("yes")
            kernel.finish(following)
    assert Cluster(watcher).pull("ended") == [True, True]


def test_a_real_stop_is_quick_and_is_never_lost(watcher, tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.ok("%dist attach lab")
        times = []
        for finishes in (False, False, False, True):
            cell = kernel.begin("%%distributed\nprint('begun'); until('gate')")
            kernel.until(lambda cell=cell: "begun" in cell.text)
            began = time.monotonic()
            kernel.interrupt()
            if finishes:  # While the press waits to see if a shutdown follows.
                (tmp_path / "gate").touch()
            assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt"
            times.append(time.monotonic() - began)
        assert min(times[:3]) < 1


def test_a_cell_goes_on_and_is_healed_after_kill_9(watcher, tmp_path):
    code = (
        "keep = 41; print('before'); until('gate'); print('after', rank)\nif rank: dist.barrier()"
    )
    kill_during(tmp_path, code, lambda cell: "before" in cell.text)
    leaks.wait_until(lambda: watcher.cluster_status().clients == 1)
    number = watcher.cluster_status().job.cell
    (tmp_path / "gate").touch()
    leaks.wait_until(lambda: watcher.cluster_status().job is None)
    with Kernel(tmp_path) as kernel:
        assert f"Cell {number} ended with MismatchError" in kernel.ok("%dist attach lab").text
        assert kernel.ok("%%distributed\ndist.barrier(); keep").text == "[0-1] 41"
        assert kernel.ok("%dist output").text == "[0-1] 41"
        again = kernel.ok(f"%dist output {number}").text
        assert again.startswith(
            "[0-1] before\n[0] after 0\n[1] after 1\nMismatchError: rank 1 waits"
        )
        assert "No output of cell 999 is kept" in kernel.run("%dist output 999").text
        story = kernel.ok("%dist events").text
        assert re.search(
            rf"(?s)client +left.*cell {number} +verdict: missing.*recovery +done", story
        )


def test_a_prompt_waits_for_the_next_kernel(watcher, tmp_path):
    code = "word = input('Word? ') if rank else None\nnbdist.broadcast_object(word, 1)"
    kill_during(tmp_path, code, lambda cell: (job := watcher.cluster_status().job) and job.prompts)
    leaks.wait_until(lambda: watcher.cluster_status().clients == 1)
    with Kernel(tmp_path) as kernel:
        attached = kernel.ok("%dist attach lab").text
        assert "waits for input on rank 1: 'Word? '" in attached
        assert re.search(r"1 +waiting .*in input\(\)", attached)
        assert "waits for input" in kernel.ok("%dist list").text
        following = kernel.begin("%dist output --follow", allow_stdin=True)
        assert kernel.answer("hello") == "[rank 1] Word? "
        assert kernel.finish(following).text == "[0-1] 'hello'"


def test_the_next_kernel_can_follow_a_cell_and_stop_it(watcher, tmp_path):
    kill_during(tmp_path, "print('begun'); until('never')", lambda cell: "begun" in cell.text)
    with Kernel(tmp_path) as kernel:
        assert "is still running" in kernel.ok(START).text
        assert re.fullmatch(r"\[0-1\] begun\nCell \d+ is still .*", kernel.ok("%dist output").text)
        queued = kernel.begin("%%distributed\nran = True")
        kernel.until(lambda: "Waiting for cell" in queued.text)
        kernel.interrupt()
        assert "Nothing was run" in kernel.finish(queued).traceback
        assert states(watcher) == ["running", "running"]
        following = kernel.begin("%dist output --follow")
        kernel.until(lambda: "begun" in following.text)
        kernel.interrupt()
        assert kernel.finish(following).traceback.endswith("keep their variables.")
        kernel.ok("%%distributed\nassert 'ran' not in globals()")


def test_several_clusters_in_one_kernel(watcher, tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.ok("%%distributed -n 1\nwhere = 'unnamed'")
        kernel.ok("%%distributed --on lab\nwhere = 'lab'; only_in_lab = 1")
        assert kernel.ok("%%distributed\nwhere").text == "[0] 'unnamed'"
        completed = kernel.reply(kernel.client.complete("%%distributed --on lab\nonly_in"))
        assert completed["matches"] == ["only_in_lab"]
        assert "have no name" in kernel.run("%dist detach").text
        assert "needs --name" in kernel.run("%dist start --idle-timeout 5").text
        assert "Running: lab" in kernel.run("%%distributed --on lba\n1").text
        kernel.ok("%dist attach lab")
        assert kernel.ok("%%distributed\nwhere").text == "[0-1] 'lab'"
        listed = kernel.ok("%dist list").text
        assert "lab *" in listed and f"with process {kernel.pid}" in listed
        kernel.ok("%dist start -n 1")
        assert kernel.ok("%%distributed\nwhere").text == "[0] 'unnamed'"
        unnamed = leaks.descendants(kernel.pid)
        os.kill(kernel.pid, signal.SIGKILL)
        leaks.assert_all_end(unnamed, 5)
    assert states(watcher) == ["idle", "idle"]


def test_a_suspended_kernel_holds_nobody_up_and_loses_nothing(watcher, tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.ok("%dist attach lab")
        cell = kernel.begin("%%distributed\nprint('one'); until('gate'); print('two')")
        kernel.until(lambda: "one" in cell.text)
        os.kill(kernel.pid, signal.SIGSTOP)
        try:
            (tmp_path / "gate").touch()
            assert Cluster(watcher).call(nbdist.all_gather_object, 1) == [[1, 1]] * 2
        finally:
            os.kill(kernel.pid, signal.SIGCONT)
        assert kernel.finish(cell).text == "[0-1] one\n[0-1] two"
