"""Models that are cut into stages."""

import functools

import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from tests.checking.catalogue.models import (
    GPT,
    LENGTH,
    ROWS,
    against,
    cross_entropy,
    make_pair,
    micro_batches,
    text,
)
from tests.checking.catalogue.registry import bug
from tests.checking.catalogue.stages import MICRO_BATCHES, keep_stage, pipeline_step


@bug("pipeline", "blocks.2", "norm")
def remainder_layer_dropped(planted, dtype, device):
    """Three blocks are shared between two stages by a division that rounds down."""
    model, reference = make_pair(GPT, dtype, device, depth=3)
    each = 3 // 2 if planted else -(-3 // 2)
    keep_stage(model, slice(dist.get_rank() * each, (dist.get_rank() + 1) * each))
    return against(reference, pipeline_step, model, text(device))


@bug("pipeline", "blocks.1.mlp.down", "blocks.1")
def gradients_meet_wrong_micro_batch(planted, dtype, device):
    """One stage keeps its micro-batches in a queue, and the other in a stack."""
    model, reference = make_pair(GPT, dtype, device, depth=4)
    keep_stage(model)
    step = functools.partial(pipeline_step, newest_first=(not planted, True))
    return against(reference, step, model, text(device))


def torch_stage(dtype, device):
    """A stage for torch's schedules, whose blocks keep their names."""
    model, reference = make_pair(GPT, dtype, device)
    keep_stage(model)
    model.blocks = nn.ModuleDict({str(dist.get_rank()): model.blocks[0]})
    return PipelineStage(model, dist.get_rank(), 2, device), reference


def run_schedule(schedule, batch):
    """Return the micro-batches' losses, of which the first stage has none."""
    x, y = batch
    losses = []
    if dist.get_rank() == 0:
        schedule.step(x)
    else:
        schedule.step(target=y, losses=losses)
    return [loss.detach() for loss in losses]


@bug("pipeline", "head")
def schedule_rescales_accumulated_gradients(planted, dtype, device):
    """Each run of the schedule divides the gradients, those of earlier runs included.

    Reported in pytorch/torchtitan, pull request 1732.
    """
    stage, reference = torch_stage(dtype, device)
    runs = 2

    def loss_fn(logits, y):
        return cross_entropy(logits, y) / (runs if planted else runs * MICRO_BATCHES)

    schedule = ScheduleGPipe(stage, MICRO_BATCHES, loss_fn=loss_fn, scale_grads=planted)

    def step(model, batch):
        losses = [x for part in micro_batches(batch, runs) for x in run_schedule(schedule, part)]
        return sum(losses) / (MICRO_BATCHES if planted else 1) if losses else None

    return against(reference, step, stage.submod, text(device))


@bug("pipeline", "head", "loss")
def schedule_given_summed_loss(planted, dtype, device):
    """Only the logged loss is divided by the tokens, after the schedule has run backward.

    Reported in pytorch/torchtitan, issue 2972.
    """
    stage, reference = torch_stage(dtype, device)
    tokens = ROWS * LENGTH
    before, after = (1, tokens) if planted else (tokens, 1)

    def loss_fn(logits, y):
        return cross_entropy(logits, y, reduction="sum") / before

    schedule = Schedule1F1B(stage, 4, loss_fn=loss_fn, scale_grads=False)

    def step(model, batch):
        losses = run_schedule(schedule, batch)
        return sum(losses) / after if losses else None

    return against(reference, step, stage.submod, text(device))
