"""Tensor-parallel layers, each cut from a whole one."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.checking.catalogue.communication import copy_to, own, reduce_from


def shard(parameter, dim, group, sections=1):
    """Take this rank's part of each of a parameter's `sections`."""
    parts = [own(section, dim, group) for section in parameter.detach().chunk(sections, dim)]
    result = nn.Parameter(torch.cat(parts, dim))
    result.tensor_parallel = True
    return result


def is_sharded(parameter):
    return getattr(parameter, "tensor_parallel", False)


class ColumnLinear(nn.Module):
    def __init__(self, whole, group=None, sections=1):
        super().__init__()
        self.group = group
        self.enter = copy_to
        self.weight = shard(whole.weight, 0, group, sections)
        self.bias = None if whole.bias is None else shard(whole.bias, 0, group, sections)

    def forward(self, x):
        return F.linear(self.enter(x, group=self.group), self.weight, self.bias)


class RowLinear(nn.Module):
    def __init__(self, whole, group=None):
        super().__init__()
        self.group = group
        self.leave = reduce_from
        self.weight = shard(whole.weight, 1, group)
        self.bias = nn.Parameter(whole.bias.detach().clone())

    def forward(self, x):
        return self.leave(F.linear(x, self.weight), group=self.group) + self.bias


def first_token(vocabulary):
    """The first token of this rank's part of a vocabulary."""
    return dist.get_rank() * -(-vocabulary // dist.get_world_size())


def split_mlp(mlp, group=None):
    mlp.up = ColumnLinear(mlp.up, group)
    mlp.down = RowLinear(mlp.down, group)


def split_blocks(gpt, group=None):
    """Share each block's heads and hidden units among the ranks."""
    for block in gpt.blocks:
        block.attn.qkv = ColumnLinear(block.attn.qkv, group, sections=3)
        block.attn.proj = RowLinear(block.attn.proj, group)
        split_mlp(block.mlp, group)
