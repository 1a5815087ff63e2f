"""Ranks on two nodes of the installed Slurm, and again of Debian 13's."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest

import nbdist
from nbdist import RankDiedError, StartError, logs
from nbdist.client.session import Session
from nbdist.protocol import registry
from nbdist.protocol.options import Options
from tests.faults.healthy import assert_healthy, fails, press_stop, when
from tests.launchers.lab import run
from tests.launchers.support import (
    AWKWARD,
    MIXED_CELL,
    SCRIPT,
    Notices,
    all_running,
    assert_keys_are_hidden,
    exported_notebook,
    healthy,
    outliving_its_kernel,
    seen_by_script,
)
from tests.support.kernel import Kernel
from tests.support.leaks import wait_until

pytestmark = [
    pytest.mark.launchers,
    pytest.mark.long_if(when=lambda slurm, **_: slurm == "installed"),
]
SLEEP = "import time; time.sleep(999)"


def queue(columns="%i"):
    return run("squeue", "--noheader", f"--format={columns}").split()


@pytest.fixture(autouse=True)
def nothing_stays_queued(lab, slurm):
    yield
    try:
        wait_until(lambda: not queue(), 15, "the queue to empty")
    finally:
        for job in queue():
            run("scancel", job)
    lab.assert_tidy()
    wait_until(lambda: not list(slurm.glob("*")), 5, "the job's folder to go")


@pytest.mark.long_if(when=lambda **_: False)  # On both Slurms, in CI too.
def test_a_job_from_start_to_stop(lab, slurm):
    arguments = ["--nodes=2", "--partition=main", "--time=7", "--account", "it's mine"]
    arguments += ["--distribution=cyclic"]
    options = {"launcher": "slurm", "launcher_args": arguments, "env": {"WORD": AWKWARD}}
    with nbdist.start(3, **options) as cluster:
        job = run("scontrol", "show", "job", *queue())
        for asked in ("TimeLimit=00:07:00", "Account=it's mine", "TresPerTask=gres"):
            assert asked in job
        assert [status.host for status in cluster.status()] == ["alpha", "alpha", "beta"]
        assert cluster.call(os.getenv, "LOCAL_RANK") == ["0", "1", "0"]
        assert cluster.call(os.getenv, "CUDA_VISIBLE_DEVICES") == ["0,1", "0,1", "0"]
        assert cluster.call(os.getenv, "WORD") == [AWKWARD] * 3
        assert cluster.call(os.getenv, "SLURM_PROCID") == [None] * 3
        assert_keys_are_hidden(cluster, lab, slurm)
        healthy(cluster)
        code = "import os\nif rank == 2: os._exit(3)\ndist.barrier()"
        assert "new, empty process" in fails(RankDiedError, cluster, code, [2])
        cluster.push({"keep": 41}, ranks=[2])
        assert_healthy(cluster)


@pytest.mark.long_if(when=lambda **_: False)  # On both Slurms, in CI too.
def test_a_plain_start_on_a_partition_with_gpus():
    with nbdist.start(launcher="slurm") as cluster:  # torch finds no GPU, so there are two ranks.
        assert cluster.call(os.getenv, "CUDA_VISIBLE_DEVICES") == ["0", "0"]


def test_asking_for_scratch_space_is_not_asking_for_gpus():
    options = {"launcher": "slurm", "launcher_args": ["--nodes=1", "--gres=scratch:10"]}
    with nbdist.start(2, **options) as cluster:
        assert cluster.call(os.getenv, "CUDA_VISIBLE_DEVICES") == ["0,1", "0,1"]


def test_a_script_in_an_interactive_step_is_one_process(tmp_path):
    code = "import nbdist; print('size', nbdist.init_distributed_env().world_size)"
    terminal, typed = pty.openpty()
    os.write(terminal, f"{shlex.join([sys.executable, '-c', code])} > size; exit\n".encode())
    try:
        srun = ["srun", "--ntasks=4", "--pty", "sh"]
        subprocess.run(srun, stdin=typed, stdout=typed, cwd=tmp_path, timeout=100, check=True)
    finally:
        os.close(terminal)
        os.close(typed)
    assert (tmp_path / "size").read_text() == "size 1\n"


def test_the_users_defaults_are_followed_and_do_not_hide_the_job(monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("SQUEUE_PARTITION", "SCANCEL_PARTITION"):
            patch.setenv(name, "another")
        for name, value in {"WAIT": "1", "ARRAY_INX": "0-1", "GPUS_PER_NODE": "2"}.items():
            patch.setenv(f"SBATCH_{name}", value)
        with nbdist.start(1, launcher="slurm", launcher_args=["--begin=now+2"]) as cluster:
            assert cluster.call(os.getenv, "CUDA_VISIBLE_DEVICES") == ["0,1"]
            assert cluster.call(os.getenv, "SLURM_ARRAY_JOB_ID") == [None]


def test_the_queue_is_shown_and_an_interrupt_cancels():
    notices = Notices()
    options = Options(2, launcher="slurm", launcher_args=("--hold",))
    with (
        when(lambda: any("pending (JobHeld" in text for text in notices.texts), press_stop),
        pytest.raises(KeyboardInterrupt, match=r"waiting for Slurm job \d+, which is pending"),
    ):
        Session(options, notices)


def test_a_killed_notebook_leaves_no_job_waiting(lab):
    with Kernel(lab.folder / "notebook") as kernel:
        cell = kernel.begin("%dist start --launcher slurm --launcher-arg --hold")
        kernel.until(lambda: any("pending" in text for text in cell.history))
        os.kill(kernel.pid, signal.SIGKILL)
        wait_until(lambda: not queue(), 5, "the job to be cancelled")


@pytest.mark.long
def test_a_named_job_outlives_its_kernel_and_ends_when_unused(lab):
    options = "--launcher slurm -n 2 --idle-timeout 6"
    with outliving_its_kernel(lab, options) as cluster:
        assert queue("%T") == ["RUNNING"]
        cluster.detach()
        wait_until(lambda: not queue(), 30, "the idle timeout to cancel the job")
        wait_until(lambda: "lasting" not in {each.name for each in registry.running().values()})


def test_a_named_job_stays_queued_without_its_kernel_until_it_is_stopped(lab):
    with Kernel(lab.folder / "notebook") as kernel:
        cell = kernel.begin("%dist start --name held --launcher slurm --launcher-arg --hold")
        kernel.until(lambda: any("pending" in text for text in cell.history))
        os.kill(kernel.pid, signal.SIGKILL)
    cluster = nbdist.attach("held")
    wait_until(lambda: cluster._session.cluster_status().clients == 1)
    assert queue("%T") == ["PENDING"]
    cluster.stop()
    assert not queue()


def test_a_killed_coordinator_leaves_no_job_waiting(lab, request):
    name = f"doomed {request.node.callspec.id}"  # An earlier cluster's logs outlast it.

    def kill():
        (record,) = (r for r in registry.running().values() if r.name == name)
        os.kill(record.pid, signal.SIGKILL)

    def tidier_is_up():
        return any("agent-local" in line for line in logs.merged(registry.folder_of(name)))

    with when(tidier_is_up, kill), pytest.raises(nbdist.DistributedError, match="has died"):
        nbdist.start(name=name, launcher="slurm", launcher_args=["--hold"])


def test_refusals_and_failures_reach_the_user(tmp_path):
    with pytest.raises(StartError, match="invalid partition specified: nowhere"):
        nbdist.start(2, launcher="slurm", launcher_args=["--partition=nowhere"])
    (tmp_path / "sitecustomize.py").write_text("import nbdist; nbdist.__version__ = '0.0.1'")
    with pytest.raises(StartError, match=r"(?s)Slurm job \d+ has ended.*has nbdist 0\.0\.1"):
        nbdist.start(2, launcher="slurm", env={"PYTHONPATH": tmp_path})


@pytest.mark.long
def test_a_time_limit():
    with nbdist.start(launcher="slurm", device="cpu", launcher_args=["--time=5"]) as cluster:
        (job,) = queue()
        shorten = ("scontrol", "update", f"JobId={job}", "EndTime=now+1")
        with when(all_running(cluster), lambda: run(*shorten)):
            message = fails(RankDiedError, cluster, SLEEP, [0, 1])
        assert f"Slurm job {job} reached its time limit" in message
        assert "%dist restart" in message


def test_preemption():
    with nbdist.start(launcher="slurm", hosts="beta:2") as cluster:
        assert [status.host for status in cluster.status()] == ["beta", "beta"]
        (job,) = queue()
        urgent = ("sbatch", "-purgent", "-wbeta", "-N1", "-n4", "-o/dev/null", "--wrap=true")
        with when(all_running(cluster), lambda: run(*urgent)):
            message = fails(RankDiedError, cluster, SLEEP, [0, 1])
        assert f"Slurm job {job} was preempted" in message


def test_a_cancelled_job_writes_a_last_snapshot(tmp_path):
    with nbdist.start(2, launcher="slurm", device="cpu") as cluster:
        cluster.run("import time; step = 0")
        cluster.snapshot("step", every=1000, dir=tmp_path)
        running = cluster.submit("while True: step += 1; time.sleep(0.01); nbdist.safe_point()")
        wait_until(lambda: cluster.pull("step", rank=0) > 5)
        run("scancel", *queue())
        with pytest.raises(RankDiedError, match="was cancelled"):
            running.wait(60)
    with nbdist.start(2, device="cpu") as cluster:
        cluster.restore(tmp_path)
        assert min(cluster.pull("step")) > 5


def test_from_inside_a_step_that_holds_the_whole_allocation():
    code = """import nbdist, os
with nbdist.start(3, launcher="slurm") as cluster:
    cluster.run("x = torch.ones(1); dist.all_reduce(x); x = x.item()")
    print([s.host for s in cluster.status()], cluster.pull("x"))
    print(cluster.call(os.getenv, "SLURM_JOB_ID") == [os.environ["SLURM_JOB_ID"]] * 3)"""
    first_task = 'if [ "$SLURM_PROCID" = 0 ]; then exec "$@"; fi'
    step = ["srun", "--nodes=2", "--ntasks=2", "--cpus-per-task=4", "--gres=gpu:2"]
    printed = run(*step, "sh", "-c", first_task, "sh", sys.executable, "-c", code)
    assert printed.splitlines() == ["['alpha', 'alpha', 'beta'] [3.0, 3.0, 3.0]", "True"]


def test_in_an_allocation_that_gives_each_task_one_gpu():
    code = """import nbdist, os
with nbdist.start(launcher="slurm") as cluster:
    print(cluster.call(lambda: [os.environ[n] for n in ("LOCAL_RANK", "CUDA_VISIBLE_DEVICES")]))"""
    salloc = ["salloc", "--nodes=1", "--ntasks=2", "--gpus-per-task=1"]
    assert run(*salloc, sys.executable, "-c", code).strip() == "[['0', '0'], ['1', '1']]"


def test_mpiexec_takes_its_hosts_from_an_allocation():
    code = f"""import nbdist
with nbdist.start(2, device="cpu", launcher="mpi") as cluster:
    cluster.run({MIXED_CELL!r})
    print([s.host for s in cluster.status()], [seen[:3] for seen in cluster.pull("seen")])"""
    printed = run("salloc", "--nodes=2", "--ntasks=2", sys.executable, "-c", code)
    assert printed.strip() == "['alpha', 'beta'] [[0, 2, 6.0], [1, 2, 6.0]]"


def test_scripts_under_srun(tmp_path):
    srun = ["srun", "--nodes=2", "--ntasks=2"]
    run(*srun, *SCRIPT, tmp_path)
    assert seen_by_script(tmp_path) == [(0, 2, 0, 3), (1, 2, 0, 3)]
    run(*srun, *exported_notebook(tmp_path), cwd=tmp_path)
    assert json.loads((tmp_path / "result.json").read_text()) == [[3.0, 3.0], [0, 1]]
