"""A training step under DDP and FSDP2, over the extension and over torch's own gloo.

Run `python -m benchmarks.training`.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from benchmarks import spmd

WIDTH, LAYERS = 1024, 10  # 10.5 million parameters.


def steps(store: dist.Store, rank: int, size: int, ours: bool, style: str, batch: int) -> float:
    if ours:
        spmd.join_native(store, rank, size)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS)]
    model: nn.Module = nn.Sequential(*blocks)
    if style == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = DeviceMesh("cpu", list(range(size)))
        for module in [*blocks, model]:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(batch, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return spmd.race({"step": step}, turns=9)["step"]


def row(style: str, batch: int) -> list[str]:
    ours, gloo = (spmd.launch(steps, 2, ours, style, batch) for ours in (True, False))
    return spmd.compared(f"{style} step, 10.5 M parameters, batch {batch}", ours, "gloo", gloo, 1)


if __name__ == "__main__":
    import torch._dynamo  # Once, before the ranks fork: the first optimiser would import it.

    spmd.print_table(row(style, batch) for style in ("DDP", "FSDP2") for batch in (8, 128))
