"""How soon a fault is named and healed, and what the ledger costs: python -m benchmarks.faults

With --nccl, the faults alone, on two GPUs.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import nbdist
from benchmarks import spmd
from nbdist.group.calls import Call, describe
from nbdist.group.ledger import Ledger
from nbdist.group.records import GroupLog
from nbdist.group.transports.base import Transport

FAULTS = {
    "A rank raises": "raise ValueError",
    "A rank skips a call": "pass",
    "Calls differ": "dist.all_reduce(x.int())",
    "A cycle": "dist.recv(x, 0)",
    "A rank is killed": "os.kill(os.getpid(), 9)",
}
# Rank 1 commits the fault, and rank 0 notes when it is let go.
CELL = """import os, time
x = torch.ones(4, device=device)
if rank:
    time.sleep(0.2 + {jitter})
    with open("{folder}/fault", "w") as file: file.write(str(time.time()))
    {fault}
else:
    try:
        dist.all_reduce(x); x.tolist()
    finally:
        released = time.time()"""


def limit(work: str, seconds: float, most: float) -> list[str]:
    return [
        work,
        spmd.time_text(seconds),
        "",
        "",
        f"≤ {spmd.time_text(most)}",
        spmd.met(seconds <= most),
    ]


def recovery(cluster: nbdist.Cluster, backend: str) -> Iterator[list[str]]:
    for name, fault in FAULTS.items():
        told, healed, working = [], [], []
        for turn in range(5):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    cluster.run(CELL.format(fault=fault, folder=folder, jitter=turn * 0.023))
                except nbdist.DistributedError:
                    began = float(Path(folder, "fault").read_text())
                    told.append(time.time() - began)
            cluster.run("y = torch.ones(4, device=device); dist.all_reduce(y); y.tolist();")
            working.append(time.time() - began)
            healed.append(time.time() - cluster.pull("released", rank=0))
        yield limit(f"{name}, {backend}: to the message (worst of 5)", max(told), 1)
        if backend == "nccl":
            yield limit("… from the fault to a working collective", max(working), 2)
        else:
            most = 2 if "kill" in name else 0.5
            yield limit("… from release to a working collective", max(healed), most)


class Nowhere(Transport):
    name = "nowhere"

    def issue(self, call: Call, blocking: bool) -> None:
        return None

    def abort(self) -> None:
        pass

    close = abort


def ledger_cost() -> tuple[float, float, int]:
    """Seconds to record a call; seconds for its whole way to the transport; and bytes grown."""
    group, tensors, options = dist.group.WORLD, [torch.ones(4)], dist.AllreduceOptions()
    options.asyncOp = False
    real, group.dispatcher.transports = group.dispatcher.transports, [Nowhere()]

    def calls(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            group.allreduce(tensors, options)
        return (time.perf_counter() - began) / count

    calls(200_000)
    before = psutil.Process().memory_info().rss
    seconds = statistics.median(calls(100_000) for _ in range(100))
    grown = psutil.Process().memory_info().rss - before
    group.dispatcher.transports = real
    return recording_cost(), seconds, grown


def recording_cost() -> float:
    ledger, log, tensors = Ledger(), GroupLog("0", [0]), [torch.ones(4)]
    call = Call("all_reduce", tensors, tensors, "sum")
    call.signature, call.digest, call.nbytes, call.on_gpu = describe(call, 0, [0])

    def record(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            ledger.end(ledger.begin(log, call, True))
        return (time.perf_counter() - began) / count

    return statistics.median(record(20_000) for _ in range(25))


def rows(with_recovery: bool) -> Iterator[list[str]]:
    with nbdist.start(2, device="cpu") as cluster:
        for backend in ("native", "gloo") if with_recovery else ():
            cluster.restart(backend=backend)
            yield from recovery(cluster, backend)
        cluster.restart(n=1)
        ((recording, whole, grown),) = cluster.call(ledger_cost)
    yield limit("Recording a call in the ledger", recording, 5e-6)
    yield limit("… with reading and checking torch's arguments, on the slow path", whole, 5e-6)
    work = "Memory grown over ten million calls"
    yield [work, spmd.size_text(max(0, grown)), "", "", "none (< 1 MiB)", spmd.met(grown < 2**20)]


if __name__ == "__main__":
    if "--nccl" in sys.argv:
        with nbdist.start(2, backend="nccl") as on_gpus:
            spmd.print_table(recovery(on_gpus, "nccl"))
    else:
        spmd.print_table(rows(with_recovery="--ledger-only" not in sys.argv))
