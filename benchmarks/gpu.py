"""Two ranks on one GPU against gloo, and the packing kernels against torch.

Run `python -m benchmarks.gpu`.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from benchmarks import spmd
from nbdist.group import packing
from nbdist.group.transports import native

KIB, MIB = 2**10, 2**20
CALLS = {"all_reduce": dist.all_reduce, "broadcast": partial(dist.broadcast, group_src=0)}
Rows = list[list[str]]


def collectives(store: dist.Store, rank: int, size: int, device: torch.device, name: str) -> Rows:
    spmd.join_native(store, rank, size, device)
    gloo, rows = spmd.stock_gloo(store, rank, size, device.type), []
    for nbytes in (4, 64 * KIB, MIB, 16 * MIB, 64 * MIB, 256 * MIB):
        call = partial(CALLS[name], torch.zeros(nbytes // 4, device=device))  # type: ignore[arg-type]
        times = spmd.race({"ours": call, "gloo": partial(call, group=gloo)})
        work, target = f"{name}, {spmd.size_text(nbytes)}", 5 if nbytes >= 16 * MIB else None
        rows.append(spmd.compared(work, times["ours"], "gloo", times["gloo"], target))
    return rows


def buckets(store: dist.Store, rank: int, size: int, device: torch.device) -> Rows:
    spmd.join_native(store, rank, size, device)

    def row(tensors: list[torch.Tensor], action: str, peer: str, target: float) -> list[str]:
        bucket = _flatten_dense_tensors(tensors)

        def unflatten() -> None:
            torch._foreach_copy_(tensors, _unflatten_dense_tensors(bucket, tensors))

        ours = {
            "pack": partial(packing.pack, tensors, bucket),
            "unpack": partial(packing.unpack, bucket, tensors),
        }
        peers = {
            "flatten": partial(_flatten_dense_tensors, tensors),
            "unflatten and copy": unflatten,
            "device copy": partial(bucket.clone().copy_, bucket),
        }
        times = spmd.race({"ours": ours[action], peer: peers[peer]})  # type: ignore[dict-item]
        work = f"{action} {len(tensors)} tensors, {spmd.size_text(bucket.nbytes)} in all"
        return spmd.compared(work, times["ours"], peer, times[peer], target)

    small = [torch.zeros(1 + n % 500, device=device) for n in range(2000)]
    large = [torch.zeros(8 * MIB, device=device) for _ in range(8)]
    return [
        row(small, "pack", "flatten", 1),
        row(small, "unpack", "unflatten and copy", 1),
        row(large, "pack", "device copy", 0.7),
        row(large, "unpack", "device copy", 0.7),
    ]


def measure(device: torch.device) -> Iterator[list[str]]:
    """In parts, so that a run that is cut short still prints some."""
    yield from spmd.launch(buckets, 1, device)
    for name in CALLS:
        yield from spmd.launch(collectives, 2, device, name)


if __name__ == "__main__":
    # Counting can initialise CUDA, which must wait until the ranks have forked.
    if not spmd.launch(lambda *_: torch.cuda.device_count(), 1):
        raise SystemExit("This benchmark needs a GPU.")
    if not native.has_cuda():
        raise SystemExit("This benchmark needs nbdist to be built with nvcc.")
    spmd.print_table(measure(torch.device("cuda", 0)))
