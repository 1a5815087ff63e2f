"""Tensor parallelism in which the norms and residuals see a part of the sequence."""

import functools

from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from tests.checking.catalogue.communication import (
    all_gather,
    gather,
    line,
    reduce_scatter,
    split,
    sum_gradients,
)
from tests.checking.catalogue.layers import ColumnLinear, RowLinear, is_sharded, split_blocks
from tests.checking.catalogue.models import (
    GPT,
    LENGTH,
    Classifier,
    against,
    examples,
    make,
    make_pair,
    plain_step,
    text,
)
from tests.checking.catalogue.registry import bug


def split_sequence(dtype, device):
    model, reference = make_pair(GPT, dtype, device)
    split_blocks(model)
    for layer in model.modules():
        if isinstance(layer, ColumnLinear):
            layer.enter = functools.partial(all_gather, dim=1)
        elif isinstance(layer, RowLinear):
            layer.leave = functools.partial(reduce_scatter, dim=1)
    model.embed.register_forward_hook(lambda module, args, x: split(x, 1))
    model.head.register_forward_pre_hook(lambda module, args: gather(args[0], 1))
    return model, reference


def step_summing(modules):
    """A step that sums the gradients of what is replicated in `modules`."""

    def step(model, batch):
        loss = plain_step(model, batch)
        sum_gradients(p for module in modules for p in module.parameters() if not is_sharded(p))
        return loss

    return step


@bug("sequence", "norm")
def final_norm_not_reduced(planted, dtype, device):
    """The norm after the blocks keeps the gradient of this rank's positions.

    NVIDIA/Megatron-LM, issue 1446, reports that symptom.
    """
    model, reference = split_sequence(dtype, device)
    step = step_summing([model.blocks] if planted else [model.blocks, model.norm])
    return against(reference, step, model, text(device))


@bug("sequence", "blocks.1.mlp.down.bias")
def row_biases_not_reduced(planted, dtype, device):
    """The norms' gradients are summed, but the biases after a reduce-scatter need it too."""
    model, reference = split_sequence(dtype, device)
    kinds = nn.LayerNorm if planted else (nn.LayerNorm, RowLinear)
    step = step_summing([module for module in model.modules() if isinstance(module, kinds)])
    return against(reference, step, model, text(device))


@bug("sequence", "blocks.1.attn.qkv", "blocks.1.norm1")
def gathered_gradient_sliced(planted, dtype, device):
    """The backward pass of an all-gather takes a slice, where it should reduce-scatter."""
    model, reference = split_sequence(dtype, device)
    if planted:
        model.blocks[1].attn.qkv.enter = functools.partial(gather, dim=1)
    return against(reference, step_summing([model.blocks, model.norm]), model, text(device))


@bug("sequence", "blocks.0.norm")
def norm_missing_from_plan(planted, dtype, device):
    """A norm that the plan does not name runs on local positions, unknown to DTensor."""
    model = make(Classifier, dtype, device)
    plan = {
        "stem": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.0.norm": SequenceParallel(),
        "blocks.1.norm": SequenceParallel(),
        "blocks.*.mlp.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.mlp.down": RowwiseParallel(output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    if planted:
        del plan["blocks.0.norm"]
    parallelize_module(model, line(device), plan)
    return {"step": plain_step, "model": model, "batch": examples(dtype, device, (4, LENGTH))}
