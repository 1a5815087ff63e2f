"""Mixtures of experts, whose tokens travel to the rank that holds their expert."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.checking.catalogue.communication import all_to_all, average_gradients, own, own_rows
from tests.checking.catalogue.layers import shard
from tests.checking.catalogue.models import (
    HIDDEN,
    MLP,
    WIDTH,
    Classifier,
    against,
    examples,
    make_pair,
    plain_step,
    widen,
)
from tests.checking.catalogue.registry import bug

EXPERTS = 4
TOKENS = 64


class StackedExperts(nn.Module):
    """Experts in one weight, which take tokens that are sorted by expert."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) * WIDTH**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) * HIDDEN**-0.5)

    def forward(self, x, counts):
        parts = zip(x.split(counts), self.up, self.down, strict=True)
        return torch.cat([F.gelu(part @ up) @ down for part, up, down in parts])

    def keep_own(self):
        self.up, self.down = shard(self.up, 0, None), shard(self.down, 0, None)


class ListedExperts(nn.Module):
    """The same, with a module for each expert. Each rank numbers its own from zero."""

    def __init__(self):
        super().__init__()
        self.mlps = nn.ModuleList(MLP() for _ in range(EXPERTS))

    def forward(self, x, counts):
        return torch.cat([mlp(part) for mlp, part in zip(self.mlps, x.split(counts), strict=True)])

    def keep_own(self):
        self.mlps = nn.ModuleList(self.mlps[i] for i in own(torch.arange(EXPERTS)).tolist())


def count_each(choices, experts):
    return (choices[:, None] == torch.arange(experts, device=choices.device)).sum(0)


class Mixture(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = experts()

    def forward(self, x):
        weights, choices = widen(self.router(x)).softmax(-1).max(-1)
        order = choices.argsort(stable=True)
        outputs = self.dispatch(x[order], count_each(choices, EXPERTS))
        return outputs[order.argsort()] * weights[:, None].to(x.dtype)

    def dispatch(self, x, counts):
        return self.experts(x, counts.tolist())


class ParallelMixture(Mixture):
    def __init__(self, whole, undo):
        nn.Module.__init__(self)
        self.router, self.experts, self.undo = whole.router, whole.experts, undo
        self.experts.keep_own()

    def dispatch(self, x, counts):
        ranks = dist.get_world_size()
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        send, arriving = counts.view(ranks, -1).sum(1).tolist(), arriving.view(ranks, -1)
        receive = arriving.sum(1).tolist()
        # Tokens arrive sorted by sender, and the experts want them sorted by expert.
        choices = [e for row in arriving.tolist() for e, n in enumerate(row) for _ in range(n)]
        order = torch.tensor(choices, device=x.device).argsort(stable=True)
        outputs = self.experts(all_to_all(x, receive, send)[order], arriving.sum(0).tolist())
        return all_to_all(outputs[self.undo(order)], send, receive)


def divide_gradients(parameters):
    for parameter in parameters:
        parameter.grad /= dist.get_world_size()


def split_experts(dtype, device, experts, *, finish=divide_gradients, undo=torch.argsort):
    """`finish` is given the experts' parameters, whose gradients are sums over all ranks."""
    model, reference = make_pair(Classifier, dtype, device, mlp=lambda: Mixture(experts))
    for block in model.blocks:
        block.mlp = ParallelMixture(block.mlp, undo)

    def step(model, batch):
        loss = plain_step(model, batch)
        average_gradients(p for name, p in model.named_parameters() if ".experts." not in name)
        finish(p for name, p in model.named_parameters() if ".experts." in name)
        return loss

    return against(reference, step, model, own_rows(examples(dtype, device, (TOKENS,))))


@bug("expert", "blocks.1.mlp.experts")
def expert_gradients_not_divided(planted, dtype, device):
    """The experts need no all-reduce, and so miss the division that comes with it.

    pytorch/pytorch, issue 160285, reports experts' gradients that double on two ranks.
    """
    finish = (lambda parameters: None) if planted else divide_gradients
    return split_experts(dtype, device, StackedExperts, finish=finish)


@bug("expert", "blocks.1.mlp.experts")
def different_experts_averaged(planted, dtype, device):
    """The experts' gradients are averaged as if every rank held the same ones."""
    finish = average_gradients if planted else divide_gradients
    return split_experts(dtype, device, StackedExperts, finish=finish)


@bug("expert", "blocks.0.mlp")
def permutation_repeated(planted, dtype, device):
    """The experts' outputs are permuted once more, where the permutation should be undone."""
    undo = (lambda order: order) if planted else torch.argsort
    return split_experts(dtype, device, ListedExperts, undo=undo)
