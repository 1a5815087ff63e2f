"""Layers whose weights are split among the ranks."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.checking.catalogue.communication import all_reduce, line, reduce_from, sum_gradients
from tests.checking.catalogue.layers import (
    ColumnLinear,
    RowLinear,
    first_token,
    shard,
    split_blocks,
)
from tests.checking.catalogue.models import (
    GPT,
    HIDDEN,
    WIDTH,
    Classifier,
    against,
    examples,
    make,
    make_pair,
    plain_step,
    text,
)
from tests.checking.catalogue.registry import bug


def split_gpt(dtype, device, **options):
    model, reference = make_pair(GPT, dtype, device, **options)
    split_blocks(model)
    return model, reference


def nothing(x, group):
    return x


@bug("tensor", "blocks.1.mlp.down")
def row_output_not_reduced(planted, dtype, device):
    """A row-parallel layer passes on its partial sum."""
    model, reference = split_gpt(dtype, device)
    if planted:
        model.blocks[1].mlp.down.leave = nothing
    return against(reference, plain_step, model, text(device))


@bug("tensor", "blocks.1.mlp.up", "blocks.1.norm2")
def column_input_gradient_not_reduced(planted, dtype, device):
    """A column-parallel layer passes back a partial gradient."""
    model, reference = split_gpt(dtype, device)
    if planted:
        model.blocks[1].mlp.up.enter = nothing
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return against(reference, plain_step, model, text(device), optimizer=optimizer)


@bug("tensor", "blocks.0.attn.proj")
def row_gradient_reduced_too(planted, dtype, device):
    """A row-parallel layer's all-reduce also sums the gradient, which doubles it."""
    model, reference = split_gpt(dtype, device)
    if planted:
        model.blocks[0].attn.proj.leave = all_reduce
    return against(reference, plain_step, model, text(device))


class EarlyBiasLinear(RowLinear):
    def forward(self, x):
        return reduce_from(F.linear(x, self.weight, self.bias), self.group)


@bug("tensor", "blocks.0.mlp.down")
def bias_added_before_reduction(planted, dtype, device):
    """Every rank adds the bias to its partial sum."""
    model, reference = make_pair(Classifier, dtype, device)
    for block in model.blocks:
        block.mlp.up = ColumnLinear(block.mlp.up)
        block.mlp.down = (EarlyBiasLinear if planted else RowLinear)(block.mlp.down)
    return against(reference, plain_step, model, examples(dtype, device))


@bug("tensor", "blocks.0.attn.qkv", "blocks.0.attn.proj", "blocks.0.attn")
def fused_qkv_split_as_one(planted, dtype, device):
    """One rank gets all the queries and half of the keys, and takes them for its heads."""
    model, reference = split_gpt(dtype, device)
    if planted:
        for block, whole in zip(model.blocks, reference.blocks, strict=True):
            block.attn.qkv = ColumnLinear(whole.attn.qkv, sections=1)
    return against(reference, plain_step, model, text(device))


@bug("tensor", "blocks.1.attn.query_norm", "blocks.0.attn.query_norm")
def norm_of_heads_not_reduced(planted, dtype, device):
    """A norm that all heads share gets the gradient of only this rank's heads.

    NVIDIA/Megatron-LM, issue 7452, reports this of another shared norm.
    """
    model, reference = split_gpt(dtype, device, query_norm=True)

    def step(model, batch):
        loss = plain_step(model, batch)
        if not planted:
            for block in model.blocks:
                sum_gradients(block.attn.query_norm.parameters())
        return loss

    return against(reference, step, model, text(device))


class VocabularyEmbedding(nn.Module):
    def __init__(self, whole, mask_output):
        super().__init__()
        self.weight = shard(whole.weight, 0, None)
        self.first = first_token(whole.num_embeddings)
        self.mask_output = mask_output

    def forward(self, tokens):
        rows = tokens - self.first
        foreign = (rows < 0) | (rows >= len(self.weight))
        x = F.embedding(rows.masked_fill(foreign, 0), self.weight)
        if self.mask_output:
            x = x.masked_fill(foreign[..., None], 0)
        return reduce_from(x)


@bug("tensor", "embed")
def foreign_tokens_not_masked(planted, dtype, device):
    """A rank adds its first row for each token that lies in another rank's vocabulary."""
    model, reference = split_gpt(dtype, device)
    model.embed = VocabularyEmbedding(model.embed, mask_output=not planted)
    return against(reference, plain_step, model, text(device))


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


@bug("tensor", "blocks.0.mlp.gate_up", "blocks.0.mlp.down", "blocks.0.mlp")
def fused_gate_under_colwise_plan(planted, dtype, device):
    """`ColwiseParallel` gives one rank all the gates, half of which it takes for values."""
    model = make(Classifier, dtype, device, mlp=GatedMLP)
    between = Shard(-1) if planted else Replicate()
    for block in model.blocks:
        plan = {
            "gate_up": ColwiseParallel(output_layouts=between),
            "down": RowwiseParallel(input_layouts=between),
        }
        parallelize_module(block.mlp, line(device), plan)
    return {"step": plain_step, "model": model, "batch": examples(dtype, device)}
