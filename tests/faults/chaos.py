"""Random faults at random moments in one four-rank cluster: `python -m tests.faults.chaos`.

The client of one cell in four is killed while it runs, and another attaches and takes it over.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

import nbdist
from nbdist import MismatchError, RankDiedError, RankError
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.protocol import requests
from tests.support.leaks import wait_until
from tests.support.processes import coordinator_of

SIZE = 4
EXPECTED = {
    "raise": RankError,
    "skip": MismatchError,
    "mismatch": MismatchError,
    "interrupt": KeyboardInterrupt,
    "kill": RankDiedError,
    "kill in recovery": RankDiedError,
}

SETUP = """
import os, random, signal, threading, time
keep = 41
pair = dist.distributed_c10d._resolve_process_group(str(1 + rank // 2))

def step(kind, size, dtype=torch.float32, mismatched=False):
    x = torch.full((size,), rank + 1, dtype=dtype, device=device)
    if kind == 0:
        dist.all_reduce(x)
        expected = 10
    elif kind == 1:
        dist.all_reduce(x, group=pair, async_op=True).wait()
        expected = 3 if rank < 2 else 7
    elif kind == 2:
        dist.broadcast(x, 3)
        expected = 4
    else:
        sending = dist.isend(x.clone(), (rank + 1) % 4)
        dist.recv(x, (rank - 1) % 4)
        sending.wait()
        expected = (rank - 1) % 4 + 1
    # NCCL compares nothing, so a mismatched call may complete before its cell fails.
    if not (x == expected).all() and not (mismatched and x.is_cuda):
        if x.is_cuda:  # An aborted NCCL call leaves garbage, and then this raises.
            torch.cuda.synchronize()
        wrong.append((kind, size))

def die_in_recovery(stage):
    from nbdist.group import world
    setattr(world.World, stage, lambda *_: os.kill(os.getpid(), signal.SIGKILL))

def work(seed, fault, victim):
    dice = random.Random(seed)
    for _ in range(10**9 if fault in ("interrupt", "kill") else dice.randrange(12)):
        step(dice.randrange(4), dice.choice([1, 1000, 300_000]))
    if rank != victim:
        step(0, 1000, mismatched=fault == "mismatch")
    elif fault == "mismatch":
        step(*dice.choice([(0, 1000, torch.int32), (0, 1001), (2, 1000)]), mismatched=True)
    elif fault != "skip":
        if fault == "kill in recovery":
            die_in_recovery(dice.choice(["form", "_register", "_connect"]))
        raise ValueError("chaos")

wrong = []
"""


def footprint(pid):
    process = psutil.Process(pid)
    memory = process.memory_info()
    # The simulator gives a thread to each of the streams in torch's pool, as they come into use.
    names = [file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/comm")]
    threads = sum(name.strip() != "simulated-gpu" for name in names)
    return threads, process.num_fds(), (memory.rss - memory.shared) // 2**20


def footprints_of(cluster, watched):
    """Private memory in use: not library code, nor what the allocator keeps after it is freed."""
    cluster.run("import ctypes; ctypes.CDLL(None).malloc_trim(0);")
    return {name: footprint(pid) for name, pid in watched.items()}


class FirstTick(Observer):
    def __init__(self, action):
        self._actions = [action]

    def tick(self):
        if self._actions:
            self._actions.pop()()


def run_for_a_killed_client(cluster, code, delay, when_followed):
    before = cluster._session.cluster_status()
    client = f"import nbdist; nbdist.attach({before.name!r}).run({code!r}); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", client], **pipes) as doomed:
        wait_until(
            lambda: cluster._session.cluster_status().last_cell.cell != before.last_cell.cell
        )
        time.sleep(delay)
        doomed.kill()
    heir = Session(None, Observer(), before.name)
    try:
        _, error = heir.follow(requests.GetOutput(follow=True), FirstTick(when_followed))
    finally:
        heir.detach()
    if error is not None:
        raise error


def inject(cluster, dice, fault, victim, orphaned):
    code = f"work({dice.random()}, {fault!r}, {victim})"
    calls, pid = cluster.status()[victim].calls, cluster.status()[victim].pid
    over, followed, delay = threading.Event(), threading.Event(), dice.random() * 0.1

    def strike():
        while cluster.status()[victim].calls == calls and not over.wait(0.002):
            continue
        while orphaned and fault == "interrupt" and not followed.is_set() and not over.wait(0.002):
            continue
        if not over.wait(delay):
            os.kill(*((pid, signal.SIGKILL) if fault == "kill" else (os.getpid(), signal.SIGINT)))

    striker = threading.Thread(target=strike if fault in ("kill", "interrupt") else None)
    striker.start()
    try:
        if orphaned:
            run_for_a_killed_client(cluster, code, dice.random() * 0.05, followed.set)
        else:
            cluster.run(code)
    except (nbdist.DistributedError, KeyboardInterrupt) as error:
        assert type(error) is EXPECTED[fault], f"{code}: {error}"
        assert fault == "interrupt" or error.ranks == [victim], f"{code}: {error}"
    else:
        raise AssertionError(f"{code} succeeded")
    finally:
        over.set()
        striker.join()


def check(cluster, fault, replaced):
    cluster.run("kept = globals().get('keep')")
    assert cluster.pull("kept") == [None if rank == replaced else 41 for rank in range(SIZE)]
    if replaced is not None:
        cluster.run(SETUP, ranks=replaced)
    cluster.run("for kind in range(4): step(kind, 300_000)\nimport gc; gc.collect();")
    assert (wrong := cluster.pull("wrong")) == [[]] * SIZE, f"After {fault}: {wrong}"


def run(cluster, faults, seed):
    """Gives the faults by kind, and (threads, descriptors, MiB) before and after for each process.

    One rank, chosen by the seed, is never killed, so that its footprint covers the whole run.
    """
    dice, counts = random.Random(seed), Counter()
    spared = dice.randrange(SIZE)
    cluster.run("dist.new_group([0, 1]); dist.new_group([2, 3]);")
    cluster.run(SETUP)
    rank = psutil.Process(cluster.status()[spared].pid)
    watched = {"client": os.getpid(), "rank": rank.pid, "fork server": rank.ppid()}
    watched["coordinator"] = coordinator_of(cluster).pid
    warm_up = list(EXPECTED)
    for number in range(-len(warm_up), faults):
        if number == 0:
            before = footprints_of(cluster, watched)
        fault = warm_up[number] if number < 0 else dice.choice(warm_up)
        victim = dice.choice([r for r in range(SIZE) if r != spared or "kill" not in fault])
        inject(cluster, dice, fault, victim, orphaned=number % 4 == 0)
        check(cluster, fault, victim if "kill" in fault else None)
        counts[fault] += number >= 0
    after = footprints_of(cluster, watched)
    return counts, {name: (before[name], after[name]) for name in watched}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    with nbdist.start(SIZE, device=given.device, backend=given.backend) as running:
        kinds, footprints = run(running, given.faults, given.seed)
    print(f"Survived {given.faults} faults: {dict(kinds)}")
    for process, (first, last) in footprints.items():
        print(f"{process}: (threads, descriptors, MiB) {first} -> {last}")
