"""Every other public call, small and large, beside its natural peer.

Run `python -m benchmarks.calls [PART...]`. The shapes are uneven on purpose.
"""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ipyparallel
import numpy as np
import torch
import torch.distributed as dist

import nbdist
from benchmarks import spmd
from benchmarks.collectives import KIB, MIB, Rows, beside_mpich, run_parts
from benchmarks.spmd import Timing, at_most, size_text

Action = Callable[[], Any]
# The work, our way to do it, the peer's, and the most times the peer's time that ours may take.
Contest = tuple[str, Action, Action, float | None]


def raced(contests: Callable[[Any], Iterator[Contest]]) -> Rows:
    from mpi4py import MPI

    rows = []
    for work, ours, theirs, target in contests(MPI):
        times = spmd.race({"ours": ours, "MPICH": theirs}, seconds=0.01, turns=21)
        rows.append(at_most(work, times["ours"], "MPICH", times["MPICH"], target))
    return rows


def exchanges(MPI: Any, nbytes: int) -> Iterator[Contest]:
    comm, size = MPI.COMM_WORLD, size_text(nbytes)
    peer = 1 - comm.rank
    x, y = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4)
    a, b = x.numpy(), y.numpy()

    def singly(source: int | None = peer) -> None:
        for work in (dist.isend(x, peer), dist.irecv(y, source)):
            work.wait()

    def batched() -> None:
        ops = [dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, y, peer)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()

    def in_mpi(source: int = peer) -> None:
        for request in (comm.Isend(a, peer), comm.Irecv(b, source)):
            request.Wait()

    aimed = nbytes == 4 * KIB
    yield f"`isend`, `irecv` and their waits, {size}", singly, in_mpi, 2 if aimed else None
    yield f"`batch_isend_irecv`, with its `P2POp`s, {size}", batched, in_mpi, 4 if aimed else None
    if aimed:
        work = f"`isend`, and `irecv` from any source, {size}"
        yield work, partial(singly, None), partial(in_mpi, MPI.ANY_SOURCE), None


def views(MPI: Any, nbytes: int) -> Iterator[Contest]:
    """MPI reduces no strided memory, so its side copies a view out and back."""
    comm, rows = MPI.COMM_WORLD, nbytes // 128

    def in_mpi(view: Any) -> None:
        comm.Allreduce(MPI.IN_PLACE, copy := np.ascontiguousarray(view))
        view[...] = copy

    kinds = {"every other column": torch.zeros(rows, 64)[:, ::2]}
    kinds["a transpose"] = torch.zeros(32, rows).T
    for kind, x in kinds.items():
        work, ours = f"`all_reduce` of {kind}, {size_text(nbytes)}", partial(dist.all_reduce, x)
        yield work, ours, partial(in_mpi, x.numpy()), None
        if nbytes == 4 * KIB:
            plain = partial(comm.Allreduce, MPI.IN_PLACE, x.contiguous().numpy())
            yield "The same, beside contiguous memory", ours, plain, 2


def transfers(MPI: Any) -> Iterator[Contest]:
    for nbytes in (4, 4 * KIB, 100 * KIB, 6 * MIB):
        yield from exchanges(MPI, nbytes)
    for nbytes in (4 * KIB, 100 * KIB, 6 * MIB):
        yield from views(MPI, nbytes)


def objects(MPI: Any) -> Iterator[Contest]:
    comm = MPI.COMM_WORLD
    values = {
        "a small dict": {"loss": 0.25, "step": 7, "name": "train"},
        "3,000 floats": [n / 7 for n in range(3000)],
        "a dict with an array": {"step": 7, "scores": np.zeros(37)},
        "an array of 6 MiB": np.zeros(6 * MIB, np.uint8),
    }
    for kind, value in values.items():
        for ours, theirs, given in [
            (nbdist.all_gather_object, comm.allgather, value),
            (nbdist.broadcast_object, comm.bcast, value),
            (nbdist.gather_object, comm.gather, value),
            (nbdist.scatter_object, comm.scatter, [value] * 2),
        ]:
            target = 2 if (ours, kind) == (nbdist.all_gather_object, "a small dict") else None
            work = f"`{ours.__name__}` of {kind}"
            yield work, partial(ours, given), partial(theirs, given), target


def library(MPI: Any) -> Iterator[Contest]:
    for nbytes in (3 * KIB, 6 * MIB):
        yield from _library(MPI, nbytes)


def _library(MPI: Any, nbytes: int) -> Iterator[Contest]:
    """The peer of a call whose receivers do not know the shape is mpi4py's call for objects."""
    comm, x = MPI.COMM_WORLD, torch.zeros(nbytes // 12, 3)
    a, both, pair, halves = x.numpy(), np.zeros((2, *x.shape), np.float32), [x, x], x.chunk(2)
    pieces, total = [x.clone(), x.clone()], np.zeros_like(a)
    table: dict[str, tuple[Action, Action]] = {
        "broadcast": (lambda: nbdist.broadcast(x), lambda: comm.Bcast(a)),
        "reduce": (lambda: nbdist.reduce(x), lambda: comm.Reduce(a, total)),
        "scatter": (lambda: nbdist.scatter(x, pieces), lambda: comm.Scatter(both, a)),
        "all_gather": (
            lambda: nbdist.all_gather(x),
            lambda: comm.Allgather(a, np.empty_like(both)),
        ),
        "reduce_tensor": (
            lambda: nbdist.reduce_tensor(x),
            lambda: comm.Allreduce(a, np.empty_like(a)),
        ),
        "comm.broadcast": (lambda: nbdist.comm.broadcast(x), lambda: comm.bcast(a)),
        "comm.scatter": (
            lambda: nbdist.comm.scatter(x),
            partial(comm.scatter, [half.numpy() for half in halves]),
        ),
        "comm.gather": (lambda: nbdist.comm.gather(x), lambda: comm.gather(a)),
        "comm.broadcast_coalesced": (
            lambda: nbdist.comm.broadcast_coalesced(pair),
            partial(comm.bcast, list(both)),
        ),
        "comm.reduce_add_coalesced": (
            lambda: nbdist.comm.reduce_add_coalesced(pair),
            lambda: comm.reduce(both),
        ),
    }
    for name, (ours, theirs) in table.items():
        yield f"`nbdist.{name}`, {size_text(nbytes)}", ours, theirs, None


def torchs_calls(nbytes: int) -> dict[str, Action]:
    import torch.distributed._functional_collectives as functional
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    world, mesh, first = dist.group.WORLD, init_device_mesh("cpu", (2,)), dist.get_rank() == 0
    x, value = torch.zeros(nbytes // 24, 6), {"step": 7, "data": bytes(nbytes)}

    def moved(before: Any, after: Any) -> Action:
        tensor = DTensor.from_local(x, mesh, [before])
        return lambda: tensor.redistribute(mesh, [after]).to_local()

    def there_and_back() -> None:
        for call in (dist.send_object_list, dist.recv_object_list)[:: 1 if first else -1]:
            call([value], int(first))

    return {
        "`all_gather_object`": lambda: dist.all_gather_object([None, None], value),
        "`broadcast_object_list`": lambda: dist.broadcast_object_list([value]),
        "`gather_object`": lambda: dist.gather_object(value, [None, None] if first else None),
        "`scatter_object_list`": lambda: dist.scatter_object_list([None], [value, value]),
        "`send_object_list`, there and back": there_and_back,
        "Functional `all_reduce`": lambda: functional.all_reduce(x, "sum", world).wait(),
        "Functional `all_gather`": lambda: functional.all_gather_tensor(x, 0, world).wait(),
        "Functional `reduce_scatter`": (
            lambda: functional.reduce_scatter_tensor(x, "sum", 0, world).wait()
        ),
        "Functional `all_to_all`": lambda: functional.all_to_all_single(
            x, None, None, world
        ).wait(),
        "DTensor, shards to replicas": moved(Shard(0), Replicate()),
        "DTensor, partial sums to shards": moved(Partial(), Shard(0)),
        "DTensor, rows to columns": moved(Shard(0), Shard(1)),
    }


def time_torchs_calls(store: Any, rank: int, size: int, ours: bool) -> dict[str, Any]:
    if ours:
        spmd.join_native(store, rank, size)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    times = {}
    for nbytes in (3 * KIB, 6 * MIB):
        for work, each in spmd.race(torchs_calls(nbytes), seconds=0.02, turns=7).items():
            times[f"{work}, {size_text(nbytes)}"] = each, each.spread
    return times


def torch_rows() -> Rows:
    ours, gloos = (spmd.launch(time_torchs_calls, 2, who) for who in (True, False))
    return [at_most(work, Timing(*ours[work]), "gloo", Timing(*gloos[work]), 1) for work in ours]


def in_turns(*actions: Action, turns: int = 41) -> list[Timing]:
    def timed(action: Action) -> float:
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    rounds = [[timed(action) for action in actions] for _ in range(turns)]
    return [Timing.of(times) for times in zip(*rounds, strict=True)]


def cluster_rows() -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(nbdist.start(2, device="cpu"))
        profile = stack.enter_context(tempfile.TemporaryDirectory())
        with contextlib.redirect_stdout(None):
            peer = ipyparallel.Cluster(n=2, profile_dir=profile, log_level=logging.ERROR)
            view = stack.enter_context(peer)[:]
        view.block = True
        table: list[tuple[str, Action, Action]] = [
            ("`run`", lambda: cluster.run("y = 1"), lambda: view.execute("y = 1")),
            ("`call`", lambda: cluster.call(lambda: 1), lambda: view.apply(lambda: 1)),
        ]
        for kind, x in {"a number": 3, "a tensor of 3 KiB": torch.zeros(768)}.items():
            table += [
                (f"`push` of {kind}", *(partial(each.push, {"x": x}) for each in (cluster, view))),
                (f"`pull` of {kind}", *(partial(each.pull, "x") for each in (cluster, view))),
            ]
        for work, *actions in table:
            ours, theirs = in_turns(*actions)
            yield at_most(work, ours, "ipyparallel", theirs, 1)


PARTS: dict[str, Callable[[], Any]] = {
    "transfers": partial(beside_mpich, raced, transfers),
    "objects": partial(beside_mpich, raced, objects),
    "library": partial(beside_mpich, raced, library),
    "torch": torch_rows,
    "cluster": cluster_rows,
}

if __name__ == "__main__":
    run_parts(PARTS, __doc__)
