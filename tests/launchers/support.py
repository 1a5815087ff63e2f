import json
import os
import signal
import stat
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import nbdist
from nbdist.cli import main
from nbdist.client.cluster import Cluster
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.protocol import registry
from nbdist.protocol.options import Options, read
from tests.faults.healthy import assert_healthy, states
from tests.support.kernel import Kernel
from tests.support.leaks import assert_all_end, descendants
from tests.support.processes import processes_of, stop_named_clusters

AWKWARD = """it's "$(echo so)" `echo very` {odd} 100% \\ ; END\nEND\né"""
SCRIPT = [sys.executable, str(Path(__file__).parent.parent / "library" / "launched.py")]
MIXED_CELL = """
from mpi4py import MPI
world = MPI.COMM_WORLD
roles = nbdist.roles.SymmetricRoleMaker(world)
x = torch.tensor([float(world.allreduce(rank + 1))])
dist.all_reduce(x)
roles.barrier_all()
seen = [world.rank, world.size, x.item(), roles.is_worker, roles.all_gather(dist.get_rank())]
"""


class Notices(Observer):
    def __init__(self):
        self.texts = []

    def notice(self, text):
        self.texts.append(text)


def over_ssh(config, hosts="alpha:1,beta:1", arguments=(), sync=None, **env):
    given = read(hosts=hosts, env=env, launcher_args=["-F", str(config), *arguments], sync=sync)
    return Cluster(Session(Options(device="cpu", launcher="ssh", **given), Observer()))


def healthy(cluster):
    cluster.push({"keep": 41})
    assert_healthy(cluster)


def all_running(cluster):
    return lambda: set(states(cluster)) <= {"running", "waiting"}


@contextmanager
def outliving_its_kernel(lab, options):
    """Ranks whose kernel was killed in a cell that then met a fault. Checks that they all end."""
    try:
        with Kernel(lab.folder / "notebook") as kernel:
            kernel.ok(f"%dist start --name lasting --device cpu {options}")
            code = "import time; keep = 41; print('busy'); time.sleep(1)\nif rank: dist.barrier()"
            cell = kernel.begin(f"%%distributed\n{code}")
            kernel.until(lambda: "busy" in cell.text)
            os.kill(kernel.pid, signal.SIGKILL)
        cluster, processes = nbdist.attach("lasting"), processes_of("lasting")
        assert_healthy(cluster)
        assert "verdict: missing" in [event.change for event in cluster._session.events()]
        yield cluster
    finally:
        stop_named_clusters()
    assert_all_end(processes, 15)


def assert_mixes_mpi_and_torch(cluster):
    size = len(cluster.status())
    cluster.run(MIXED_CELL)
    total = size * size * (size + 1) / 2
    assert cluster.pull("seen") == [
        [rank, size, total, rank % 2 == 1, list(range(size))] for rank in range(size)
    ]


def assert_keys_are_hidden(cluster, lab, *folders):
    def ranks_key():
        return sys.modules["IPython"].get_ipython().kernel.session.key.decode()

    clients = registry.key_in(registry.folder_of(cluster._session.cluster_status().name))
    keys = [clients, *cluster.call(ranks_key, ranks=0)]
    assert all(len(key) >= 32 for key in keys)
    texts = []
    for process in {*descendants(os.getpid()), *lab.processes("alpha"), *lab.processes("beta")}:
        with suppress(psutil.NoSuchProcess):
            texts.append(" ".join(process.cmdline()))
    assert any("nbdist.agent" in text for text in texts)
    for folder in folders:
        for made in folder.glob("nbdist-*"):
            assert not stat.S_IMODE(made.stat().st_mode) & 0o077
    assert not any(key in text for key in keys for text in texts)


def seen_by_script(folder):
    seen = [json.loads(path.read_text()) for path in sorted(folder.glob("[0-9].json"))]
    return [(*one["env"][:3], one["sum"]) for one in seen]


def exported_notebook(folder):
    """A script that writes [[3.0, 3.0], [0, 1]] to result.json, when run on two ranks."""
    cells = [
        "%load_ext nbdist\n%dist start -n 2 --device cpu",
        "import json\nscale = 1.0\n%dist push scale",
        "%%distributed\nx = torch.tensor(scale * (rank + 1))\ndist.all_reduce(x)\ny = x.item()",
        "%dist pull y rank",
        "with open('result.json', 'w') as file:\n    json.dump([y, rank], file)",
    ]
    listed = [{"cell_type": "code", "source": source} for source in cells]
    (folder / "n.ipynb").write_text(json.dumps({"nbformat": 4, "metadata": {}, "cells": listed}))
    assert main(["export", "--strict", str(folder / "n.ipynb")]) == 0
    return [sys.executable, str(folder / "n.py")]
