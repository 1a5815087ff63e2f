"""A run of half an hour with all that can happen to it: python -m tests.long_runs.soak [MINUTES]

It fails if any process's memory grows through the second half, beyond what the metrics take.
"""

import os
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil

import nbdist
from nbdist.protocol import keeping
from nbdist.protocol.metrics import POINT
from tests.long_runs.support import TRAIN, bytes_held, set_up
from tests.support.kernel import Kernel

SAMPLE_SECONDS = 5
SAMPLES_PER_KILL = 40
MAX_GROWTH = 4 * 2**20
# So that memory which is free, and only kept by the allocator, does not count.
TRIM = "import ctypes; ctypes.CDLL(None).malloc_trim(0);"
VISITS = (
    "%%distributed\nwith torch.no_grad(): print(model(torch.randn(1, 6)).shape)",
    "%%distributed\nmodle",
    "%dist pull step",
    "%%distributed\nif rank: dist.barrier()",
    "%dist show model",
)


def processes(kernel, cluster):
    """Rank 1 is left out, since it is killed too often to show a trend."""
    first = psutil.Process(cluster.status()[0].pid)
    server = first.parent()
    return {
        "kernel": psutil.Process(kernel.manager.provisioner.pid),
        "coordinator": server.parent().parent(),
        "agent": server.parent(),
        "fork server": server,
        "rank 0": first,
    }


def anonymous(process):
    memory = process.memory_info()
    return memory.rss - memory.shared


def soak(folder, minutes):
    samples = defaultdict(list)
    with Kernel(folder) as kernel:
        kernel.ok("%dist start --name soak -n 2 --device cpu --idle-timeout 60")
        kernel.ok(f"%%distributed --setup\n{set_up('fsdp')}")
        kernel.ok("%dist snapshot model opt schedule step --every 2 --dir run")
        kernel.ok(f"%%distributed --background --restarts 999\n{TRAIN}    time.sleep(0.01)")
        with nbdist.attach("soak") as cluster:
            watched, began = processes(kernel, cluster), time.monotonic()
            for turn in range(1, int(minutes * 60 / SAMPLE_SECONDS) + 1):
                if turn % SAMPLES_PER_KILL:
                    kernel.run(VISITS[turn % len(VISITS)])
                else:
                    os.kill(cluster.status()[1].pid, signal.SIGKILL)
                time.sleep(max(0, began + turn * SAMPLE_SECONDS - time.monotonic()))
                kernel.ok(TRIM)
                for name, process in watched.items():
                    samples[name].append(anonymous(process))
                address = keeping.read_note(cluster._session._found.folder)[0]
                samples["shared memory"].append(bytes_held(address))
                assert len([*(folder / "run").glob("snapshot-*")]) <= 3
            job = cluster._session.cluster_status().background
            kernel.ok("%%distributed\nlimit = 0")
            kernel.ok("%dist wait")
            points = len(cluster.metrics())
            cluster.stop()
    print(
        f"{job.steps:,} steps, {job.restarts} restarts, {turn} visits and kills, {points:,} points"
    )
    return samples, points


def main(minutes=30.0):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NBDIST_HOME"] = str(Path(folder, "clusters"))
        samples, points = soak(Path(folder), minutes)
    grown = []
    for name, sizes in samples.items():
        half, tenth = len(sizes) // 2, max(1, len(sizes) // 10)
        middle, end = np.median(sizes[half - tenth : half]), np.median(sizes[-tenth:])
        metrics = points // 2 * np.dtype(POINT).itemsize * (name in ("kernel", "coordinator"))
        print(f"{name:14} {middle / 2**20:7.1f} MiB halfway, {end / 2**20:7.1f} at the end")
        if end - middle > MAX_GROWTH + metrics:
            grown.append(name)
    if grown:
        sys.exit(f"Memory grew in: {', '.join(grown)}.")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
