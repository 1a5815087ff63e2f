"""What `nbdist.check` costs beside the reference's own step, and how many planted bugs it places.

Run `python -m benchmarks.checking`, or name parts: time, memory, catalogue.
"""

import copy
import ctypes
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import nbdist
from benchmarks.inspection import medians
from benchmarks.spmd import met, print_table, time_text
from nbdist.diagnostics.wording import size
from tests.checking import catalogue

Rows = Iterator[list[str]]
TARGET = 5
TURNS = 3
_MMAP_THRESHOLD = -3


def transformer(width: int, depth: int, rows: int, length: int) -> tuple[nn.Module, Tensor]:
    layers = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0, "gelu", batch_first=True)
        for _ in range(depth)
    )
    return nn.Sequential(*layers), torch.randn(rows, length, width)


def convolutional() -> tuple[nn.Module, Tensor]:
    blocks = (
        nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.ReLU())
        for _ in range(8)
    )
    return nn.Sequential(*blocks), torch.randn(32, 64, 32, 32)


MODELS: dict[str, Callable[..., tuple[nn.Module, Tensor]]] = {
    "transformer, 13M weights, 2,048 tokens": lambda depth=4: transformer(512, depth, 8, 256),
    "transformer, 50M weights, 256 tokens": lambda: transformer(1024, 4, 4, 64),
    "transformer, 25k weights, 128 tokens": lambda: transformer(32, 2, 8, 16),
    "convolutions, 32 images": convolutional,
}
USUAL, WIDE, TINY, IMAGES = MODELS
TIMED = [
    *((USUAL, split, "") for split in ("DDP", "FSDP2", "tensor")),
    *((USUAL, "DDP", variant) for variant in ("AdamW", "autocast", "autocast, AdamW", "a bug")),
    *((name, "DDP", variant) for name in (IMAGES, WIDE, TINY) for variant in ("", "AdamW")),
]


def prepared(name: str, split: str, variant: str, *sizes: int) -> tuple[Callable[[], Any], ...]:
    """Give the reference's own step, and the check. Every rank calls this."""
    torch.manual_seed(0)
    model, whole = MODELS[name](*sizes)
    reference, trained, wanted = copy.deepcopy(model), copy.deepcopy(model), torch.randn_like(whole)
    batch = [each.chunk(2)[dist.get_rank()] for each in (whole, wanted)]
    mesh = init_device_mesh("cpu", (2,))
    if split == "DDP":
        model = DistributedDataParallel(model)
    elif split == "FSDP2":
        for part in (*model.children(), model):
            fully_shard(part, mesh=mesh)
    else:
        batch = [whole, wanted]
        plan = {"*.linear1": ColwiseParallel(), "*.linear2": RowwiseParallel()}
        parallelize_module(model, mesh, plan)

    def step(own: nn.Module, batch: list[Tensor]) -> Tensor:
        with torch.autocast("cpu", enabled="autocast" in variant):
            loss = nn.functional.mse_loss(own(batch[0]), batch[1])
        (loss * (2 if own is model and "bug" in variant else 1)).backward()
        return loss

    ours, theirs = (
        torch.optim.AdamW(each.parameters()) if "AdamW" in variant else None
        for each in (model, trained)
    )

    def alone() -> None:
        if dist.get_rank() == 0:
            step(trained, [whole, wanted])
            if theirs:
                theirs.step()
            trained.zero_grad()
        dist.barrier()

    def checked() -> None:
        report = nbdist.check(step, model, batch, reference, optimizer=ours)
        assert report.ok != ("bug" in variant), report

    return alone, checked


def seconds(*case: str) -> list[float]:
    actions = prepared(*case)
    medians(*actions, turns=1)  # To warm up.
    return medians(*actions, turns=TURNS)


def peaks(depth: int, variant: str) -> list[int]:
    """Give how far the reference's step, and then the check, raise a rank's resident memory."""
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**16)  # So that what is freed stops being resident.

    def peak() -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))

    def rise(action: Callable[[], object]) -> int:
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        action()
        return peak() - before

    alone, checked = prepared(USUAL, "DDP", variant, depth)
    own = rise(alone)
    checked()  # DDP's first steps make its buckets anew.
    return [own, rise(checked)]


def times() -> Rows:
    with nbdist.start(2, device="cpu") as cluster:
        for case in TIMED:
            alone, checked = cluster.call(seconds, *case)[0]
            ratio = checked / alone
            sides = time_text(checked), f"its own step {time_text(alone)}", f"{ratio:.1f}x"
            yield ["; ".join(filter(None, case)), *sides, f"≤ {TARGET}x", met(ratio <= TARGET)]


def memory() -> Rows:
    with nbdist.start(2, device="cpu") as cluster:
        for variant in ("", "AdamW"):
            rises = [cluster.call(peaks, depth, variant)[0] for depth in (2, 4, 16)]
            own, checked = (deep - shallow for shallow, deep in zip(*rises[1:], strict=True))
            own += 12 * sum(each.nbytes for each in MODELS[USUAL](1)[0].parameters())
            ratio, sides = checked / own, (size(checked), f"its own weights and step {size(own)}")
            work = "; ".join(filter(None, ["Memory for 12 more layers", variant]))
            yield [work, *sides, f"{ratio:.2f}x", "≤ 1x", met(ratio <= 1)]


def planted() -> Rows:
    for dtype in (torch.float32, torch.bfloat16):
        outcomes: dict[str, catalogue.Outcome] = {}
        for world in (2, 4):
            with nbdist.start(world, device="cpu") as cluster:
                for bug in (each for each in catalogue.BUGS.values() if each.ranks == world):
                    outcomes[bug.name] = cluster.call(catalogue.outcome, bug.name, dtype)[0]
        for at, (what, share) in enumerate([("twins pass", 1), ("found", 1), ("placed", 0.9)]):
            lost = [name for name, each in outcomes.items() if not each[at]]
            count = len(outcomes) - len(lost)
            sides = f"{count} of {len(outcomes)}", ", ".join(lost), ""
            yield [
                f"{dtype}: {what}",
                *sides,
                f"≥ {share:.0%}",
                met(count >= share * len(outcomes)),
            ]


if __name__ == "__main__":
    parts = {"time": times, "memory": memory, "catalogue": planted}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part {min(unknown)!r}. Choose from {', '.join(parts)}.")
    print_table(row for name in sys.argv[1:] or parts for row in parts[name]())
