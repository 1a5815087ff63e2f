"""Ranks on two hosts, through Debian's OpenSSH server."""

import os
import re
import shlex
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import torch

import nbdist
from nbdist import MismatchError, RankDiedError, RankError, StartError
from nbdist.client import overview, push_pull
from nbdist.doctor import examine
from nbdist.ranksets import BadOption
from tests.faults.healthy import assert_healthy, fails, press_stop, states, when
from tests.launchers.lab import HOSTS, NOTEBOOK
from tests.launchers.support import (
    AWKWARD,
    Notices,
    all_running,
    assert_keys_are_hidden,
    healthy,
    outliving_its_kernel,
    over_ssh,
)
from tests.support.kernel import Kernel
from tests.support.leaks import assert_all_end, wait_until
from tests.support.processes import processes_of

pytestmark = pytest.mark.launchers


class TestRunningRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, lab, ssh_config):
        extra = lab.folder / "more 'modules'"
        extra.mkdir()
        (extra / "sitecustomize.py").write_text("EARLY = True")
        env = {"WORD": AWKWARD, "PYTHONPATH": str(extra), "NBDIST_PORTS": "40000-40011"}
        with over_ssh(ssh_config, "alpha:2,beta:2", **env) as cluster:
            cluster.push({"keep": 41})
            yield cluster
        lab.assert_tidy()

    def test_ranks_are_numbered_host_by_host(self, cluster):
        assert [(s.host, s.transport) for s in cluster.status()] == [
            (host, "gloo") for host in ("alpha", "alpha", "beta", "beta")
        ]
        names = ["LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"]
        assert cluster.call(lambda: [os.environ[name] for name in names]) == [
            [local, "2", host, HOSTS["alpha"]] for host in "01" for local in "01"
        ]
        assert_healthy(cluster)

    def test_the_interface_is_found_unless_the_host_names_one(self, cluster):
        assert cluster.call(os.getenv, "GLOO_SOCKET_IFNAME") == ["wire"] * 4
        assert cluster.call(os.getenv, "NCCL_SOCKET_IFNAME") == ["=wire"] * 2 + ["theirs"] * 2

    def test_env_stays_text_and_is_set_before_python_starts(self, cluster):
        assert cluster.call(os.getenv, "WORD") == [AWKWARD] * 4
        assert cluster.call(lambda: sys.modules["sitecustomize"].EARLY) == [True] * 4

    def test_only_the_named_ports_are_used_and_no_key_shows(self, cluster, lab):
        assert_keys_are_hidden(cluster, lab, *(lab.folder / host for host in HOSTS))
        peers = cluster.call(lambda: [c.raddr for c in psutil.Process().net_connections()])[3]
        ports = {peer.port for peer in peers if peer and peer.ip == NOTEBOOK}
        assert len(ports) > 2 and ports <= set(range(40000, 40012))

    def test_output_push_and_pull_need_no_shared_folder(self, cluster, lab, monkeypatch, capsys):
        monkeypatch.chdir(lab.folder / "notebook")
        (lab.folder / "notebook" / "here").touch()
        big = torch.arange(3_000_000)
        cluster.push({"big": big})
        cluster.run("import os; big += rank; print('rank', rank, 'sees', os.path.exists('here'))")
        printed = capsys.readouterr().out
        assert all(f"rank {rank} sees False" in printed for rank in range(4))
        assert torch.equal(cluster.pull("big", rank=3), big + 3)

    def test_large_values_cross_in_chunks_with_a_moving_bar(self, cluster):
        session, notices = cluster._session, Notices()
        big = [torch.arange(9_000_000), *torch.rand(5000, 1000).clone().unbind(), torch.ones(3)]
        push_pull.push(session, {"big": big}, [1, 2], notices)
        back = push_pull.pull(session, ["big"], 2, notices)["big"]
        assert all(torch.equal(*pair) for pair in zip(back, big, strict=True))
        for doing in ("Sending", "Fetching"):
            assert len({text for text in notices.texts if text.startswith(doing)}) >= 4
        assert cluster.call(len, big, ranks=3) == [len(big)]
        cluster.run("big = None")

    def test_the_notebooks_traffic_is_encrypted_and_gloos_is_not(self, cluster):
        every_protocol, force_buffer_size = socket.htons(3), 33
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, every_protocol) as wire:
            wire.setsockopt(socket.SOL_SOCKET, force_buffer_size, 2**26)
            wire.bind(("beta", 3))
            cluster.push({"word": "PRIVATE"})
            cluster.run("print('PRIVATE'); nbdist.broadcast_object('THROUGH GLOO')")
            assert cluster.pull("word", rank=3) == "PRIVATE"
            seen = b""
            with suppress(BlockingIOError):
                while True:
                    seen += wire.recv(2**17, socket.MSG_DONTWAIT)
        assert b"THROUGH GLOO" in seen and b"PRIVATE" not in seen

    def test_a_group_within_one_host_uses_the_extension(self, cluster):
        cluster.run(
            "near, far = dist.new_group([2, 3]), dist.new_group([1, 2])\n"
            "def sent():\n"
            "    import psutil; return psutil.net_io_counters(pernic=True)\n"
            "def traffic(group):\n"
            "    before = sent(); dist.all_reduce(torch.ones(2**22), group=group)\n"
            "    return sum(v.bytes_sent - before[k].bytes_sent for k, v in sent().items())\n"
            "if rank in (2, 3): within = traffic(near)\n"
            "if rank in (1, 2): across = traffic(far)"
        )
        assert cluster.pull("within", rank=2) < 2**20 < cluster.pull("across", rank=2)

    def test_faults_heal(self, cluster):
        fails(RankError, cluster, "assert rank != 3\ndist.barrier()", [3])
        assert_healthy(cluster)
        fails(MismatchError, cluster, "if rank != 2: dist.barrier()", [2])
        assert_healthy(cluster)
        with when(all_running(cluster), press_stop):
            fails(KeyboardInterrupt, cluster, "import time; time.sleep(99 * rank); dist.barrier()")
        assert_healthy(cluster)

    def test_a_dead_rank_is_replaced_on_its_host(self, cluster):
        code = "import os\nif rank == 2: os.kill(os.getpid(), 9)\ndist.barrier()"
        assert "new, empty process" in fails(RankDiedError, cluster, code, [2])
        assert cluster.status()[2].host == "beta"
        cluster.push({"keep": 41}, ranks=[2])
        assert_healthy(cluster)

    def test_traces_share_the_notebooks_clock(self, cluster):
        clocks = cluster.call(time.perf_counter)
        assert clocks[2] - clocks[0] > 900
        before = time.time()
        cluster.run("dist.barrier()")
        after = time.time()
        traces = cluster._session.traces()
        assert len(traces) == 4
        assert all(before - 0.2 < trace.start < trace.end < after + 0.2 for trace in traces)

    @pytest.mark.long
    def test_doctor_reports_each_host(self, cluster):
        report = examine(cluster._session)
        assert "alpha (ranks 0" in report and "beta (ranks 2" in report
        assert "4 ranks on the CPU, over gloo" in report

    def test_a_lost_host_is_named_and_may_come_back(self, cluster, lab):
        with ExitStack() as cut:
            times = []

            def pull_the_plug():
                cut.enter_context(lab.cut("beta"))
                times.append(time.monotonic())

            with when(all_running(cluster), pull_the_plug):
                message = fails(RankDiedError, cluster, "while True: dist.barrier()", [2, 3])
            print(f"named after {time.monotonic() - times[0]:.1f} s")
            assert time.monotonic() - times[0] < 15
            assert "The host beta has not answered" in message and "%dist restart" in message
            assert states(cluster) == ["idle", "idle", "dead", "dead"]
            assert cluster.pull("keep", rank=0) == 41
            assert "This cell was not run" in fails(RankDiedError, cluster, "pass", [2, 3])
            with pytest.raises(BadOption, match="cannot be replaced"):
                cluster.restart(ranks=[0])
        wait_until(lambda: states(cluster) == ["idle"] * 4, 45)
        assert_healthy(cluster)


@pytest.mark.long
def test_ranks_outlast_a_suspended_notebook_but_not_a_lost_or_killed_one(lab, ssh_config):
    start = "%dist start --device cpu --launcher ssh --hosts alpha:1,beta:1 "
    start += f"--launcher-arg {shlex.quote(f'-F{ssh_config}')} --env NBDIST_ORPHAN_SECONDS=5"
    with Kernel(lab.folder / "notebook") as kernel:
        dashboard = kernel.ok(start)
        kernel.ok("%%distributed\nimport time; keep = 41")
        (coordinator,) = psutil.Process(kernel.pid).children()
        coordinator.suspend()
        os.kill(kernel.pid, signal.SIGSTOP)
        time.sleep(11)  # Longer than a host, or the coordinator, may be silent.
        os.kill(kernel.pid, signal.SIGCONT)
        coordinator.resume()
        assert "41" in kernel.ok("%%distributed\ntime.sleep(1); dist.barrier(); keep").text
        cell = kernel.begin("%%distributed\nprint('busy'); time.sleep(999 * rank); dist.barrier()")
        kernel.until(lambda: "busy" in cell.text and "rank 1 is the straggler" in dashboard.text)
        assert re.search(r"0 +waiting +alpha .*\n1 +running +beta ", dashboard.text)
        ranks = {host: [p for p in lab.processes(host) if "python" in p.name()] for host in HOSTS}
        with lab.cut("beta"):
            assert_all_end(ranks["beta"], 12)
            assert all(process.is_running() for process in ranks["alpha"])
        os.kill(kernel.pid, signal.SIGKILL)
        assert_all_end(ranks["alpha"], 5)
    lab.assert_tidy(30)


def test_a_named_cluster_outlives_its_kernel_but_not_its_coordinator(lab, ssh_config):
    options = (
        f"--launcher ssh --hosts alpha:1,beta:1 --launcher-arg {shlex.quote(f'-F{ssh_config}')}"
    )
    with outliving_its_kernel(lab, options) as cluster:
        assert "alpha cpu; beta cpu" in overview.clusters().text()
        processes_of("lasting")[0].kill()
        assert "coordinator has died" in fails(nbdist.DistributedError, cluster, "pass")
    lab.assert_tidy()


@pytest.mark.slow
@pytest.mark.long
def test_a_snapshot_outlives_a_hosts_agent(lab, ssh_config):
    with over_ssh(ssh_config) as cluster:
        cluster.run("x = rank + 5")
        cluster.snapshot("x")
        agent = psutil.Process(cluster.status()[1].pid).parent().parent()
        everyone = [agent, *agent.children(recursive=True)]
        agent.kill()
        assert_all_end(everyone, 30)
        wait_until(lambda: cluster.status()[1].state == "dead")
        cluster.restart(restore=True)
        assert cluster.pull("x") == [5, 6]
    lab.assert_tidy()


def test_ssh_never_prompts(lab, ssh_config):
    with pytest.raises(StartError, match=r"(?s)ssh to alpha ended.*verification failed.*prompt"):
        over_ssh(ssh_config, "alpha:1", ["-oUserKnownHostsFile=/dev/null"])


def test_a_named_python_on_a_host_with_an_awkward_name(lab, ssh_config):
    python = lab.folder / """it's "my" python"""
    python.write_text(f'#!/bin/sh\nCHOSEN=yes exec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    arguments = [f"-oHostName={HOSTS['beta']}"]
    env = {"NBDIST_PYTHON": python, "NBDIST_INTERFACE": "switch", "PYTHONPATH": os.getcwd()}
    with over_ssh(ssh_config, "gpu_box.1+2", arguments, **env) as cluster:
        assert cluster.call(os.getenv, "CHOSEN") == ["yes", "yes"]
        assert cluster.status()[0].transport == "native"
        healthy(cluster)
    lab.assert_tidy()


@pytest.mark.parametrize(
    ("code", "theirs", "ours"),
    [
        ("import sys; sys.version_info = (3, 9)", "Python 3.9", "3.1"),
        ("import nbdist; nbdist.__version__ = '0.0.1'", "nbdist 0.0.1", nbdist.__version__),
        (
            "import torch; torch.__version__ = type(torch.__version__)('9.9.0')",
            "torch 9.9.0",
            str(torch.__version__),
        ),
    ],
    ids=["Python", "nbdist", "torch"],
)
def test_another_version_is_named(lab, ssh_config, tmp_path, code, theirs, ours):
    (tmp_path / "sitecustomize.py").write_text(code)
    with pytest.raises(StartError) as caught:
        over_ssh(ssh_config, "beta:1", PYTHONPATH=tmp_path)
    assert f"beta has {theirs}, but the notebook has {ours}" in str(caught.value)
    lab.assert_tidy()
