"""Starting on one host, in awkward environments."""

import ipaddress
import os
import socket
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import nbdist
from nbdist import DistributedError, StartError
from nbdist.protocol import registry
from tests.faults.healthy import assert_healthy, fails, press_stop, when
from tests.support import leaks
from tests.support.processes import agent_of, coordinator_of, fork_server_of


def hook(folder, code):
    """An environment in which the fork server, and so each rank, runs `code` first."""
    (folder / "sitecustomize.py").write_text("import os, sys\n" + textwrap.dedent(code))
    return {"PYTHONPATH": str(folder)}


def healthy(cluster):
    cluster.push({"keep": 41})
    assert_healthy(cluster)


@pytest.fixture
def nothing_more_runs():
    before = set(leaks.descendants(os.getpid()))
    yield
    leaks.assert_all_end(set(leaks.descendants(os.getpid())) - before)


def test_the_environment_is_torchruns(ranks):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"]
    found = ranks(2).call(lambda: [os.environ[name] for name in [*names, "ACCELERATE_USE_CPU"]])
    assert found == [[r, r, "2", "2", "0", "127.0.0.1", "true"] for r in "01"]


def test_ranks_do_not_share_their_random_state(ranks):
    cluster = ranks(2, fresh=True)
    cluster.run(
        "import numpy, random; r = random.random(), numpy.random.rand(), torch.rand(1).item()"
    )
    assert all(first != second for first, second in zip(*cluster.pull("r"), strict=True))


@pytest.mark.parametrize("backend", ["native", "gloo"])
def test_everything_listens_on_loopback_and_files_are_private(ranks, backend):
    cluster = ranks(2, backend)
    coordinator = coordinator_of(cluster)
    listeners = [
        connection.laddr.ip
        for process in (psutil.Process(), coordinator, *coordinator.children(recursive=True))
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listeners) >= 4
    assert all(ipaddress.ip_address(address).is_loopback for address in listeners)
    folder = Path(os.readlink(f"/proc/{cluster.status()[0].pid}/fd/1")).parent
    own = registry.folder_of(cluster._session.cluster_status().name)
    files = list(own.iterdir())
    assert {"key", "record.json", "coordinator.log", "rank1.log"} <= {file.name for file in files}
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, own, *files))


@pytest.mark.slow
def test_awkward_environment(ranks, monkeypatch, tmp_path):
    """Another notebook's ranks, torchrun's port, stale variables, threads, and no name service."""
    import torch

    other = ranks(2)
    torch.ones(512, 512) @ torch.ones(512, 512)
    stale = {"RANK": "5", "WORLD_SIZE": "9", "MASTER_ADDR": "elsewhere", "MASTER_PORT": "29500"}
    stale |= {"SLURM_PROCID": "5", "SLURM_NTASKS": "9", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in stale.items():
        monkeypatch.setenv(name, value)
    env = hook(tmp_path, "import socket; socket.gethostname = lambda: 'no such host.invalid'")
    with socket.socket() as taken:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        taken.bind(("127.0.0.1", 29500))
        taken.listen()
        with nbdist.start(2, device="cpu", backend="gloo", env=env) as cluster:
            assert cluster.call(lambda: nbdist.init_distributed_env().rank) == [0, 1]
            assert cluster.call(os.getenv, "SLURM_PROCID") == [None, None]
            assert "29500" not in cluster.call(os.getenv, "MASTER_PORT")
            healthy(cluster)
            healthy(other)


@pytest.mark.slow
def test_without_the_extension_it_takes_gloo_and_says_so(tmp_path):
    env = hook(tmp_path, "sys.modules['nbdist._native'] = None")
    with nbdist.start(2, device="cpu", env=env) as cluster:
        assert cluster.status()[0].transport == "gloo"
        assert "gloo stands in for the extension" in cluster.status()[0].note
        healthy(cluster)


def test_a_failed_import_is_shown(tmp_path, nothing_more_runs):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so is missing')")
    with pytest.raises(StartError, match=r"libcudart\.so is missing"):
        nbdist.start(2, env={"PYTHONPATH": str(tmp_path)})
    assert nbdist.current() is None


@pytest.mark.slow
def test_one_rank_that_fails_is_named(tmp_path, nothing_more_runs):
    code = """
        def fail(event, args):
            if event == "os.putenv" and args == (b"RANK", b"1"):
                os.write(2, b"no licence for a second rank")
                os._exit(3)
        sys.addaudithook(fail)"""
    with pytest.raises(StartError, match=r"(?s)rank 1 exited with code 3.*no licence") as caught:
        nbdist.start(2, device="cpu", env=hook(tmp_path, code))
    assert caught.value.ranks == [1]


def test_an_interrupt_during_start_up(tmp_path, nothing_more_runs):
    importing = tmp_path / "importing"
    (tmp_path / "torch.py").write_text(
        f"import time; open({str(importing)!r}, 'w'); time.sleep(99)"
    )
    with (
        when(importing.exists, press_stop),
        pytest.raises(KeyboardInterrupt, match="Stopped while"),
    ):
        nbdist.start(2, env={"PYTHONPATH": str(tmp_path)})


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["coordinator", "fork server", "agent"])
def test_the_death_of_a_supporting_process(ranks, victim):
    cluster = ranks(2)
    agent = agent_of(cluster)
    everything = [agent, *agent.children(recursive=True)]
    find = {"coordinator": coordinator_of, "fork server": fork_server_of, "agent": agent_of}
    doomed = find[victim](cluster)
    with when(lambda: cluster.status()[0].state == "running", doomed.kill):
        message = fails(DistributedError, cluster, "import time; time.sleep(99)")
    assert "%dist restart" in message
    assert ("coordinator has died" in message) == (victim == "coordinator")
    cluster.restart()
    leaks.assert_all_end(everything)
    healthy(cluster)


@pytest.mark.slow
def test_stopping_with_messages_queued_for_a_dead_coordinator(nothing_more_runs):
    cluster = nbdist.start(1, device="cpu")
    coordinator = coordinator_of(cluster)
    coordinator.suspend()
    for _ in range(3000):
        cluster._session.renew()
    coordinator.kill()
    cluster.stop()
    assert nbdist.current() is None


def test_loading_the_magics_does_not_import_torch():
    code = """import sys, IPython
IPython.InteractiveShell.instance().run_line_magic("load_ext", "nbdist")
sys.exit("torch" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
