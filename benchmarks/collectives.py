"""The extension against gloo and MPICH, through `dist.*` with the ledger on.

Run `python -m benchmarks.collectives [PART...]`. A size is that of the largest tensor in the call.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from benchmarks import spmd
from benchmarks.spmd import compared, met, size_text

KIB, MIB = 2**10, 2**20
SIZES = (4, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
Rows = list[list[str]]


def collective(name: str, nbytes: int, dtype: torch.dtype, group: Any) -> Callable[[], Any]:
    size, rank = dist.get_world_size(), dist.get_rank()
    count = max(1, nbytes // dtype.itemsize)
    part = torch.zeros(max(1, count // size), dtype=dtype)
    whole = torch.zeros(
        count if name in ("all_reduce", "broadcast") else len(part) * size, dtype=dtype
    )
    pieces = list(whole.chunk(size)) if rank == 0 else None
    match name:
        case "all_reduce":
            return partial(dist.all_reduce, whole, group=group)
        case "broadcast":
            return partial(dist.broadcast, whole, group=group, group_src=0)
        case "reduce":
            return partial(dist.reduce, whole, group=group, group_dst=0)
        case "all_gather":
            return partial(dist.all_gather_into_tensor, whole, part, group=group)
        case "reduce_scatter":
            return partial(dist.reduce_scatter_tensor, part, whole, group=group)
        case "all_to_all":
            return partial(dist.all_to_all_single, whole.clone(), whole, group=group)
        case "gather":
            return partial(dist.gather, part, pieces, group=group, group_dst=0)
        case "scatter":
            return partial(dist.scatter, part, pieces, group=group, group_src=0)
        case "send" if rank == 0:
            return partial(dist.send, whole, group=group, group_dst=1)
        case "send":
            return lambda: dist.irecv(whole, group=group, group_src=0).wait()  # type: ignore[union-attr]
    return partial(dist.barrier, group=group)


def pair(name: str, nbytes: int, dtype: torch.dtype, gloo: Any) -> dict[str, Callable[[], Any]]:
    groups = {"ours": None, "gloo": gloo}
    return {who: collective(name, nbytes, dtype, group) for who, group in groups.items()}


def against_mpich(store: dist.Store, rank: int, size: int) -> Rows:
    from mpi4py import MPI

    if "MPICH" not in MPI.Get_library_version():
        raise SystemExit("mpi4py is not using MPICH. Install the mpich wheel.")
    spmd.join_native(store, rank, size)
    gloo, rows = spmd.stock_gloo(store, rank, size), []
    for nbytes in SIZES:
        data = torch.zeros(nbytes // 4).numpy()
        contenders = pair("all_reduce", nbytes, torch.float32, gloo)
        contenders["MPICH"] = partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, data)
        contenders["memcpy"] = partial(data.copy().__setitem__, ..., data)
        times = spmd.race(contenders, turns=9)
        targets = {
            "gloo": 20 if nbytes < MIB else 5 if nbytes == MIB else 2,
            "MPICH": None if nbytes < MIB else 0.91 if nbytes == MIB else 1,
            "memcpy": None,
        }
        work = f"all_reduce, float32, {size_text(nbytes)}"
        rows += [compared(work, times["ours"], who, times[who], targets[who]) for who in targets]
    return rows


def against_gloo(store: dist.Store, rank: int, size: int, table: list[Any], sizes: Any) -> Rows:
    spmd.join_native(store, rank, size)
    gloo, rows = spmd.stock_gloo(store, rank, size), []
    for name, dtype, target in table:
        for nbytes in [0] if name == "barrier" else sizes:
            times = spmd.race(pair(name, nbytes, dtype, gloo), seconds=0.02, turns=3)
            work = f"{name}, {str(dtype).removeprefix('torch.')}, {size_text(nbytes)}"
            work = (work if nbytes else name) + (f", {size} ranks" if size > 2 else "")
            rows.append(compared(work, times["ours"], "gloo", times["gloo"], target))
    return rows


def costs(store: dist.Store, rank: int, size: int) -> Rows:
    spmd.join_native(store, rank, size)
    dist.all_reduce(torch.zeros(16 * MIB))
    maps = psutil.Process().memory_maps()
    shared = sum(each.size for each in maps if "memfd:nbdist" in each.path) // size
    began, used = time.perf_counter(), time.process_time()
    if rank == size - 1:
        time.sleep(2)
    dist.barrier()
    load = (time.process_time() - used) / (time.perf_counter() - began)
    return [
        [f"a waiting rank, of {size}", f"{load:.2%} of a core", "", "", "< 2%", met(load < 0.02)],
        [
            f"shared memory per rank, of {size}",
            size_text(shared),
            "",
            "",
            "≤ 4 MiB",
            met(0 < shared <= 4 * MIB),
        ],
    ]


def mpich_rows() -> Iterator[list[str]]:
    mpiexec = Path(sys.executable).with_name("mpiexec")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.collectives", "--mpi-rank-in", folder]
        subprocess.run([mpiexec, "-launcher", "fork", "-n", "2", *command], check=True)
        yield from spmd.result_in(folder)


MAIN = ("broadcast", "all_gather", "reduce_scatter", "all_to_all")


def gloo_rows() -> Iterator[list[str]]:
    table: list[Any] = [(name, torch.float32, 2) for name in MAIN]
    table += [(name, torch.bfloat16, 2) for name in ("all_reduce", "reduce_scatter")]
    table += [
        (name, torch.float32, None) for name in ("reduce", "gather", "scatter", "send", "barrier")
    ]
    yield from spmd.launch(against_gloo, 2, table, SIZES)


def crowded_rows() -> Iterator[list[str]]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    table = [(name, torch.float32, 1) for name in ("all_reduce", *MAIN)]
    for size in (4, 8):
        yield from spmd.launch(against_gloo, size, table, (4, 64 * KIB, MIB, 16 * MIB))
    yield from spmd.launch(costs, 8)


PARTS = {"mpich": mpich_rows, "gloo": gloo_rows, "crowded": crowded_rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--mpi-rank-in", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.mpi_rank_in:
        return spmd.run_rank(int(os.environ["PMI_RANK"]), 2, options.mpi_rank_in, against_mpich, ())
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}: choose from {', '.join(PARTS)}")
    return spmd.print_table(row for part in options.parts or PARTS for row in PARTS[part]())


if __name__ == "__main__":
    main()
