"""Clipping by a norm that is not the whole gradient's."""

import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_

from tests.checking.catalogue.communication import (
    average_gradients,
    line,
    own_rows,
    shard_fully,
    summed,
)
from tests.checking.catalogue.layers import is_sharded, split_blocks
from tests.checking.catalogue.models import (
    GPT,
    Classifier,
    against,
    examples,
    make,
    make_pair,
    plain_step,
    text,
    widen,
)
from tests.checking.catalogue.registry import bug
from tests.checking.catalogue.stages import keep_stage, pipeline_step

# Below every norm here, so that the clipping always acts.
LIMIT = 0.05


def clipped_step(model, batch):
    loss = plain_step(model, batch)
    clip_grad_norm_(model.parameters(), LIMIT)
    return loss


def squared_norm(parameters):
    return sum(widen(parameter.grad).square().sum() for parameter in parameters)


def clip(parameters, norm):
    scale = (LIMIT / (norm + 1e-6)).clamp(max=1)
    for parameter in parameters:
        parameter.grad.mul_(scale)


@bug("clipping", "head")
def clipped_before_averaging(planted, dtype, device):
    """Each replica clips its own gradient."""
    model, reference = make_pair(Classifier, dtype, device)

    def step(model, batch):
        loss = (clipped_step if planted else plain_step)(model, batch)
        average_gradients(model.parameters())
        if not planted:
            clip_grad_norm_(model.parameters(), LIMIT)
        return loss

    return against(reference, step, model, own_rows(examples(dtype, device)), clipped_step)


@bug("clipping", "head")
def replicated_weights_counted_twice(planted, dtype, device):
    """Every tensor-parallel rank adds the replicated weights to the norm.

    Reported in ROCm/TransformerEngine, pull request 715.
    """
    model, reference = make_pair(GPT, dtype, device)
    split_blocks(model)

    def step(model, batch):
        loss = plain_step(model, batch)
        counts_all = planted or dist.get_rank() == 0
        counted = [p for p in model.parameters() if counts_all or is_sharded(p)]
        clip(model.parameters(), summed(squared_norm(counted)).sqrt())
        return loss

    return against(reference, step, model, text(device), clipped_step)


@bug("clipping", "head")
def stages_clip_alone(planted, dtype, device):
    """Each pipeline stage takes the norm of its own layers."""
    model, reference = make_pair(GPT, dtype, device)
    keep_stage(model)

    def step(model, batch):
        loss = pipeline_step(model, batch)
        squared = squared_norm(model.parameters())
        clip(model.parameters(), (squared if planted else summed(squared)).sqrt())
        return loss

    return against(reference, step, model, text(device), clipped_step)


@bug("clipping", "head")
def fsdp_shards_clip_alone(planted, dtype, device):
    """The norm is taken of FSDP2's local shards, where DTensors would have given the whole."""
    model = shard_fully(make(Classifier, dtype, device), line(device))

    def step(model, batch):
        loss = plain_step(model, batch)
        gradients = [p.grad.to_local() if planted else p.grad for p in model.parameters()]
        norm = nn.utils.get_total_norm(gradients)
        nn.utils.clip_grads_with_norm_(model.parameters(), LIMIT, norm)
        return loss

    batch = own_rows(examples(dtype, device))
    return {"step": step, "model": model, "batch": batch, "reference_step": clipped_step}
