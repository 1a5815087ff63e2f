"""Replicas that each take a part of the batch."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from tests.checking.catalogue.communication import (
    average_gradients,
    own_rows,
    sum_gradients,
    summed,
)
from tests.checking.catalogue.models import (
    Classifier,
    against,
    averaged_step,
    examples,
    make,
    make_pair,
    plain_step,
)
from tests.checking.catalogue.registry import bug


@bug("data", "head")
def gradients_summed(planted, dtype, device):
    """The all-reduce is not followed by a division."""
    model, reference = make_pair(Classifier, dtype, device)

    def step(model, batch):
        loss = plain_step(model, batch)
        (sum_gradients if planted else average_gradients)(model.parameters())
        return loss

    return against(reference, step, model, own_rows(examples(dtype, device)))


@bug("data", "head")
def forward_goes_round_ddp(planted, dtype, device):
    """The step calls the wrapped module, so DDP reduces nothing."""
    model = DistributedDataParallel(make(Classifier, dtype, device))

    def step(model, batch):
        return plain_step(getattr(model, "module", model) if planted else model, batch)

    return {"step": step, "model": model, "batch": own_rows(examples(dtype, device))}


@bug("data", "blocks.0.mlp.up")
def unfrozen_after_wrapping(planted, dtype, device):
    """DDP has no hook on a layer that was frozen when it was wrapped."""
    inner = make(Classifier, dtype, device)
    inner.blocks[0].mlp.up.requires_grad_(not planted)
    model = DistributedDataParallel(inner)
    model.requires_grad_(True)
    return {"step": plain_step, "model": model, "batch": own_rows(examples(dtype, device))}


@bug("data", "head")
def new_head_not_broadcast(planted, dtype, device):
    """Each rank draws a new head from its own seed, and keeps it."""
    model, reference = make_pair(Classifier, dtype, device)
    model.head = make(Classifier, dtype, device, seed=dist.get_rank()).head
    if not planted:
        for parameter in model.head.parameters():
            dist.broadcast(parameter.detach(), 0)

    return against(reference, averaged_step, model, own_rows(examples(dtype, device)))


def average_bucket(parameters):
    flat = summed(parameters_to_vector(p.grad for p in parameters)) / dist.get_world_size()
    for p, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        p.grad.copy_(part.view_as(p))


@bug("data", "stem")
def last_bucket_not_flushed(planted, dtype, device):
    """Buckets are reduced when they are full, which the last one never is."""
    model, reference = make_pair(Classifier, dtype, device)

    def step(model, batch):
        loss = plain_step(model, batch)
        bucket = []
        for parameter in reversed(list(model.parameters())):
            bucket.append(parameter)
            if len(bucket) == 4:
                average_bucket(bucket)
                bucket = []
        if bucket and not planted:
            average_bucket(bucket)
        return loss

    return against(reference, step, model, own_rows(examples(dtype, device)))


@bug("data", "head")
def countdown_not_reset(planted, dtype, device):
    """Hooks reduce when the last gradient arrives, but count right only in the first pass."""
    model, reference = make_pair(Classifier, dtype, device)
    parameters = list(model.parameters())
    waiting = len(parameters)

    def arrived(_):
        nonlocal waiting
        waiting -= 1
        if waiting == 0:
            average_bucket(parameters)
            if not planted:
                waiting = len(parameters)

    for parameter in parameters:
        parameter.register_post_accumulate_grad_hook(arrived)
    return against(reference, plain_step, model, own_rows(examples(dtype, device)))
