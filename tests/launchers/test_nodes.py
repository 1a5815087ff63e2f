"""A job with one command on each node, as under torchrun."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from nbdist.protocol import joining
from nbdist.protocol.options import Options, Rendezvous
from nbdist.ranksets import BadOption
from tests.launchers.lab import HOSTS
from tests.support.leaks import assert_all_end, descendants, wait_until

ROOT = Path(__file__).parents[2]
SUM = "x = torch.tensor([rank + 1.0]); dist.all_reduce(x); x = x.item()"
PLACE = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")


class Command:
    def __init__(self, folder, rendezvous, env, prefix):
        folder.mkdir()
        self.folder = folder
        with (folder / "err").open("w") as err:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-m", "tests.launchers.node", json.dumps(rendezvous)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=err,
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(ROOT), "OWN": folder.name} | env,
                text=True,
            )

    @property
    def said(self):
        return (self.folder / "err").read_text()

    def await_saying(self, text):
        wait_until(lambda: text in self.said or self.process.poll() is not None, 60, repr(text))
        assert text in self.said

    def do(self, code):
        print(code, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, self.said
        return json.loads(answer)

    def each(self, expression):
        assert self.do(f"cluster.run({f'import os; seen = {expression}'!r})") is None
        return self.do("cluster.pull('seen')")

    def total(self):
        assert self.do(f"cluster.run({SUM!r})") is None
        return self.do("cluster.pull('x')")

    def ends(self, code, text="", seconds=30):
        assert self.process.wait(seconds) == code, self.said
        assert text in self.said


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Starts a node's command. At the end, all that any of them has started must be gone."""
    monkeypatch.setenv("NBDIST_KEY_FILE", str(tmp_path / "home" / "key"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("NBDIST_INTERFACE", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    commands = []

    def start(node_rank, env=None, prefix=(), **changes):
        usual = {"nnodes": 2, "host": "127.0.0.1", "port": port, "run_id": "job", "ranks": 1}
        given = usual | {"node_rank": node_rank, "timeout": 60} | changes
        commands.append(Command(tmp_path / f"node{len(commands)}", given, env or {}, prefix))
        return commands[-1]

    start.port = port
    yield start
    left = [p for c in commands if c.process.poll() is None for p in descendants(c.process.pid)]
    for command in commands:
        with command.process:
            command.process.kill()
    assert_all_end(left, 15)
    wait_until(lambda: not list(tmp_path.glob("nbdist-*")), 10, "the agents' folders to go")


def key_file(path, text="k" * 40, mode=0o600):
    path.write_bytes(text.encode())
    path.chmod(mode)
    return path


@pytest.mark.slow
def test_nodes_run_restart_and_end_together(node):
    last, middle = node(2, nnodes=3), node(1, nnodes=3, ranks=2)
    leader = node(0, nnodes=3)
    assert leader.each(f"[int(os.environ[name]) for name in {PLACE}]") == [
        [0, 0, 1, 0],
        [1, 0, 2, 1],
        [2, 1, 2, 1],
        [3, 0, 1, 2],
    ]
    own = [[c.folder.name, str(c.folder)] for c in (leader, middle, middle, last)]
    assert leader.each("[os.environ['OWN'], os.getcwd()]") == own
    assert leader.each("os.getenv('GIVEN')") == [None, "yes", "yes", "yes"]
    (port,) = set(leader.each("int(os.environ['MASTER_PORT'])"))
    assert port != node.port
    everyone = [p for c in (leader, middle, last) for p in descendants(c.process.pid)]
    listening = {c.laddr.ip for p in everyone for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    node(1, nnodes=3).ends(1, "has --node-rank 1 already")

    death = leader.do("cluster.run('if rank == 2: os.kill(os.getpid(), 9)\\ndist.barrier()')")
    assert "RankDiedError" in death and "new, empty process" in death
    assert leader.total() == [10] * 4
    assert leader.do("cluster.restart()") is None
    assert leader.total() == [10] * 4
    assert leader.do("cluster.restart(env={'AGAIN': '1'})") is None  # It needs new agents.
    assert leader.each("[os.environ['OWN'], os.environ['AGAIN']]") == [[o, "1"] for o, _ in own]

    everyone += [p for c in (leader, middle, last) for p in descendants(c.process.pid)]
    leader.do("finish(0, '')")
    for follower in (middle, last):
        follower.ends(0)
        assert follower.said == ""
    assert_all_end(everyone)


@pytest.mark.slow
def test_one_of_the_commands_at_the_endpoint_leads_and_all_fail_with_it(node):
    commands = [node(None, host="localhost") for _ in range(2)]
    (leader,) = wait_until(lambda: [c for c in commands if "…" in c.said])
    (follower,) = set(commands) - {leader}
    assert leader.each("os.environ['OWN']") == [leader.folder.name, follower.folder.name]
    node(None, host="localhost").ends(1, "the job has its 2 nodes already")
    leader.do("finish(1, 'Rank 1 is at fault: é')")
    follower.ends(1, "Rank 1 is at fault: é\n")


@pytest.mark.slow
def test_strangers_are_refused_and_the_leader_waits_on(node, tmp_path):
    leader = node(0)
    leader.await_saying("Waiting for node rank 1")
    other, missing = key_file(tmp_path / "other"), tmp_path / "missing"
    refused = {
        "has another key than": node(1, {"NBDIST_KEY_FILE": str(other)}),
        f"has no key file at {missing}": node(1, {"NBDIST_KEY_FILE": str(missing)}),
        "its --rdzv-id is 'another'": node(1, run_id="another"),
        "it has --nnodes 3, and the leading node 2": node(1, nnodes=3),
        "--node-rank is for every node or for none": node(None, is_host=False),
        f"cannot listen on port {node.port}: Address already in use": node(0),
    }
    for text, command in refused.items():
        command.ends(1, text)
    assert not missing.exists()
    copy = key_file(tmp_path / "copy", f"\ufeff{joining.key_file().read_text().strip()}\r\n")
    follower = node(1, {"NBDIST_KEY_FILE": str(copy)})
    assert leader.total() == [3, 3]
    everyone = descendants(follower.process.pid)
    leader.process.kill()
    follower.ends(1, "The job was stopped: the process that started it has ended.")
    assert_all_end(everyone)


@pytest.mark.slow
def test_nobody_waits_for_ever(node):
    follower, leader = node(2, nnodes=4), node(0, nnodes=4, timeout=4)
    alone = node(1, host="127.0.0.2", timeout=1)
    alone.ends(1, f"No leading node answered at 127.0.0.2:{node.port} in 1 s")
    for command in (leader, follower):
        command.ends(1, "Waited 4 s for node ranks 1")
        assert "3. 2 of 4 came" in command.said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "theirs"),
    [
        ("import nbdist; nbdist.__version__ = '0.0.1'", "nbdist 0.0.1"),
        (
            "import sys\nif 'nbdist.agent' in str(sys.orig_argv):\n"
            "    import torch; torch.__version__ = type(torch.__version__)('9.9.0')",
            "torch 9.9.0",
        ),
    ],
    ids=["nbdist", "torch"],
)
def test_another_version_is_named_on_both(node, tmp_path, code, theirs):
    (tmp_path / "sitecustomize.py").write_text(code)
    for command in [node(0), node(1, {"PYTHONPATH": f"{tmp_path}:{ROOT}"})]:
        command.ends(1, f"has {theirs}, but the leading node has")


@pytest.mark.slow
@pytest.mark.long
def test_a_follower_that_is_ended_leaves_nothing_and_another_may_take_its_place(node, tmp_path):
    leader, follower = node(0), node(1)
    handler = f"lambda *_: open({str(tmp_path / 'handled')!r} + str(rank), 'w').close()"
    leader.each(f"bool(__import__('signal').signal(15, {handler}))")
    for number in (signal.SIGTERM, signal.SIGKILL):
        everyone = descendants(follower.process.pid)
        follower.process.send_signal(number)
        if number == signal.SIGTERM:
            follower.ends(1, "was ended by SIGTERM")
            assert (tmp_path / "handled1").exists()
        assert_all_end(everyone)
        assert "ended its ranks on a signal" in leader.do("cluster.run('dist.barrier()')")
        follower = node(1, {"OWN": "new"})
        wait_until(psutil.Process(follower.process.pid).net_connections)
        with pytest.raises(subprocess.TimeoutExpired):  # It is not taken for a second rank 1.
            follower.process.wait(1)
        assert leader.do("cluster.restart()") is None
        assert leader.each("os.environ['OWN']") == ["node0", "new"]
    everyone = descendants(follower.process.pid)
    (coordinator,) = psutil.Process(leader.process.pid).children()
    coordinator.kill()
    follower.ends(1, "has lost the leading node", seconds=10)
    assert_all_end(everyone)


@pytest.mark.launchers
@pytest.mark.parametrize("node_ranks", [(0, 1, 2), (None, None, None)], ids=["static", "c10d"])
@pytest.mark.long_if(when=lambda node_ranks: node_ranks[0] is None)
def test_nodes_on_two_hosts(lab, node, node_ranks):
    """The two nodes on the leader's host know it only as localhost."""
    shared = {"nnodes": 3, "host": "localhost", "env": {"NBDIST_INTERFACE": ""}}
    far = node(node_ranks[2], prefix=lab.on("beta"), ranks=2, **shared | {"host": "alpha"})
    leader = node(node_ranks[0], prefix=lab.on("alpha"), **shared)
    leader.await_saying("Waiting for")
    near = node(node_ranks[1], prefix=lab.on("alpha"), **shared)
    names = ("GROUP_RANK", "MASTER_ADDR", "GLOO_SOCKET_IFNAME")
    assert leader.each(f"[os.uname()[1], *map(os.getenv, {names})]") == [
        [host, group, HOSTS["alpha"], "wire"]
        for host, group in (("alpha", "0"), ("alpha", "1"), ("beta", "2"), ("beta", "2"))
    ]
    assert leader.total() == [10] * 4
    leader.do("finish(0, '')")
    leader.process.stdin.close()
    for command in (leader, near, far):
        command.ends(0)
    lab.assert_tidy()


def test_many_makers_of_a_key_file_get_one_private_key(tmp_path):
    file = tmp_path / "new" / "key"
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(joining.ensure_key, [file] * 8))) == 1
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert list(file.parent.iterdir()) == [file]
    assert joining.ensure_key(tmp_path / "another") != joining.read_key(file)


def test_a_key_file_that_cannot_be_trusted_is_refused(tmp_path, monkeypatch):
    with pytest.raises(BadOption, match=r"open to other users.*chmod 600 '.*my key'"):
        joining.ensure_key(key_file(tmp_path / "my key", mode=0o640))
    with pytest.raises(BadOption, match="holds 0 characters"):
        joining.ensure_key(key_file(tmp_path / "empty", "\n"))
    with pytest.raises(BadOption, match=r"cannot be read \(Is a directory\)"):
        joining.ensure_key(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(BadOption, match="belongs to another user"):
        joining.ensure_key(key_file(tmp_path / "theirs"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"node_rank": 2}, "--node-rank 2: with --nnodes 2, give a number from 0 to 1"),
        ({"nnodes": 0}, "--nnodes 0"),
        ({"ranks": 65}, "--nproc-per-node 65"),
        ({"port": 0}, "cannot meet at a:0"),
        ({"host": "::1"}, "name or IPv4 address"),
        ({"timeout": -1}, "timeout -1"),
    ],
)
def test_a_bad_rendezvous_is_refused(changes, message):
    with pytest.raises(BadOption, match=message):
        Rendezvous(**vars(Rendezvous(2, "a", 29500, "job", 0, 1, 60)) | changes)


def test_a_rendezvous_takes_the_place_of_a_launcher():
    with pytest.raises(BadOption, match="--launcher is not for a job with a command on each"):
        Options(launcher="slurm", rendezvous=Rendezvous(2, "a", 29500, "job", 0, 1, 60))
    with pytest.raises(BadOption, match="--launcher nodes: use local"):
        Options(launcher="nodes")
