"""A pipeline of two stages, written with sends and receives."""

import torch
import torch.distributed as dist

from tests.checking.catalogue.models import WIDTH, cross_entropy, micro_batches

MICRO_BATCHES = 2


def keep_stage(gpt, blocks=None):
    """Cut a model down to this rank's stage, which by default has its half of the blocks."""
    rank = dist.get_rank()
    half = -(-len(gpt.blocks) // 2)
    gpt.blocks = gpt.blocks[blocks or slice(rank * half, (rank + 1) * half)]
    if rank == 0:
        gpt.norm = gpt.head = None
    else:
        gpt.embed = None


def pipeline_step(stage, batch, newest_first=(False, False)):
    """Run all forward passes, then all backward passes, on each stage in the order given."""
    rank = dist.get_rank()
    like = next(stage.parameters())
    passes = []
    for x, y in micro_batches(batch, MICRO_BATCHES):
        if rank == 0:
            output = stage(x)
            dist.send(output.detach(), 1)
        else:
            x = like.new_empty(*y.shape, WIDTH)
            dist.recv(x, 0)
            output = cross_entropy(stage(x.requires_grad_()), y) / MICRO_BATCHES
        passes.append((x, output))
    for x, output in reversed(passes) if newest_first[rank] else passes:
        if rank == 0:
            gradient = torch.empty_like(output)
            dist.recv(gradient, 1)
            output.backward(gradient)
        else:
            output.backward()
            dist.send(x.grad, 0)
    return None if rank == 0 else sum(loss.detach() for _, loss in passes)
