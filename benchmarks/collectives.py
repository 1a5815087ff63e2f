"""The extension against MPICH and gloo, in real cells, with diagnosis on.

Run `python -m benchmarks.collectives [PART...]`. A size is that of the largest tensor in the call.
"""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import nbdist
from benchmarks import spmd
from benchmarks.spmd import at_most, compared, met, size_text

KIB, MIB = 2**10, 2**20
SIZES = (4, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
MAIN = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
EVERY = (*MAIN, "reduce", "gather", "scatter", "send")
Rows = list[list[str]]


def buffers(name: str, nbytes: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    size, count = dist.get_world_size(), max(1, nbytes // dtype.itemsize)
    part = torch.zeros(max(1, count // size), dtype=dtype)
    undivided = name in ("all_reduce", "broadcast", "reduce", "send")
    return part, torch.zeros(count if undivided else len(part) * size, dtype=dtype)


def collective(name: str, nbytes: int, dtype: torch.dtype, group: Any) -> Callable[[], Any]:
    part, whole = buffers(name, nbytes, dtype)
    first = dist.get_rank() == 0
    pieces = list(whole.chunk(dist.get_world_size())) if first else None
    match name:
        case "all_reduce":
            return partial(dist.all_reduce, whole, group=group)
        case "broadcast":
            return partial(dist.broadcast, whole, group=group, group_src=0)
        case "reduce":
            return partial(dist.reduce, whole, group=group, group_dst=0)
        case "all_gather":
            gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            return partial(gather, whole, part, group=group)
        case "reduce_scatter":
            scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
            return partial(scatter, part, whole, group=group)
        case "all_to_all":
            return partial(dist.all_to_all_single, whole.clone(), whole, group=group)
        case "gather":
            return partial(dist.gather, part, pieces, group=group, group_dst=0)
        case "scatter":
            return partial(dist.scatter, part, pieces, group=group, group_src=0)
        case "send" if first:
            return partial(dist.send, whole, group=group, group_dst=1)
        case "send" if group is None:
            return partial(dist.recv, whole, 0)
        case "send":  # `recv` would look the stock group up in torch's registry.
            return lambda: group.recv([whole], 0, 0).wait()
    return partial(dist.barrier, group=group)


def in_mpi(name: str, nbytes: int) -> Callable[[], Any]:
    from mpi4py import MPI

    part, whole = (tensor.numpy() for tensor in buffers(name, nbytes, torch.float32))
    comm = MPI.COMM_WORLD
    first = comm.rank == 0
    return {
        "all_reduce": partial(comm.Allreduce, MPI.IN_PLACE, whole),
        "broadcast": partial(comm.Bcast, whole),
        "reduce": partial(comm.Reduce, *((MPI.IN_PLACE, whole) if first else (whole, None))),
        "all_gather": partial(comm.Allgather, part, whole),
        "reduce_scatter": partial(comm.Reduce_scatter_block, whole, part),
        "all_to_all": partial(comm.Alltoall, whole, whole.copy()),
        "gather": partial(comm.Gather, part, whole),
        "scatter": partial(comm.Scatter, whole, part),
        "send": partial(comm.Send, whole, 1) if first else partial(comm.Recv, whole, 0),
        "barrier": comm.Barrier,
    }[name]


def small_calls() -> Rows:
    from mpi4py import MPI

    comm, subgroup = MPI.COMM_WORLD, dist.new_group([0, 1])
    subcomm, peer = comm.Dup(), 1 - comm.rank
    x, y = torch.zeros(1), torch.zeros(2, 3)
    a, b = x.numpy(), y.numpy()

    def round_trip(send: Any, recv: Any, data: Any) -> Callable[[], Any]:
        one, other = (send, recv) if peer else (recv, send)
        return lambda: (one(data, peer), other(data, peer))

    def allreduce() -> None:
        comm.Allreduce(MPI.IN_PLACE, a)

    table: list[tuple[str, Any, Any, float]] = [
        ("`dist.all_reduce` of 4 B", lambda: dist.all_reduce(x), allreduce, 2),
        ("`nbdist.all_reduce` of 4 B", lambda: nbdist.all_reduce(x), allreduce, 1),
        (
            "`async_op=True`, then `wait()`",
            lambda: dist.all_reduce(x, async_op=True).wait(),
            lambda: comm.Iallreduce(MPI.IN_PLACE, a).Wait(),
            2.5,
        ),
        (
            "A round trip of `send` and `recv`",
            round_trip(dist.send, dist.recv, x),
            round_trip(comm.Send, comm.Recv, a),
            3,
        ),
        (
            '`broadcast_object({"lr": 1})`',
            lambda: nbdist.broadcast_object({"lr": 1}),
            lambda: comm.bcast({"lr": 1}),
            4,
        ),
        (
            "Two `dist.all_reduce`, of shapes that alternate",
            lambda: (dist.all_reduce(x), dist.all_reduce(y)),
            lambda: (comm.Allreduce(MPI.IN_PLACE, a), comm.Allreduce(MPI.IN_PLACE, b)),
            2,
        ),
        (
            "`dist.all_reduce` on a subgroup",
            lambda: dist.all_reduce(x, group=subgroup),
            lambda: subcomm.Allreduce(MPI.IN_PLACE, a),
            2,
        ),
    ]
    rows = []
    for work, ours, theirs, target in table:
        times = spmd.race({"ours": ours, "MPICH": theirs}, turns=21)
        rows.append(at_most(work, times["ours"], "MPICH", times["MPICH"], target))
    return rows


def large_all_reduces() -> Rows:
    rows = []
    for nbytes, target in ((MIB, 1.2), (16 * MIB, 1.5), (64 * MIB, 2)):
        ours = collective("all_reduce", nbytes, torch.float32, None)
        times = spmd.race({"ours": ours, "MPICH": in_mpi("all_reduce", nbytes)}, turns=21)
        work = f"all_reduce, {size_text(nbytes)}"
        rows.append(compared(work, times["ours"], "MPICH", times["MPICH"], target))
    return rows


def every_size(table: list[Any], sizes: Any, target: float, with_mpich: bool) -> Rows:
    warnings.simplefilter("ignore", FutureWarning)
    size, rows = dist.get_world_size(), []
    gloo = spmd.stock_gloo(dist.group.WORLD.get_group_store(), dist.get_rank(), size)
    for name, dtype in table:
        for nbytes in [0] if name == "barrier" else sizes:
            groups = {"ours": None, "gloo": gloo}
            calls = {who: collective(name, nbytes, dtype, group) for who, group in groups.items()}
            if with_mpich and dtype == torch.float32:
                calls["MPICH"] = in_mpi(name, nbytes)
            times = spmd.race(calls, seconds=0.015, turns=5)
            ours = times.pop("ours")
            work = f"{name}, {str(dtype).removeprefix('torch.')}, {size_text(nbytes)}"
            work = (work if nbytes else name) + (f", {size} ranks" if size > 2 else "")
            for who, theirs in times.items():
                rows.append(compared(work, ours, who, theirs, target if who == "gloo" else None))
    return rows


def costs() -> Rows:
    size = dist.get_world_size()
    dist.all_reduce(torch.zeros(16 * MIB))
    maps = psutil.Process().memory_maps()
    shared = sum(each.size for each in maps if "memfd:nbdist" in each.path) // size
    dist.barrier()
    began, used = time.perf_counter(), time.process_time()
    if dist.get_rank() == size - 1:
        time.sleep(4)
    dist.barrier()
    load = (time.process_time() - used) / (time.perf_counter() - began)
    fits = met(0 < shared <= 4 * MIB)
    return [
        [f"a waiting rank, of {size}", f"{load:.2%} of a core", "", "", "< 2%", met(load < 0.02)],
        [f"shared memory per rank, of {size}", size_text(shared), "", "", "≤ 4 MiB", fits],
    ]


def beside_mpich(function: Callable[..., Rows], *args: Any) -> Rows:
    with nbdist.start(2, device="cpu", launcher="mpi") as cluster:
        cluster.run("from mpi4py import MPI\nassert 'MPICH' in MPI.Get_library_version()")
        return spmd.in_cells(cluster, function, *args)


def every_rows() -> Rows:
    table = [(name, torch.float32) for name in (*EVERY, "barrier")]
    table += [(name, torch.bfloat16) for name in ("all_reduce", "reduce_scatter")]
    return beside_mpich(every_size, table, SIZES, 2, True)


def crowded_rows() -> Iterator[list[str]]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    table = [(name, torch.float32) for name in MAIN]
    for size in (4, 8):
        with nbdist.start(size, device="cpu") as cluster:
            sizes = (4, 64 * KIB, MIB, 16 * MIB)
            yield from spmd.in_cells(cluster, every_size, table, sizes, 1, False)
            yield from spmd.in_cells(cluster, costs) if size == 8 else ()


PARTS: dict[str, Callable[[], Any]] = {
    "small": partial(beside_mpich, small_calls),
    "large": partial(beside_mpich, large_all_reduces),
    "every": every_rows,
    "crowded": crowded_rows,
}


def run_parts(table: dict[str, Callable[[], Any]], description: str) -> None:
    """Print the rows of the parts that the command line names, or of all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(table)}")
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(table):
        parser.error(f"there is no part {unknown.pop()}: choose from {', '.join(table)}")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    spmd.print_table(row for part in parts or table for row in table[part]())


if __name__ == "__main__":
    run_parts(PARTS, __doc__)
