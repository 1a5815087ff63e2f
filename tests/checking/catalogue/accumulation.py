"""Gradients that are added up over micro-batches."""

import contextlib

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.checking.catalogue.communication import (
    line,
    own_rows,
    shard_fully,
    summed,
)
from tests.checking.catalogue.models import (
    GPT,
    PADDING,
    Classifier,
    against,
    cross_entropy,
    examples,
    make,
    make_pair,
    micro_batches,
    plain_step,
    text,
    widen,
)
from tests.checking.catalogue.registry import bug

COUNT = 2


@bug("accumulation", "loss", "head")
def mean_of_micro_batch_means(planted, dtype, device):
    """Micro-batches weigh the same, however many of their tokens are padding."""
    model, reference = make_pair(GPT, dtype, device)

    def step(model, batch):
        tokens = summed((batch[1] != PADDING).sum()) / dist.get_world_size()
        total = 0
        for x, y in micro_batches(batch, COUNT):
            divisor = (y != PADDING).sum() * COUNT if planted else tokens
            loss = cross_entropy(model(x), y, reduction="sum") / divisor
            loss.backward()
            total += loss.detach()
        return total

    batch = own_rows(text(device, padded=True))
    return against(reference, step, DistributedDataParallel(model), batch)


@bug("accumulation", "head")
def no_sync_never_ends(planted, dtype, device):
    """The test for the last micro-batch is off by one."""
    model = DistributedDataParallel(make(Classifier, dtype, device))

    def step(model, batch):
        total = 0
        for index, (x, y) in enumerate(micro_batches(batch, COUNT)):
            last = index == (COUNT if planted else COUNT - 1)
            with contextlib.nullcontext() if last else model.no_sync():
                loss = cross_entropy(model(x), y) / COUNT
                loss.backward()
            total += loss.detach()
        return total

    return {"step": step, "model": model, "batch": own_rows(examples(dtype, device))}


@bug("accumulation", "head", "loss")
def only_logged_loss_divided(planted, dtype, device):
    """Under FSDP2, backward starts from a loss that is not divided by the micro-batches."""
    model, reference = make_pair(Classifier, dtype, device)

    def step(model, batch):
        total = 0
        for index, (x, y) in enumerate(micro_batches(batch, COUNT)):
            model.set_requires_gradient_sync(index == COUNT - 1)
            loss = cross_entropy(model(x), y)
            (loss if planted else loss / COUNT).backward()
            total += loss.detach() / COUNT
        return total

    batch = own_rows(examples(dtype, device))
    return against(reference, step, shard_fully(model, line(device)), batch)


@bug("accumulation", "head")
def main_gradients_not_cleared(planted, dtype, device):
    """Wider buffers, which `zero_grad` does not know, carry one pass into the next."""
    model, reference = make_pair(Classifier, dtype, device)
    buffers = [widen(torch.zeros_like(parameter)) for parameter in model.parameters()]

    def step(model, batch):
        pairs = list(zip(model.parameters(), buffers, strict=True))
        total = 0
        for micro_batch in micro_batches(batch, COUNT):
            total += plain_step(model, micro_batch).detach() / COUNT
            for parameter, buffer in pairs:
                buffer += parameter.grad / COUNT
                parameter.grad = None
        for parameter, buffer in pairs:
            parameter.grad = (summed(buffer) / dist.get_world_size()).to(parameter.dtype)
            if not planted:
                buffer.zero_()
        return total

    return against(reference, step, model, own_rows(examples(dtype, device)))
