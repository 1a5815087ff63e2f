"""A training step under DDP, FSDP2 and tensor parallelism, over the extension and over gloo.

Run `python -m benchmarks.training`.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from benchmarks import spmd

WIDTH, LAYERS = 1024, 10  # 10.5 million parameters.
BLOCKS, BLOCK_WIDTH, HEAD_WIDTH, TOKENS = 4, 64, 16, 16  # A step makes 16 all-reduces of 4 KiB.


class Sum(torch.autograd.Function):
    """Over the ranks, in the forward pass or else in the backward pass."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, now: bool) -> torch.Tensor:
        context.now, x = now, x.clone()
        if now:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        if not context.now:
            dist.all_reduce(gradient := gradient.contiguous().clone())
        return gradient, None


class Block(nn.Module):
    """A transformer's, with its heads and its hidden units shared out among the ranks."""

    def __init__(self, size: int) -> None:
        super().__init__()
        own = BLOCK_WIDTH // size
        self.norms = nn.ModuleList(nn.LayerNorm(BLOCK_WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(BLOCK_WIDTH, 3 * own), nn.Linear(own, BLOCK_WIDTH, False)
        self.mlp = nn.Sequential(
            nn.Linear(BLOCK_WIDTH, 4 * own), nn.GELU(), nn.Linear(4 * own, BLOCK_WIDTH, False)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(Sum.apply(self.norms[0](x), False))
        heads = qkv.unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + Sum.apply(self.out(attended.transpose(1, 2).flatten(2)), True)
        return x + Sum.apply(self.mlp(Sum.apply(self.norms[1](x), False)), True)


def build(style: str, batch: int, size: int) -> tuple[nn.Module, torch.Tensor]:
    if style == "TP":
        blocks: list[nn.Module] = [Block(size) for _ in range(BLOCKS)]
        return nn.Sequential(*blocks), torch.randn(batch, TOKENS, BLOCK_WIDTH)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS)]
    model: nn.Module = nn.Sequential(*blocks)
    if style == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = DeviceMesh("cpu", list(range(size)))
        for module in [*blocks, model]:
            fully_shard(module, mesh=mesh)
    return model, torch.randn(batch, WIDTH)


def steps(store: dist.Store, rank: int, size: int, ours: bool, style: str, batch: int) -> Any:
    if ours:
        spmd.join_native(store, rank, size)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    torch.manual_seed(0)
    model, inputs = build(style, batch, size)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    timing = spmd.race({"step": step}, seconds=0.1, turns=15)["step"]
    return timing, timing.spread


def row(work: str, style: str, batch: int) -> list[str]:
    ours, gloo = (spmd.Timing(*spmd.launch(steps, 2, o, style, batch)) for o in (True, False))
    return spmd.compared(work, ours, "gloo", gloo, 1)


def rows() -> Iterator[list[str]]:
    yield row(f"Tensor-parallel step, {BLOCKS} transformer blocks of width {BLOCK_WIDTH}", "TP", 1)
    for style in ("DDP", "FSDP2"):
        for batch in (8, 128):
            yield row(f"{style} step, 10.5 M parameters, batch {batch}", style, batch)


if __name__ == "__main__":
    import torch._dynamo  # Once, before the ranks fork: the first optimiser would import it.

    spmd.print_table(rows())
