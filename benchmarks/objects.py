"""Objects between two ranks, and to and from the notebook: python -m benchmarks.objects"""

import argparse
import contextlib
import ctypes
import gc
import logging
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ipyparallel
import psutil
import torch
import torch.distributed as dist

import nbdist
from benchmarks import spmd

LARGE, SMALL = (64, 4 * 2**20), (2000, 4096)
TENFOLD_NEEDS_BYTES = 14 * 2**30
# How far beyond linear a time may grow, and how much memory is within the noise of measuring it.
GROWTH_SLACK, RETAINED_SHARE = 1.5, 0.02

Shape = tuple[int, int]
Row = list[str]


def payload(shape: Shape) -> list[torch.Tensor]:
    return [torch.full((shape[1] // 4,), float(n)) for n in range(shape[0])]


def title(shape: Shape) -> str:
    return f"{shape[0]:,} tensors of {spmd.size_text(shape[1])}"


def median_time(action: Callable[[], Any], turns: int, before: Callable[[], Any]) -> float:
    times = []
    for _ in range(turns):
        before()
        began = time.perf_counter()
        result = action()
        times.append(time.perf_counter() - began)
        del result
    return statistics.median(times)


def status_bytes(field: str, file: str = "/proc/self/status") -> int:
    return int(re.findall(rf"^{field}:\s+(\d+)", Path(file).read_text(), re.M)[0]) * 1024


def trimmed_memory() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return status_bytes("VmRSS")


def broadcasts(
    store: Any, rank: int, size: int, shape: Shape, ours: bool, turns: int
) -> list[float]:
    """Seconds, and the most memory that a rank needed beyond the object itself."""
    if ours:
        spmd.join_native(store, rank, size)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

    def broadcast(obj: Any) -> Any:
        obj = obj if rank == 0 else None
        if ours:
            return nbdist.broadcast_object(obj)
        dist.broadcast_object_list(box := [obj])
        dist.barrier()
        return box[0]

    broadcast(payload((4, 2**21)) + payload((2, 4096)))  # Load code, and touch fixed buffers.
    # What a copy takes when it is made on the spot, with each tensor's own overhead.
    empty = trimmed_memory()
    sent = payload(shape)
    footprint = trimmed_memory() - empty
    before = trimmed_memory() - status_bytes("RssFile")  # Pages of library code do not count.
    Path("/proc/self/clear_refs").write_text("5")
    received = broadcast(sent)
    extra = status_bytes("VmHWM") - status_bytes("RssFile") - before - (footprint if rank else 0)
    assert received[-1][-1] == shape[0] - 1
    del received
    figures = torch.tensor([median_time(lambda: broadcast(sent), turns, dist.barrier), extra])
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.tolist()


def clone_time(store: Any, rank: int, size: int, shape: Shape, turns: int) -> float:
    tensors = payload(shape)
    return median_time(lambda: [tensor.clone() for tensor in tensors], turns, lambda: None)


def memory_row(work: str, shape: Shape, ours: float, torchs: float | None) -> Row:
    share = ours / (shape[0] * shape[1])
    peer = "" if torchs is None else f"torch {torchs / 2**20:.1f} MiB"
    verdict = ["< 10%", spmd.met(share < 0.1)]
    return [
        f"Extra memory, {work}",
        f"{ours / 2**20:.1f} MiB",
        peer,
        f"{share:.1%} of it",
        *verdict,
    ]


def growth_row(work: str, small: float, large: float, clone_growth: float) -> Row:
    """Fresh pages cost more than reused ones, so a plain clone may itself grow beyond tenfold."""
    most = GROWTH_SLACK * 10
    return [
        f"{work}, ten times as many",
        spmd.time_text(large),
        f"a clone grows {clone_growth:.1f}x",
        f"grows {large / small:.1f}x",
        f"≤ {most:.0f}x",
        spmd.met(large / small <= most),
    ]


def broadcast_rows(shape: Shape, clone_growth: float | None) -> Iterator[Row]:
    work = f"`broadcast_object`, {title(shape)}"
    seconds, extra = spmd.launch(broadcasts, 2, shape, True, 11)
    torch_seconds, torch_extra = spmd.launch(broadcasts, 2, shape, False, 3)
    yield spmd.compared(work, seconds, "torch", torch_seconds, 10)
    yield memory_row(title(shape), shape, extra, torch_extra)
    if clone_growth is not None:
        tenfold = (shape[0] * 10, shape[1])
        longer, extra = spmd.launch(broadcasts, 2, tenfold, True, 3)
        yield growth_row(work, seconds, longer, clone_growth)
        yield memory_row(title(tenfold), tenfold, extra, None)


def ipyparallel_times(tensors: list[torch.Tensor]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as profile:
        cluster = ipyparallel.Cluster(n=2, profile_dir=profile, log_level=logging.ERROR)
        with contextlib.redirect_stdout(None), cluster as client:
            view = client[:]
            view.execute("import torch", block=True)

            def forget() -> None:
                view.results.clear()
                client.purge_everything()

            push = median_time(lambda: view.push({"data": tensors}, block=True), 3, forget)
            return push, median_time(lambda: view.pull("data", block=True), 3, forget)


def our_times(
    cluster: Any, shape: Shape, turns: int, rank: int | None = None
) -> tuple[float, float]:
    variables = {"data": payload(shape)}
    push = median_time(lambda: cluster.push(variables), turns, lambda: cluster.run("data = None"))
    variables.clear()
    pull = median_time(lambda: cluster.pull("data", rank), turns, lambda: None)
    cluster.run("del data")
    return push, pull


def memory_in_use(cluster: Any) -> int:
    """Of the notebook and all its processes, once the allocator has returned what is free."""
    cluster.call(trimmed_memory)
    trimmed_memory()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    private = sum(status_bytes("RssAnon", f"/proc/{process.pid}/status") for process in family)
    return private + status_bytes("Shmem", "/proc/meminfo")


def transfer_rows(clone_growth: float | None) -> Iterator[Row]:
    nbytes = LARGE[0] * LARGE[1]
    with nbdist.start(n=2, device="cpu") as cluster:
        our_times(cluster, (4, 2**20), 3)
        gc.collect()
        before = memory_in_use(cluster)
        push, pull = our_times(cluster, LARGE, 7)
        retained = memory_in_use(cluster) - before
        if clone_growth is not None:
            _, pull_one = our_times(cluster, LARGE, 5, rank=0)
            long_push, long_pull = our_times(cluster, (LARGE[0] * 10, LARGE[1]), 3, rank=0)
    peer_push, peer_pull = ipyparallel_times(payload(LARGE))
    yield spmd.compared(f"`push`, {title(LARGE)}", push, "ipyparallel", peer_push, 10)
    yield spmd.compared("`pull` of them from both ranks", pull, "ipyparallel", peer_pull, 4)
    share = retained / nbytes
    verdict = [f"none (< {RETAINED_SHARE:.0%})", spmd.met(share < RETAINED_SHARE)]
    yield [
        "Memory retained after both",
        f"{retained / 2**20:.1f} MiB",
        "",
        f"{share:.1%} of it",
        *verdict,
    ]
    if clone_growth is not None:
        yield growth_row("`push`", push, long_push, clone_growth)
        yield growth_row("`pull` from one rank", pull_one, long_pull, clone_growth)


def rows(parts: list[str], tenfold: bool) -> Iterator[Row]:
    growth: dict[Shape, float | None] = dict.fromkeys((LARGE, SMALL))
    for shape in growth if tenfold else ():
        longer = spmd.launch(clone_time, 1, (shape[0] * 10, shape[1]), 3)
        growth[shape] = longer / spmd.launch(clone_time, 1, shape, 11)
    if "broadcast" in parts:
        for shape in (LARGE, SMALL):
            yield from broadcast_rows(shape, growth[shape])
    if "transfer" in parts:
        yield from transfer_rows(growth[LARGE])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["broadcast", "transfer"])
    parser.add_argument("--quick", action="store_true", help="leave out the tenfold sizes")
    options = parser.parse_args()
    roomy = psutil.virtual_memory().available >= TENFOLD_NEEDS_BYTES
    parts = [options.only] if options.only else ["broadcast", "transfer"]
    spmd.print_table(rows(parts, roomy and not options.quick))
    if not roomy:
        print(f"\nThe tenfold sizes need {TENFOLD_NEEDS_BYTES >> 30} GiB free, and were left out.")


if __name__ == "__main__":
    main()
