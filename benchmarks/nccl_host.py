"""The calling thread's CPU time for a call on NCCL, beside torch's own group, in real cells.

Run `python -m benchmarks.nccl_host` with two GPUs, or `make bench-simulated` with none.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import nbdist
from benchmarks import spmd
from nbdist.group import torch_internals

CALLS, TURNS = 100, 151


def cpu_time(call: Callable[[], Any]) -> float:
    dist.barrier()
    began = time.thread_time()
    for _ in range(CALLS):
        call()
    spent = time.thread_time() - began
    torch.cuda.synchronize()
    return spent / CALLS


def measure() -> list[list[str]]:
    store = dist.PrefixStore("stock", dist.group.WORLD.get_group_store())
    backend = dist.ProcessGroupNCCL(store, dist.get_rank(), 2, dist.ProcessGroupNCCL.Options())
    stock = torch_internals.stock_group(store, backend, "nccl", "cuda")
    x, whole = torch.zeros(1, device="cuda"), torch.zeros(2, device="cuda")
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    table: list[tuple[str, Callable[[Any], Any], float | None]] = [
        ("all_reduce", lambda group: dist.all_reduce(x, group=group), 1.1),
        ("all_gather", lambda group: gather(whole, x, group), None),
        (
            "all_reduce with `async_op=True`, then `wait()`",
            lambda group: dist.all_reduce(x, group=group, async_op=True).wait(),
            1.3,
        ),
    ]
    rows = []
    for work, call, target in table:
        turns = [[cpu_time(lambda: call(g)) for g in (None, stock)] for _ in range(TURNS + 1)]  # noqa: B023
        ours, theirs = map(spmd.Timing.of, zip(*turns[1:], strict=True))
        rows.append(spmd.at_most(work, ours, "torch", theirs, target))
    stock.shutdown()
    return rows


if __name__ == "__main__":
    with nbdist.start(2, backend="nccl") as cluster:
        spmd.print_table(cluster.call(measure)[0])
