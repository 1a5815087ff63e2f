"""A training step on NCCL, in real cells, beside torch's own group in processes with no nbdist.

Its kernels take 20 ms, and the host spends 3 ms on each batch before it launches any. So a host
that waits for the GPU at each step shows. Run `python -m benchmarks.nccl_step` with two GPUs, or
`make bench-simulated` with none.
"""

import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import nbdist
from benchmarks import spmd

KERNEL_SECONDS, BATCH_SECONDS, LAYERS = 0.020, 0.003, 2
ROUNDS, TURNS, STEPS = 3, 3, 25
CASES = [(kind, fused) for kind in ("FSDP2", "DDP") for fused in (False, True)]


def cycles_per_second() -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1000)
    start.record()
    torch.cuda._sleep(200_000_000)
    end.record()
    end.synchronize()
    return 200_000_000 / start.elapsed_time(end) * 1000


def make_step(kind: str, fused: bool, cycles: int) -> Callable[[], None]:
    from torch.distributed.fsdp import fully_shard

    class Layer(torch.nn.Linear):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            torch.cuda._sleep(cycles // 3)
            y = super().forward(x)
            y.register_hook(lambda _: torch.cuda._sleep(2 * cycles // 3))
            return y

    model: Any = torch.nn.Sequential(*(Layer(16, 16, bias=False) for _ in range(LAYERS))).cuda()
    if kind == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for module in (*model, model):
            fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)
    batch = torch.ones(4, 16, device="cuda")

    def step() -> None:
        time.sleep(BATCH_SECONDS)
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def put_simulated_gpu_first() -> None:
    """A real GPU never waits for a core. Without the right to do this, the ratios are worse."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name.read_text().startswith("simulated-"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_FIFO, os.sched_param(1))


def time_steps() -> list[list[float]]:
    """For each case, each turn's seconds per step."""
    cycles = int(cycles_per_second() * KERNEL_SECONDS / LAYERS)
    times = []
    for case in CASES:
        step, ends = make_step(*case, cycles), []
        for _ in range(TURNS + 1):  # The first warms up.
            for _ in range(STEPS):
                step()
            ends.append(torch.cuda.Event(enable_timing=True))
            ends[-1].record()
            put_simulated_gpu_first()
        torch.cuda.synchronize()
        times.append([a.elapsed_time(b) / 1000 / STEPS for a, b in itertools.pairwise(ends)])
    return times


def with_torch_alone(store: dist.Store, rank: int, size: int, env: dict[str, str]) -> Any:
    if env:  # The ranks share a GPU, and pass for separate hosts.
        os.environ.update(env, NCCL_HOSTID=str(rank))
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
    try:
        return time_steps()
    finally:
        dist.destroy_process_group()


def options_for_two_ranks(*_: Any) -> dict[str, Any]:
    """For a child, since it starts CUDA, after which a process cannot fork ranks."""
    from tests.gpu.support import on_nccl

    return on_nccl(2)


def measure() -> list[list[str]]:
    options = spmd.launch(options_for_two_ranks, 1)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        theirs.append(spmd.launch(with_torch_alone, 2, options["env"] or {}))
        with nbdist.start(2, **options) as cluster:
            ours.append(cluster.call(time_steps)[0])
    rows = []
    for index, (kind, fused) in enumerate(CASES):
        mine, peers = (
            spmd.Timing.of(turn for each in rounds for turn in each[index])
            for rounds in (ours, theirs)
        )
        work = f"{kind} step of 20 ms, {'fused ' if fused else ''}AdamW"
        rows.append(spmd.at_most(work, mine, "torch", peers, 1.02))
    return rows


if __name__ == "__main__":
    spmd.print_table(measure())
