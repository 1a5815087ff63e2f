"""Where ranks go, what Slurm is asked, and who counts as lost. Nothing is started."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nbdist import cgroups, interfaces
from nbdist.agent import folders, inventory, network
from nbdist.coordinator import launchers
from nbdist.coordinator.launchers import mpi, slurm_queue, slurm_requests, ssh
from nbdist.coordinator.launchers.slurm import arrange
from nbdist.coordinator.placement import Offer, counts, place
from nbdist.protocol.control import HostReady, LaunchedTask
from nbdist.protocol.options import Options, read
from nbdist.ranksets import BadOption


def host(name="a", gpus=0, **rest):
    made = HostReady(name, f"address of {name}", "eth0", 1234, 8, ["GPU"] * gpus, {"torch": "2"})
    return replace(made, **rest)


def options(n=None, **given):
    return Options(n, **read(**given))


def placed(offers, wanted=None):
    return [(p.host, p.local_rank, p.device) for p in place(offers, wanted or Options())]


def test_one_rank_per_gpu_numbered_host_by_host():
    places = place([Offer("1", host("a", 2)), Offer("2", host("b", 1))], Options())
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "WORLD_SIZE", "MASTER_ADDR")
    assert [(p.device, p.threads, *(p.env[name] for name in names)) for p in places] == [
        ("cuda:0", 4, "0", "0", "2", "0", "3", "address of a"),
        ("cuda:1", 4, "1", "1", "2", "0", "3", "address of a"),
        ("cuda:0", 8, "2", "0", "1", "1", "3", "address of a"),
    ]


def test_ranks_share_gpus_in_turn():
    offers = [Offer("1", host(gpus=4))]
    assert [s[2] for s in placed(offers, options(3, gpus="3,1"))] == ["cuda:3", "cuda:1", "cuda:3"]
    assert [s[2] for s in placed([Offer("1", host(gpus=1))], options(2))] == ["cuda:0"] * 2


def test_slurm_gives_each_task_one_gpu_and_its_own_cores():
    agents = {
        f"task{n}": host(gpus=1, first_core=8 * n, task=LaunchedTask(n, 2, "a")) for n in (0, 1)
    }
    places = place(arrange(agents, Options()), Options())
    assert [(p.local_rank, p.device, p.threads) for p in places] == [
        (0, "cuda:0", 8),
        (1, "cuda:0", 8),
    ]


def test_slurms_tasks_are_put_in_order_of_hosts():
    agents = {f"t{n}": host(node, task=LaunchedTask(n, 3, node)) for n, node in enumerate("aba")}
    assert [offer.agent for offer in arrange(agents, Options())] == ["t0", "t2", "t1"]
    whole = {f"t{n}": host(node, 2, task=LaunchedTask(n, 2, node)) for n, node in enumerate("ab")}
    assert [each[0] for each in placed(arrange(whole, Options()))] == list("aabb")
    named = options(launcher="slurm", hosts="b:1,a:3")
    assert [each[0] for each in placed(arrange(whole, named), named)] == list("baaa")


@pytest.mark.parametrize(
    ("visible", "found"),
    [("GPU-aaaa,GPU-cccc", 2), ("MIG-bbbb", 1), ("2", 1), ("", 0), ("GPU-none", 0)],
)
def test_gpus_are_counted_by_torch_and_not_from_the_variable(visible, found, monkeypatch, tmp_path):
    """The driver is simulated, with three GPUs. torch's own reading of the variable is real."""

    def count():
        if visible.startswith("MIG-"):  # torch leaves these to the CUDA runtime, which shows one.
            return len(torch.cuda._parse_visible_devices())
        return torch.cuda._device_count_nvml()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    uuids = ["GPU-aaaa", "GPU-bbbb", "GPU-cccc"]
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: uuids)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: len(uuids))
    monkeypatch.setattr(torch.cuda, "device_count", count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count() > 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "GPU")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    places = place([Offer("1", inventory.take(["tcp://127.0.0.1:1"], None, tmp_path))], Options())
    assert [p.device for p in places] == ([f"cuda:{n}" for n in range(found)] or ["cpu"] * 2)
    assert not any("CUDA_VISIBLE_DEVICES" in p.env for p in places)


def test_hosts_use_a_network_that_all_of_them_are_on():
    near = host("a", routes={"bridge": ("172.17.0.1", "docker0"), "lan": ("10.0.0.1", "eth1")})
    far = host("b", routes={"lan": ("10.0.0.2", "ib0")}, own_variables=["NCCL_SOCKET_IFNAME"])
    first, second = (p.env for p in place([Offer("1", near, 1), Offer("2", far, 1)], Options()))
    assert (first["GLOO_SOCKET_IFNAME"], first["NCCL_SOCKET_IFNAME"]) == ("eth1", "=eth1")
    assert (second["GLOO_SOCKET_IFNAME"], second["MASTER_ADDR"]) == ("ib0", "10.0.0.1")
    assert "NCCL_SOCKET_IFNAME" not in second
    alone = place([Offer("2", far)], Options())[0].env
    assert alone["GLOO_SOCKET_IFNAME"] == "lo" and "NCCL_SOCKET_IFNAME" not in alone


def test_hosts_behind_tunnels_offer_the_network_that_ssh_or_the_user_chose(monkeypatch):
    own = [("eth0", "172.17.0.2"), ("eth1", "10.0.0.5"), ("docker0", "172.18.0.1")]
    attached = [interfaces.Attachment(*each, f"net of {each[0]}") for each in own]
    monkeypatch.setattr(interfaces, "networks", lambda: attached)
    monkeypatch.setenv("SSH_CONNECTION", "192.0.2.1 50000 10.0.0.5 22")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert list(network.routes([])) == ["net of eth1", "net of eth0"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    assert network.routes([]) == {"net of eth0": ("172.17.0.2", "eth0")}


def test_two_containers_with_one_address_are_not_taken_for_one_host():
    offers = [Offer(name, host(name, address="172.17.0.2", tunnelled=True)) for name in "ab"]
    with pytest.raises(BadOption, match=r"a and b both have the address 172\.17\.0\.2"):
        place(offers, Options())


def test_what_cannot_be_placed_is_refused():
    mixed = [Offer("1", host("a", 1)), Offer("2", host("b"))]
    with pytest.raises(BadOption, match="no GPU on b, but does on other hosts"):
        place(mixed, Options())
    assert len(place(mixed, options(device="cpu"))) == 4
    with pytest.raises(BadOption, match="--gpus: a has no GPU 1"):
        place(mixed[:1], options(gpus="1"))
    with pytest.raises(BadOption, match="a would get 65 ranks"):
        place([Offer(str(n), host(), 1) for n in range(65)], Options())


def test_a_total_is_shared_among_hosts_without_a_count():
    assert counts([None, 1, None], 6) == [3, 1, 2]
    assert counts([None, 1], None) == [None, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs --hosts"),
        ({"hosts": "a:2,b:2", "n": 3}, "-n 3: these --hosts take 4 ranks"),
        ({"hosts": "a,b", "n": 1}, "take 2 to 128 ranks"),
        ({"hosts": "a:1,a:1"}, "names a twice"),
        ({"hosts": "a:65"}, "at most 64"),
        ({"hosts": {f"h{n}": 64 for n in range(17)}}, "1088 ranks. The most is 1024"),
        ({"hosts": "-oUser=x"}, "write each host as NAME"),
        ({"hosts": "a", "env": "NBDIST_PORTS=1-2"}, "NBDIST_PORTS=1-2: give a range"),
        ({"hosts": "a", "env": "NBDIST_ORPHAN_SECONDS=soon"}, "soon: give a whole number"),
        ({"hosts": "a", "env": "NBDIST_INTERFACE=wire9"}, "wire9: the notebook's host has only"),
        ({"launcher": "mpi", "n": 65}, "one host takes at most 64"),
        ({"launcher": "mpi", "env": "NBDIST_MPIEXEC=/no/mpiexec"}, "needs /no/mpiexec"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(given, message):
    with pytest.raises(BadOption, match=message):
        launchers.for_options(options(**{"launcher": "ssh", **given}))


def test_a_restart_drops_what_no_longer_applies():
    old = options(4, launcher="ssh", hosts="a,b", launcher_args=["-p2"])
    assert old.changed({"launcher": "local"}) == Options(4)
    assert old.changed(read(hosts="c:1")) == replace(old, n=None, hosts=(("c", 1),))


def test_slurm_is_asked_for_gpus_unless_the_user_has():
    def asked(gpus=True, **given):
        return slurm_requests.for_job(options(launcher="slurm", **given), gpus)[2:]

    assert asked(n=4) == ["--ntasks=4", "--gpus-per-task=1"]
    assert asked(n=4, gpus=False) == ["--ntasks=4"]
    assert asked(launcher_args=["--gres=gpu:a100:4"]) == ["--gres=gpu:a100:4"]
    assert asked() == ["--gpus-per-task=1", "--ntasks-per-node=1", "--nodes=1"]
    assert "--nodes=1" not in asked(launcher_args=["-w", "a,b"])
    for words in (["--gres=lscratch:10"], ["--gres", "gpumem:4g"], ["--tres-per-task=cpu=2"]):
        assert "--gpus-per-task=1" in asked(n=2, launcher_args=words)
    for words in (["--gres", "lscratch:10,gpu:2"], ["--tres-per-task=gres/gpu:1"], ["-G2"]):
        assert asked(launcher_args=words) == words
    assert "--gpus-per-node=3" in asked(hosts="a:1,b:3")
    for words in (["-p", "big"], ["-pbig"], ["--partition=big"], ["--partition", "big"]):
        assert slurm_requests.partition(options(launcher="slurm", launcher_args=words), {}) == "big"


def test_a_range_of_hosts_is_expanded():
    hosts = read(hosts="gpu[09-11,7]:2,login,r[1-2]n[0,1]")["hosts"]
    assert hosts[:4] == (("gpu09", 2), ("gpu10", 2), ("gpu11", 2), ("gpu7", 2))
    assert [host for host, _ in hosts[4:]] == ["login", "r1n0", "r1n1", "r2n0", "r2n1"]
    for bad in ("gpu[4-1]", "gpu[1-4", "gpu[a-c]", "gpu[]", "gpu[1-99999999999]"):
        with pytest.raises(BadOption, match=re.escape(f"--hosts {bad!r}")):
            read(hosts=bad)


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("3:cpu:/docker/x", {"cpu/cpu.cfs_quota_us": "4000", "cpu/cpu.cfs_period_us": "1000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, float("inf")),
    ],
)
def test_a_cpu_quota_is_read(tmp_path, own, files, cores):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroups.cpu_quota(tmp_path, tmp_path / "own") == cores


@pytest.mark.parametrize(
    ("own", "limit", "usage", "cache"),
    [
        ("0::/", "memory.max", "memory.current", "inactive_file"),
        ("4:memory:/", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_a_memory_limit_is_read_and_cached_files_leave_room(tmp_path, own, limit, usage, cache):
    (group := tmp_path / own.split(":")[1]).mkdir(exist_ok=True)
    for name, text in {"own": own, limit: 900, usage: 800, "memory.stat": f"{cache} 50"}.items():
        (group / name).write_text(f"{text}\n")
    assert cgroups.free_memory(tmp_path, group / "own") == 150


def test_slurms_states_in_words():
    waiting = slurm_queue.Job("PENDING", False, "2030-01-01T09:00:00", "Priority")
    assert waiting.describe() == "pending (Priority), expected to start at 2030-01-01T09:00:00"
    assert slurm_queue.ending(waiting, "") is None
    step = "*** STEP 7.0 ON a CANCELLED AT 2030-01-01T09:00:00 DUE TO TIME LIMIT ***"
    assert "time limit" in slurm_queue.ending(slurm_queue.Job("RUNNING"), step)


def test_only_the_folders_of_killed_agents_are_swept(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    held = folders.make()
    abandoned, young = (held.with_name(held.name + end) for end in "ab")
    for folder in (abandoned, young):
        folder.mkdir()
    for folder in (abandoned, held):
        os.utime(folder, (0, 0))
    new = folders.make()
    assert set(tmp_path.iterdir()) == {held, young, new}


@pytest.mark.slow
def test_too_few_descriptors_are_raised_or_refused():
    code = """
import resource, psutil, nbdist
from tests.support.processes import coordinator_of
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 300))
with nbdist.start(2, device="cpu") as cluster:
    assert coordinator_of(cluster).rlimit(psutil.RLIMIT_NOFILE) == (140, 300)
    cluster.restart(n=60)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert "60 ranks need 488 open files, and the hard limit here is 300" in done.stderr


def test_only_a_few_hosts_log_in_at_once(monkeypatch):
    started = []
    monkeypatch.setattr(ssh.remote, "program", lambda name, hint: name)
    silent = SimpleNamespace(said=lambda: "")
    monkeypatch.setattr(ssh.Process, "start", lambda line, *_: started.append(line[-2]) or silent)
    launcher = ssh.SshLauncher(options(launcher="ssh", hosts="n[01-12]"))
    monkeypatch.setattr(launcher, "briefing", lambda contact, agent: "")
    launcher.launch(None)
    assert len(started) == 8
    assert launcher.offers(dict.fromkeys(["host1", "host2", "host3", "host4"])) is None
    assert started == [f"n{number:02}" for number in range(1, 13)]


@pytest.mark.parametrize(
    ("arguments", "variable", "elsewhere"),
    [
        ("--oversubscribe --map-by ppr:2:node", "LANG", False),
        ("-f hosts", "LANG", True),
        ("--map-by rankfile:file=ranks", "LANG", True),
        ("--map-by=seq:FILE=hosts", "LANG", True),
        ("--prtemca prte_default_hostfile hosts", "LANG", True),
        ("", "LSB_MCPU_HOSTS", True),
        ("", "PRTE_MCA_prte_default_hostfile", True),
    ],
)
def test_mpi_listens_beyond_loopback_if_its_tasks_may_run_elsewhere(
    arguments, variable, elsewhere, monkeypatch
):
    monkeypatch.setattr(mpi.remote.addresses, "own", lambda named: ["192.0.2.1"])
    monkeypatch.setattr(os, "environ", {variable: "C"})
    launcher = mpi.MpiLauncher(options(2, launcher="mpi", launcher_args=arguments.split()))
    assert launcher.listen_on == ("192.0.2.1" if elsewhere else "127.0.0.1")
