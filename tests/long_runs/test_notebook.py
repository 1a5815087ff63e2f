"""The whole of a long run, in real kernels."""

import os
import random
import re
import signal

import pytest

import nbdist
from tests.gpu.support import needs_gpu, on_nccl
from tests.long_runs.support import TRAIN, Driver, set_up
from tests.support.kernel import Kernel
from tests.support.leaks import wait_until

pytestmark = pytest.mark.slow

# Its `state_dict` runs in the middle of each snapshot, when a peer may have committed already.
TRIPWIRE = """
class Tripwire:
    def state_dict(self):
        if rank == 1 and os.path.exists("trip"):
            os.remove("trip")
            os.kill(os.getpid(), 9)
        return {}
    def load_state_dict(self, state): pass
tripwire = Tripwire()
"""
START = "%dist start --name long -n 2"


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("flags", "kills"),
    [("--device cpu", 3), pytest.param("--device cuda --backend nccl", 1, marks=needs_gpu)],
)
@pytest.mark.long_if(when=lambda flags, kills: "cuda" in flags)
def test_a_run_that_is_visited_killed_and_left_ends_with_the_same_bits(tmp_path, flags, kills):
    dice = random.Random(14)
    if "nccl" in flags:
        flags += "".join(f" --env {k}={v}" for k, v in (on_nccl(2)["env"] or {}).items())
    with Kernel(tmp_path) as kernel:
        kernel.ok(f"{START} {flags}")
        kernel.ok(f"%%distributed --setup\n{set_up('fsdp')}{TRIPWIRE}")
        kernel.ok("%dist snapshot model opt schedule step tripwire --every 0.3")
        job = kernel.ok(f"%%distributed --background --restarts {kills + 1}\n{TRAIN}")
        assert "runs in the background" in job.text
        with nbdist.attach("long") as cluster:
            watcher = Driver(cluster)

            def run_on(restarts):
                wait_until(lambda: watcher.happened("snapshot", "restored") == restarts, 100)
                watcher.until_step(
                    watcher.session.cluster_status().background.steps + dice.randint(3, 30)
                )

            run_on(0)
            sampled = kernel.ok(
                "%%distributed\nprint(model(torch.randn(1, 6, device=device)).shape)"
            )
            assert sampled.text == "[0-1] torch.Size([1, 3])"
            assert "NameError" in kernel.run("%%distributed\nmodle").traceback
            for kill in range(kills):
                os.kill(dice.choice(cluster.status()).pid, signal.SIGKILL)
                run_on(kill + 1)
            (tmp_path / "trip").touch()
            run_on(kills + 1)
        kernel.until(lambda: f"Restart {kills + 1} of {kills + 1}" in job.text)
        kernel.until(lambda: "loss: " in job.text)
        assert len(re.findall(r"SIGKILL.* Restart[^$]*?repeats \d+ step", job.text)) == kills + 1

    with Kernel(tmp_path) as kernel:
        assert "is running in the background" in kernel.ok("%dist attach long").text
        kernel.ok("%%distributed\nlimit = step + 5")
        assert "Restart 1 of" in kernel.ok("%dist wait").text
        chart = kernel.ok("%dist metrics")
        with nbdist.attach("long") as cluster:
            ranks = Driver(cluster)
            state, logged = ranks.state(), cluster.metrics()
            steps = state[0][2]
            assert f"at step {steps:,} (mean of ranks 0-1)" in chart.text
            assert {row["step"] for row in logged} == set(range(1, steps + 1))
            cluster.restart()
            ranks.run(set_up("fsdp", limit=steps) + TRAIN)
            assert ranks.state() == state
        kernel.ok("%dist stop")


@pytest.fixture(scope="module")
def kernel(notebook):
    notebook.ok("%dist start -n 2 --device cpu")
    return notebook


FOREVER = "for n in range(10**12):\n    nbdist.safe_point()\n    if 'boom' in dir(): raise boom"


def test_a_jobs_output_and_error_land_under_its_own_cell(kernel):
    job = kernel.ok(f"%%distributed --background\nprint('begun')\n{FOREVER}")
    assert "runs in the background" in kernel.ok("%dist status").text
    assert "running cell" in kernel.ok("%dist list").text
    assert "no --background cell" in kernel.run("%%distributed --background\n1").text
    assert "int" in kernel.ok("%dist show type(n).__name__").text

    waiting = kernel.begin("%dist wait")
    kernel.until(lambda: "begun" in waiting.text)
    kernel.interrupt()
    assert "goes on, and `%dist cancel` stops it" in kernel.finish(waiting).traceback

    visit = kernel.ok("%%distributed\nboom = ValueError('late'); print('visited')")
    kernel.until(lambda: "ValueError: late" in job.text)
    assert job.text.startswith("[0-1] begun\nRankError")
    assert visit.text == "[0-1] visited"
    assert "ValueError: late" in kernel.run("%dist wait").traceback
    assert "begun" in kernel.ok("%dist output").text
    kernel.ok("%%distributed\ndel boom")


def test_the_stop_button_ends_a_visit_and_cancel_the_job(kernel):
    job = kernel.ok(f"%%distributed --background\n{FOREVER}")
    visit = kernel.begin("%%distributed\nimport time; print('in'); time.sleep(100)")
    kernel.until(lambda: "in" in visit.text)
    kernel.interrupt()
    assert kernel.finish(visit).error["ename"] == "KeyboardInterrupt"
    kernel.ok("%dist pull n\nassert n[0] == n[1]")
    assert "safe point" in kernel.ok("%dist cancel").text
    kernel.until(lambda: "KeyboardInterrupt" in job.text)


def test_a_prompt_waits_for_dist_wait(kernel):
    kernel.ok("%%distributed --background --ranks 0\nprint('Hello', input('Name? '))")
    assert "waits for input" in kernel.run("%%distributed --timeout 1\npass").traceback
    waiting = kernel.begin("%dist wait", allow_stdin=True)
    assert kernel.answer("you") == "[rank 0] Name? "
    assert "Hello you" in kernel.finish(waiting).text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%%distributed --background --setup\n1", "--background cannot go with --setup"),
        ("%%distributed --restarts -1\n1", "--restarts -1: give a number from 0 up"),
        ("%%distributed --restarts many\n1", "'many' is not a whole number"),
        ("%dist snapshot rank --every 0", "--every 0.0: give a number of seconds above 0"),
        ("%dist snapshot --dir here --keep 1", "--keep 1: give a number from 2 up"),
        ("%dist snapshot --keep 3", "Add --dir"),
        ("%dist snapshot model.module", "'model.module' is not a variable's name"),
        ("%dist snapshot rank --off", "--off goes alone"),
        ("%dist restart --dir here", "Add --restore"),
        ("%dist restore", "There is no snapshot"),
        ("%dist metrics", "Nothing has been logged"),
    ],
)
def test_a_bad_line_names_its_cause(kernel, line, message):
    cell = kernel.run(line)
    assert cell.status == "error"
    assert message in cell.text


def test_names_may_have_commas_and_a_folder_spaces(kernel):
    kernel.ok("%%distributed\na, b = 1, 2")
    kernel.ok('%dist snapshot a, b --dir "my run/"  # for later')
    kernel.ok("%%distributed\na = b = 0")
    kernel.ok("folder = 'my run'\n%dist restore --dir '{folder}'")
    assert kernel.ok("%%distributed\nprint(a, b)").text == "[0-1] 1 2"
    assert "my run holds that of" in kernel.ok("%dist snapshot").text
    kernel.ok("%dist snapshot --off")
