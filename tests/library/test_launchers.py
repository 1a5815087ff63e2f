import builtins
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import nbdist
from nbdist.collectives.launch import Launch, first_host, read_launch
from tests.library.support import refused

pytestmark = pytest.mark.slow

SCRIPT = [sys.executable, str(Path(__file__).with_name("launched.py"))]
ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_JOB_NODELIST": "gpu[03-04]"}
BATCH = {**ALLOCATION, "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = {**ALLOCATION, "SLURM_STEP_ID": "0", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}


def run_together(folder, *commands):
    """What each rank saw, and all that they printed. A command is (arguments, variables)."""
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments, variables in commands:
            process = subprocess.Popen(
                [*arguments, str(folder)],
                env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.send_signal, signal.SIGTERM)
        output = "".join(process.communicate(timeout=100)[0] for process in processes)
        assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))], output


def check(seen, output, size):
    assert [one["env"] for one in seen] == [[r, size, r, size > 1, 8 * size] for r in range(size)]
    for rank, one in enumerate(seen):
        assert one["sum"] == size * (size + 1) // 2 and one["own class"]
        assert one["main"] == one["first on host"] == (rank == 0)
        assert one["variable"] == (str(rank) if size > 1 else None)
    assert (output.count("said once"), output.count("said by all")) == (1, size)


def test_alone_in_an_allocation(tmp_path):
    check(*run_together(tmp_path, (SCRIPT, BATCH)), size=1)


def test_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    check(*run_together(tmp_path, ([*torchrun, SCRIPT[1]], STEP)), size=2)


def test_slurms_variables(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    step = {
        **STEP,
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "gpu03",
        "MASTER_PORT": port,
    }
    tasks = [(SCRIPT, {**step, "SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]
    check(*run_together(tmp_path, *tasks), size=2)


def test_mpiexec_with_roles_over_mpi(tmp_path):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if mpiexec is None:
        pytest.skip("needs the mpich wheel")
    seen, output = run_together(tmp_path, ([mpiexec, "-n", "4", *SCRIPT], {}))
    check(seen, output, size=4)
    assert [one["roles"] for one in seen] == [
        [rank // 2, 2, [1, 3] if rank % 2 else None, [0, 1, 2, 3]] for rank in range(4)
    ]
    assert {one["failure"] for one in seen} == {"On ranks 1, 3: Cannot send obj[0]"}


def test_in_a_cell_the_group_is_the_one_already_there(ranks):
    def run():
        before = torch.distributed.group.WORLD
        env = nbdist.init_distributed_env()
        assert torch.distributed.group.WORLD is before
        return env.rank, env.local_rank, env.world_size, env.effective_batch_size

    assert ranks().call(run) == [(0, 0, 2, None), (1, 1, 2, None)]


def test_a_group_of_another_size_than_the_launchers_is_refused(ranks):
    def run():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError) as caught:
            patch.setenv("WORLD_SIZE", "3")
            nbdist.init_distributed_env()
        return str(caught.value)

    assert "has 2 ranks, but the launcher (torchrun) started 3" in ranks().call(run)[0]


def test_which_launcher_wins():
    torchrun = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    hydra = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}
    names = {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}
    open_mpi = {f"OMPI_COMM_WORLD_{name}": value for name, value in names.items()}
    assert read_launch({**STEP, **hydra, **torchrun}) == Launch("torchrun", 1, 2, 0)
    assert read_launch({**STEP, **hydra}) == Launch("mpi", 5, 8, 1, 4)
    assert read_launch({**STEP, **open_mpi}) == Launch("mpi", 5, 8, 1, 4)
    slurm = read_launch({**STEP, "PMI_RANK": "3", "PMI_SIZE": "4"})
    assert slurm == Launch("slurm", 3, 4, 1, None, "gpu03", slurm.port)
    assert read_launch({**STEP, "SLURM_STEP_ID": "1"}).port != slurm.port
    for unlaunched in ({}, ALLOCATION, BATCH, {**BATCH, "SLURM_STEP_ID": "4294967290"}):
        assert read_launch(unlaunched).size == 1


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a-1.lab,b", "a-1.lab"),
        ("gpu[009,011-013],cpu[1-2]", "gpu009"),
        ("rack[1-2]n[03,5]-ib", "rack1n03-ib"),
    ],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_bad_variables_and_arguments_are_named(monkeypatch):
    with refused(ValueError, "RANK is 'two'. It must be a whole number"):
        read_launch({"RANK": "two", "WORLD_SIZE": "4"})
    with refused(ValueError, "SLURM_PROCID is 3, but SLURM_NTASKS is 2"):
        read_launch({**STEP, "SLURM_NTASKS": "2"})
    with refused(ValueError, "batch_size is 0"):
        nbdist.init_distributed_env(batch_size=0)
    with refused(TypeError, "timeout is 60. It must be a datetime.timedelta"):
        nbdist.init_distributed_env(timeout=60)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with refused(ValueError, "MASTER_ADDR is not set"):
        nbdist.init_distributed_env(timeout=timedelta(seconds=1))
    with refused(RuntimeError, "one of 2 launched processes, but there is no process group"):
        nbdist.all_reduce(torch.ones(1))


def test_printing_can_be_silenced_and_restored(monkeypatch, capsys):
    for name, value in {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert not nbdist.is_main_proc() and nbdist.is_main_proc(shared_fs=False)
    assert not nbdist.is_main_proc(local_rank=1, shared_fs=False)
    original = builtins.print
    nbdist.print_on_main()
    nbdist.print_on_main()
    print("hidden")
    print("forced", force=True)
    nbdist.print_on_main(False)
    assert builtins.print is original and capsys.readouterr().out == "forced\n"


def test_a_script_typed_in_the_shell_of_srun_pty_is_one_process():
    for command, size in ((["bash"], 1), (["bash", "-c", "bash; :"], 4)):
        with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as task:
            # Popen can return before Linux has given the process its command line.
            task.stdin.write(b"echo\n")
            task.stdout.readline()
            environ = {**STEP, "SLURM_PTY_PORT": "5000", "SLURM_TASK_PID": str(task.pid)}
            assert read_launch(environ).size == size
