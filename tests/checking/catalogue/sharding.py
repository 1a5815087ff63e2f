"""ZeRO and FSDP, which split the optimiser's state or the weights among replicas."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parameters_to_vector

from tests.checking.catalogue.communication import (
    all_gather,
    gather,
    joined,
    line,
    own_rows,
    sum_gradients,
)
from tests.checking.catalogue.layers import is_sharded, shard
from tests.checking.catalogue.models import (
    Classifier,
    against,
    averaged_step,
    examples,
    make,
    make_pair,
    plain_step,
    widen,
)
from tests.checking.catalogue.registry import bug


class OwnerOptimizer:
    """ZeRO-1 in which each parameter is updated by one rank, and then broadcast."""

    def __init__(self, model, source):
        self.model, self.source = model, source
        owned = list(model.parameters())[dist.get_rank() :: dist.get_world_size()]
        self.inner = torch.optim.SGD(owned, lr=0.5, momentum=0.9)

    def step(self):
        self.inner.step()
        for index, parameter in enumerate(self.model.parameters()):
            dist.broadcast(parameter.detach(), self.source(index))

    def zero_grad(self):
        self.model.zero_grad()


@bug("zero", "stem.bias", "head.bias")
def broadcast_from_wrong_owner(planted, dtype, device):
    """Rank 0 broadcasts everything, which undoes the other rank's updates: all the biases."""
    model, reference = make_pair(Classifier, dtype, device)
    optimizer = OwnerOptimizer(model, lambda i: 0 if planted else i % dist.get_world_size())
    batch = own_rows(examples(dtype, device))
    return against(reference, averaged_step, model, batch, optimizer=optimizer)


class FlatOptimizer:
    """ZeRO-1 in which each rank updates `size` elements of a flat, wider copy of the weights."""

    def __init__(self, model, size):
        self.model, self.size = model, size
        self.master = nn.Parameter(self.own_part(model.parameters()))
        self.inner = torch.optim.AdamW([self.master], lr=0.01)

    def own_part(self, tensors):
        padded = F.pad(widen(parameters_to_vector(tensors).detach()), (0, self.size))
        return padded.narrow(0, dist.get_rank() * self.size, self.size).clone()

    @torch.no_grad()
    def step(self):
        self.master.grad = self.own_part(p.grad for p in self.model.parameters())
        self.inner.step()
        flat = joined(self.master)
        for parameter in self.model.parameters():
            part, flat = flat[: parameter.numel()], flat[parameter.numel() :]
            parameter.view(-1)[: len(part)] = part

    def zero_grad(self):
        self.model.zero_grad()
        self.inner.zero_grad()


@bug("zero", "head.bias")
def flat_remainder_never_updated(planted, dtype, device):
    """The shards' size is rounded down, so the model's last element belongs to no rank."""
    model, reference = make_pair(Classifier, dtype, device)
    total, ranks = sum(p.numel() for p in model.parameters()), dist.get_world_size()
    optimizer = FlatOptimizer(model, total // ranks if planted else -(-total // ranks))
    batch = own_rows(examples(dtype, device))
    return against(reference, averaged_step, model, batch, optimizer=optimizer)


class GatheredLinear(nn.Module):
    """ZeRO-3: a layer that holds some of its rows, and gathers the rest when it runs."""

    def __init__(self, whole, collect):
        super().__init__()
        self.weight, self.bias = shard(whole.weight, 0, None), shard(whole.bias, 0, None)
        self.collect = collect

    def forward(self, x):
        return F.linear(x, self.collect(self.weight, 0), self.collect(self.bias, 0))


@bug("zero", "blocks.1.mlp.down")
def shard_gradient_not_reduced(planted, dtype, device):
    """A shard gets its slice of this rank's gradient, and nothing of the others'."""
    model, reference = make_pair(Classifier, dtype, device)
    collect = gather if planted else all_gather
    for block in model.blocks:
        block.mlp.up = GatheredLinear(block.mlp.up, collect)
        block.mlp.down = GatheredLinear(block.mlp.down, collect)

    def step(model, batch):
        loss = plain_step(model, batch)
        sum_gradients(p for p in model.parameters() if not is_sharded(p))
        for parameter in model.parameters():
            parameter.grad /= dist.get_world_size()
        return loss

    return against(reference, step, model, own_rows(examples(dtype, device)))


@bug("zero", "head")
def root_not_sharded(planted, dtype, device):
    """`fully_shard` is applied to the blocks alone, so nothing reduces the other layers."""
    model = make(Classifier, dtype, device)
    for block in model.blocks:
        fully_shard(block, mesh=line(device))
    if not planted:
        fully_shard(model, mesh=line(device))
    return {
        "step": plain_step,
        "model": model,
        "batch": own_rows(examples(dtype, device)),
        "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False),
    }
