"""Replicas that each take a part of the sequence, and gather the keys and values."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.checking.catalogue.communication import (
    all_gather,
    gather,
    joined,
    own,
    sum_gradients,
    summed,
)
from tests.checking.catalogue.models import (
    GPT,
    LENGTH,
    PADDING,
    against,
    attention,
    averaged_step,
    cross_entropy,
    make_pair,
    plain_step,
    rotate,
    text,
)
from tests.checking.catalogue.registry import bug

FIRST_ATTENTION = ("blocks.0.attn", "blocks.0.attn.proj")


def split_context(dtype, device, positions, *, rotary=None, causal=None, collect=all_gather):
    """A model that sees `positions`. `rotary` and `causal` are what its parts take them for."""
    model, reference = make_pair(GPT, dtype, device)
    rotary = positions if rotary is None else rotary
    causal = positions if causal is None else causal
    visible = causal[:, None] >= joined(positions)

    def attend(q, k, v):
        return attention(rotate(q, rotary), collect(rotate(k, rotary), 2), collect(v, 2), visible)

    for block in model.blocks:
        block.attn.attend = attend
    return model, reference


def on_own_positions(dtype, device, positions, **options):
    model, reference = split_context(dtype, device, positions, **options)
    whole = text(device)
    batch = tuple(tensor[:, positions] for tensor in whole)
    return against(reference, averaged_step, model, batch, whole_batch=whole)


def consecutive(device):
    return own(torch.arange(LENGTH, device=device))


@bug("context", *FIRST_ATTENTION)
def rotary_positions_restart(planted, dtype, device):
    """Every rank numbers its positions from zero."""
    positions = consecutive(device)
    rotary = positions - positions[0] if planted else positions
    return on_own_positions(dtype, device, positions, rotary=rotary)


@bug("context", *FIRST_ATTENTION)
def causal_mask_ignores_zigzag(planted, dtype, device):
    """Each rank has an early and a late quarter, but is masked as if it had one half."""
    quarters = torch.arange(LENGTH, device=device).chunk(4)
    positions = torch.cat([quarters[dist.get_rank()], quarters[3 - dist.get_rank()]])
    causal = consecutive(device) if planted else positions
    return on_own_positions(dtype, device, positions, causal=causal)


@bug("context", "blocks.1.attn.qkv", "blocks.1.attn")
def key_gradients_not_returned(planted, dtype, device):
    """Keys and values get no gradient from the queries of other ranks."""
    collect = gather if planted else all_gather
    return on_own_positions(dtype, device, consecutive(device), collect=collect)


def successors(tokens):
    return F.pad(tokens[:, 1:], (0, 1), value=PADDING)


@bug("context", "loss", "head")
def labels_shifted_after_split(planted, dtype, device):
    """The last token of each rank's part loses its label, which lies on the next rank."""
    model, reference = split_context(dtype, device, consecutive(device))

    def step(model, tokens):
        x = own(tokens, 1)
        y = successors(x) if planted else own(successors(tokens), 1)
        loss = cross_entropy(model(x), y, reduction="sum") / summed((y != PADDING).sum())
        loss.backward()
        sum_gradients(model.parameters())
        return summed(loss)

    def reference_step(model, tokens):
        return plain_step(model, (tokens, successors(tokens)))

    return against(reference, step, model, text(device)[0], reference_step)
