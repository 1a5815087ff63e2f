"""Hosts that cannot connect to the notebook, so that ssh carries their connections."""

import hashlib
import os
import shlex
import shutil
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from nbdist import RankDiedError, StartError
from nbdist.protocol import registry
from tests.faults.healthy import assert_healthy, fails, states, when
from tests.launchers.lab import HOSTS, NOTEBOOK, run
from tests.launchers.support import assert_keys_are_hidden, healthy, over_ssh
from tests.support.leaks import assert_all_end, descendants, wait_until

pytestmark = pytest.mark.launchers


def coordinator_of(cluster):
    name = cluster._session.cluster_status().name
    return psutil.Process(registry.read(registry.folder_of(name)).pid)


def logins(cluster):
    """Every ssh that the cluster has now."""
    found = []
    for process in descendants(coordinator_of(cluster).pid):
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.cmdline()[:1] == [shutil.which("ssh")] else []
    return found


def tunnelled(cluster):
    """Whether each rank has no connection to the notebook's address."""

    def peers():
        return [c.raddr.ip for c in psutil.Process().net_connections() if c.raddr]

    return [NOTEBOOK not in own for own in cluster.call(peers)]


def script(path, text):
    path.write_text(f'#!/bin/sh\n{text}\nexec {shlex.quote(sys.executable)} "$@"\n')
    path.chmod(0o755)
    return {"NBDIST_PYTHON": path, "PYTHONPATH": os.getcwd()}


class TestTwoHostsBehindNat:
    """alpha's sshd forwards nothing, and each login prints before its command does."""

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, lab, ssh_config):
        env = script(lab.folder / "chatty", "echo Welcome")
        source = lab.folder / "notebook" / "source"
        source.mkdir()
        (source / "synced.py").write_text("VALUE = 7")
        with (
            lab.behind_nat("alpha"),
            lab.behind_nat("beta"),
            over_ssh(ssh_config, "alpha:2,beta:1", sync=source, **env) as cluster,
        ):
            cluster.push({"keep": 41})
            yield cluster
            everyone = descendants(coordinator_of(cluster).pid)
        assert_all_end(everyone)
        lab.assert_tidy()

    def test_the_ranks_find_each_other(self, cluster, lab):
        assert tunnelled(cluster) == [True] * 3
        names = ["LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "GLOO_SOCKET_IFNAME"]
        assert cluster.call(lambda: [os.environ[name] for name in names]) == [
            [size, host, HOSTS["alpha"], "wire"] for size, host in ("20", "20", "11")
        ]
        assert_healthy(cluster)
        assert cluster.call(lambda: __import__("synced").VALUE) == [7] * 3
        assert_keys_are_hidden(cluster, lab)
        agents = cluster.call(lambda: psutil.Process().parent().parent().net_connections())
        assert {each.laddr.ip for own in agents for each in own} == {"127.0.0.1"}

    def test_no_byte_is_lost_when_every_ssh_is_killed_again_and_again(self, cluster, capsys):
        big, kills = torch.rand(2**24), []

        def kill_logins():
            while len(kills) < 4:
                time.sleep(0.7)
                kills.append([p.kill() for p in wait_until(lambda: logins(cluster))])

        def digest(tensor):
            return hashlib.sha256(tensor.numpy()).hexdigest()

        with when(lambda: True, kill_logins):
            while len(kills) < 4:
                cluster.push({"big": big}, ranks=[2])
                cluster.run("for n in range(300): dist.barrier(); rank or print(n)")
                assert digest(cluster.pull("big", rank=2)) == digest(big)
                printed = capsys.readouterr().out.split()
                assert [int(word) for word in printed if word.isdigit()][-300:] == [*range(300)]
        assert_healthy(cluster)

    def test_a_cell_goes_on_when_a_router_forgets_the_sessions(self, cluster, lab):
        ports = [c.laddr.port for process in logins(cluster) for c in process.net_connections()]
        assert len(ports) >= 2
        with lab.ruled("notebook", *(f"ipproto tcp sport {port} blackhole" for port in ports)):
            assert_healthy(cluster)

    def test_a_dead_rank_is_replaced_and_all_restart(self, cluster):
        code = "import os\nif rank == 2: os.kill(os.getpid(), 9)\ndist.barrier()"
        assert "new, empty process" in fails(RankDiedError, cluster, code, [2])
        healthy(cluster)
        cluster.restart()
        healthy(cluster)

    @pytest.mark.long
    def test_a_lost_host_is_named_and_may_come_back(self, cluster, lab):
        with lab.cut("beta"):
            assert "beta has not answered" in fails(RankDiedError, cluster, "dist.barrier()", [2])
        wait_until(lambda: states(cluster) == ["idle"] * 3, 45)
        assert_healthy(cluster)


@pytest.mark.long
def test_ranks_outlast_a_suspended_coordinator_but_not_a_lost_or_killed_one(lab, ssh_config):
    with lab.behind_nat("alpha"), lab.behind_nat("beta"):
        cluster = over_ssh(ssh_config, NBDIST_ORPHAN_SECONDS=5)
        coordinator = coordinator_of(cluster)
        everyone = descendants(coordinator.pid)
        ranks = {host: [p for p in lab.processes(host) if is_ours(p)] for host in HOSTS}
        try:
            coordinator.suspend()
            with lab.cut("beta"):
                assert_all_end(ranks["beta"], 12)
            time.sleep(1)
            assert all(process.is_running() for process in ranks["alpha"])
        finally:
            coordinator.kill()
            cluster.stop(force=True)
        assert_all_end(ranks["alpha"], 4)
        lab.assert_tidy(30)
        assert_all_end(everyone, 30)


def is_ours(process):
    return "nbdist.agent" in " ".join(process.cmdline())


def test_a_host_is_not_misled_by_a_stranger_at_the_notebooks_address(lab, ssh_config):
    """alpha has the notebook's other address itself. Its jump host, beta, needs no tunnel."""
    config = lab.folder / "jumping"
    config.write_text(
        f"Host alpha\n ProxyJump beta\nHost *\n ControlMaster auto\n ControlPath {lab.folder}/%n\n"
        f" ClearAllForwardings yes\n{ssh_config.read_text()}"
    )
    lab.ip("alpha", "address add 10.78.0.1/32 dev lo")
    try:
        with lab.for_a_while(), lab.ruled("alpha", f"to {NOTEBOOK} prohibit"):
            lab.daemon("alpha", sys.executable, "-m", "http.server", "-b", "10.78.0.1", "41000")
            listening = ("ip", "netns", "exec", lab.namespace("alpha"), "ss", "-ltn")
            lab.await_daemons(lambda: ":41000" in run(*listening))
            with over_ssh(config, NBDIST_PORTS="41000-41002") as cluster:
                assert tunnelled(cluster) == [True, False]
                assert cluster.call(os.getenv, "GLOO_SOCKET_IFNAME") == ["wire"] * 2
                healthy(cluster)
    finally:
        lab.ip("alpha", "address delete 10.78.0.1/32 dev lo")
    lab.assert_tidy()


def test_hosts_that_cannot_reach_each_other_are_named(lab, ssh_config):
    with (
        lab.ruled("alpha", f"to {HOSTS['beta']} prohibit"),
        lab.ruled("beta", f"to {HOSTS['alpha']} prohibit"),
        pytest.raises(StartError, match=rf"alpha cannot reach beta at {HOSTS['beta']} \(wire\)"),
    ):
        over_ssh(ssh_config, NBDIST_INTERFACE="decoy")
    lab.assert_tidy()


def test_a_tunnel_that_cannot_be_opened_is_explained(lab, ssh_config, tmp_path):
    env = script(tmp_path / "once", f"mkdir {tmp_path}/used || {{ echo Only once >&2; exit 3; }}")
    message = r"(?s)alpha cannot reach the notebook.*code 3.*Only once.*NBDIST_INTERFACE"
    with pytest.raises(StartError, match=message):
        over_ssh(ssh_config, "alpha:1", NBDIST_INTERFACE="decoy", **env)
    lab.assert_tidy(5)
