"""A script on two hosts: with one command on each, or with one command and a launcher."""

import shutil
import signal
import sys

import pytest

from tests.launchers.conftest import lab, slurm, ssh_config  # noqa: F401
from tests.launchers.lab import HOSTS
from tests.scripts.conftest import NBDIST, PROGRAMS, TORCHRUN, TWO, assert_same_results

pytestmark = [pytest.mark.launchers, pytest.mark.usefixtures("tidy")]

STATIC = "--nnodes=2", f"--master-addr={HOSTS['alpha']}", "--master-port=29517"
C10D = "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={HOSTS['alpha']}:29518"


@pytest.fixture
def tidy(lab, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("NBDIST_KEY_FILE", str(tmp_path / "key"))
    yield
    lab.assert_tidy()


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.fixture
def torchruns(command, runs):
    if not runs:
        runs["own"] = command(*TORCHRUN, TWO, "classify.py", folder="theirs").ends()
    return runs["own"]


@pytest.fixture
def nodes(lab, command):  # noqa: F811
    """Starts the same command on beta and then on alpha, and gives alpha's first."""

    def start(*words, static=True, env=None):
        return [
            command(
                *lab.on(host),
                *NBDIST,
                *(STATIC if static else C10D),
                *[f"--node-rank={number}"] * static,
                *words,
                env=env,
            )
            for number, host in reversed([*enumerate(HOSTS)])
        ][::-1]

    return start


def test_a_command_on_each_host_gives_torchruns_bits_through_a_death(nodes, torchruns):
    leader, follower = nodes("--restarts=1", "classify.py", env={"DIE_AT": 13})
    assert "Restart 1 of 1" in leader.ends().err
    assert "epoch 4" not in follower.ends().err
    assert_same_results(leader, torchruns)


def test_each_host_has_its_own_output_and_all_have_the_verdict(nodes, tmp_path):
    (tmp_path / "hang.py").write_text(
        "import os, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "print(*(os.environ[name] for name in ('GROUP_RANK', 'TORCHELASTIC_RESTART_COUNT')))\n"
        "if dist.get_rank() == 0: dist.barrier()\n"
    )
    commands = nodes("--max-restarts=1", "--tee=1", "--log-dir=logs", "hang.py", static=False)
    for number, each in enumerate(commands):
        assert "rank 0   hang.py, line 4" in each.ends(1).err
        assert each.out == f"[default0]:{number} 0\n[default0]:{number} 1\n"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
@pytest.mark.long
def test_the_same_commands_go_on_after_a_signal_to_each(nodes, torchruns, name):
    words = "--snapshot-dir=kept", "--signals-to-handle=SIGTERM,SIGUSR1,SIGINT", "classify.py"
    commands = nodes(*words, env={"SLOW_FROM": 10})
    commands[0].until_slow()
    for each in reversed(commands):
        each.process.send_signal(getattr(signal, name))
    for each in commands:
        assert name.replace("SIGINT", "Stopped at a safe point") in each.ends(1, 25).err
    leader, follower = nodes(*words)
    assert "The script goes on after step 1." not in leader.ends().err
    assert "The script goes on after step" in leader.err
    assert_same_results(follower.ends(), torchruns)


@pytest.mark.long
def test_one_command_over_ssh_with_a_synced_script(command, ssh_config, torchruns, tmp_path):  # noqa: F811
    shutil.copytree(PROGRAMS, tmp_path / "src")
    (tmp_path / "src/speak.py").write_text(
        "import classify, os\nprint(__file__.startswith(os.getcwd() + '/src'))\nclassify.main()\n"
    )
    flags = "--launcher=ssh", "--hosts=alpha,beta", "--nproc-per-node=1", "--restarts=1"
    login = "--launcher-arg", "-F", "--launcher-arg", ssh_config
    env = "--env=DIE_AT=13", "--env=OMP_NUM_THREADS=1"
    ended = command(*NBDIST, *flags, *login, *env, "--sync=src", "src/speak.py").ends()
    assert ended.out == "False\n" * 2
    assert "Restart 1 of 1" in ended.err
    assert "epoch 4" in ended.err
    assert_same_results(ended, torchruns)


@pytest.mark.parametrize("slurm", ["installed"], indirect=True)
@pytest.mark.long
def test_under_srun_and_with_slurm_as_the_launcher(command, slurm, torchruns):  # noqa: F811
    run = sys.executable, "-m", "nbdist", "run", "--device=cpu"
    under = command("srun", "--nodes=2", "--ntasks=2", *run, *C10D, "classify.py", folder="a")
    assert_same_results(under.ends(), torchruns)
    flags = "--launcher=slurm", "--nnodes=2", "--nproc-per-node=1"
    assert_same_results(command(*run, *flags, "classify.py", folder="b").ends(), torchruns)
