import subprocess
import sys
from dataclasses import replace

import pytest

from nbdist.doctor import examine, findings, machine, main
from nbdist.protocol.control import Checkup
from tests.launchers.support import healthy

pytestmark = pytest.mark.slow

WELL = Checkup(
    hostname="a",
    versions={"torch": "2"},
    cuda="13.0",
    driver=True,
    visible=None,
    gpus=["H100", "H100"],
    no_peer_access=[],
    nccl=(2, 27, 0),
    extension_missing=None,
    extension_has_cuda=True,
    shm_free=2**33,
    interfaces={"lo": "127.0.0.1", "eth0": "10.0.0.1"},
    named_interfaces={"NCCL_SOCKET_IFNAME": "eth"},
    resolves=True,
)


@pytest.mark.parametrize(
    ("change", "text", "remedy"),
    [
        ({"gpus": [], "cuda": None}, "CPU build", "CUDA build"),
        ({"gpus": [], "visible": ""}, "CUDA_VISIBLE_DEVICES=''", "Unset"),
        ({"gpus": []}, "a driver is loaded", "nvidia-smi"),
        ({"no_peer_access": [(0, 1)]}, "GPUs 0 and 1", "--gpus"),
        ({"nccl": (2, 21, 5)}, "2.21.5", "Upgrade torch"),
        ({"extension_missing": "it was not built. Install g++"}, "not built", "Install g++"),
        ({"extension_has_cuda": False}, "without CUDA", "nvcc"),
        ({"shm_free": 64 * 2**20}, "64 MiB", "--shm-size"),
        ({"named_interfaces": {"GLOO_SOCKET_IFNAME": "eth"}}, "IFNAME=eth", "lo, eth0"),
        ({"resolves": False}, "a does not resolve", "/etc/hosts"),
    ],
)
def test_each_problem_has_its_remedy(change, text, remedy):
    (problem,) = [found for found in findings.of_host(replace(WELL, **change)) if found.remedy]
    assert text in problem.text and remedy in problem.remedy


def test_an_mpi4py_that_does_not_match_mpiexec():
    assert findings.of_mpi("mpiexec", False, "MPICH 5").remedy is None
    assert "NBDIST_MPIEXEC" in findings.of_mpi("mpiexec", True, "MPICH 5").remedy
    assert "mpi4py" in findings.of_mpi("mpiexec", True, None).remedy


def test_the_command_starts_ranks_and_never_imports_torch():
    code = "import sys, nbdist.cli; sys.exit(nbdist.cli.main(['doctor']) or 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    for topic in ("Versions", "GPUs", "Extension", "/dev/shm", "Interfaces", "MPI", "4 MiB in"):
        assert topic in done.stdout


def test_a_torch_that_is_broken_or_hangs(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so is missing')")
    assert main() == 1
    assert "libcudart.so is missing" in capsys.readouterr().out
    (tmp_path / "torch.py").write_text("import time; time.sleep(99)")
    assert "gave no answer in 1 s" in examine(None, seconds=1)


@pytest.mark.parametrize(
    ("sabotage", "diagnosis"),
    [("__import__('time').sleep(99)", "ran past its 2 s"), ("real(x), x.add_(1)", "wrong sums")],
)
def test_a_collective_that_hangs_or_is_wrong(ranks, monkeypatch, sabotage, diagnosis):
    monkeypatch.setattr(machine, "examine", lambda seconds: ("This host", []))
    cluster = ranks(2)
    assert "No problems found" in examine(cluster._session)
    cluster.run(f"real = dist.all_reduce\nif rank: dist.all_reduce = lambda x: ({sabotage})")
    try:
        report = examine(cluster._session, seconds=2 if "sleep" in sabotage else 60)
    finally:
        cluster.run("dist.all_reduce = real")
    assert diagnosis in report and "FAIL all_reduce" in report and "Remedy:" in report
    healthy(cluster)
