"""Losses whose terms lie on several ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.checking.catalogue.communication import (
    all_gather,
    all_reduce,
    gather,
    line,
    own_rows,
    reduce_from,
    shard_fully,
    summed,
)
from tests.checking.catalogue.layers import ColumnLinear, first_token
from tests.checking.catalogue.models import (
    FEATURES,
    GPT,
    HIDDEN,
    PADDING,
    ROWS,
    VOCABULARY,
    WIDTH,
    Classifier,
    against,
    cross_entropy,
    examples,
    make,
    make_pair,
    plain_step,
    text,
    widen,
)
from tests.checking.catalogue.registry import bug


@bug("loss", "loss", "head")
def uneven_batches_weigh_the_same(planted, dtype, device):
    """One rank has five rows and the other three, and DDP averages their means."""
    model, reference = make_pair(Classifier, dtype, device)
    batch = tuple(tensor.split([5, 3])[dist.get_rank()] for tensor in examples(dtype, device))

    def step(model, batch):
        x, y = batch
        divisor = len(y) if planted else ROWS / dist.get_world_size()
        loss = cross_entropy(model(x), y, reduction="sum") / divisor
        loss.backward()
        return loss

    return against(reference, step, DistributedDataParallel(model), batch)


@bug("loss", "head", "loss")
def divided_by_all_tokens_and_averaged(planted, dtype, device):
    """The loss is divided by all ranks' tokens, and FSDP2 divides by the ranks again."""
    model = shard_fully(make(GPT, dtype, device), line(device))

    def step(model, batch):
        x, y = batch
        loss = cross_entropy(model(x), y, reduction="sum") / summed((y != PADDING).sum())
        (loss if planted else loss * dist.get_world_size()).backward()
        return summed(loss)

    batch = own_rows(text(device, padded=True))
    return {"step": step, "model": model, "batch": batch, "reference_step": plain_step}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries, self.keys = (
            nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
            for _ in range(2)
        )

    def forward(self, a, b):
        return F.normalize(self.queries(a), dim=-1), F.normalize(self.keys(b), dim=-1)


def contrast(queries, keys, first):
    matches = first + torch.arange(len(queries), device=queries.device)
    loss = cross_entropy(10 * queries @ keys.T, matches)
    loss.backward()
    return loss


@bug("loss", "keys.2", "keys", "loss")
def negatives_gathered_without_gradient(planted, dtype, device):
    """A contrastive loss sends no gradient to the keys that came from other ranks."""
    model, reference = make_pair(Towers, dtype, device)
    views, _ = examples(dtype, device, (2, ROWS))

    def step(model, batch):
        queries, keys = model(*batch)
        keys = (gather if planted else all_gather)(keys, 0)
        return contrast(queries, keys, dist.get_rank() * len(queries))

    def reference_step(model, batch):
        return contrast(*model(*batch), 0)

    return against(reference, step, DistributedDataParallel(model), own_rows(views), reference_step)


def vocabulary_parallel_loss(dtype, device, *, share_maximum=True, reduce=reduce_from):
    model, reference = make_pair(GPT, dtype, device)
    model.head = ColumnLinear(model.head)

    def step(model, batch):
        x, y = batch
        logits = widen(model(x))
        maximum = logits.detach().amax(-1, keepdim=True)
        if share_maximum:
            dist.all_reduce(maximum, dist.ReduceOp.MAX)
        logits = logits - maximum
        columns = first_token(VOCABULARY) + torch.arange(logits.size(-1), device=device)
        target = reduce((logits * (columns == y[..., None])).sum(-1))
        loss = (reduce(logits.exp().sum(-1)).log() - target).mean()
        loss.backward()
        return loss

    return against(reference, step, model, text(device))


@bug("loss", "loss")
def vocabulary_maximum_not_shared(planted, dtype, device):
    """Each rank shifts its part of the logits by its own maximum."""
    return vocabulary_parallel_loss(dtype, device, share_maximum=not planted)


@bug("loss", "loss", "head")
def vocabulary_loss_summed_in_backward(planted, dtype, device):
    """The loss's all-reduce also sums the gradient, which every rank already has whole."""
    return vocabulary_parallel_loss(dtype, device, reduce=all_reduce if planted else reduce_from)
