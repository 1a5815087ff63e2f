"""The one-process models, their batches and their steps."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.checking.catalogue.communication import average_gradients

FEATURES = 24
WIDTH = 32
HIDDEN = 64
HEAD_WIDTH = 8
LENGTH = 16
ROWS = 8
# Both are odd, so that their shards are uneven.
CLASSES = 11
VOCABULARY = 61
PADDING = -100


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Residual(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Classifier(nn.Module):
    def __init__(self, mlp=MLP):
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH)
        self.blocks = nn.ModuleList(Residual(mlp) for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def rotate(x, positions):
    """Apply rotary position embeddings to (batch, head, position, channel)."""
    half = x.size(-1) // 2
    frequencies = 100.0 ** -(torch.arange(half, device=x.device) / half)
    angles = positions[:, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Attention(nn.Module):
    """Causal attention over as many heads as `qkv` gives."""

    def __init__(self, query_norm):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.query_norm = nn.LayerNorm(HEAD_WIDTH) if query_norm else None
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(x).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts)
        if self.query_norm is not None:
            q = self.query_norm(q)
        return self.proj(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        positions = torch.arange(q.size(2), device=q.device)
        visible = positions[:, None] >= positions
        return attention(rotate(q, positions), rotate(k, positions), v, visible)


def attention(q, k, v, visible):
    scores = q @ k.transpose(-1, -2) * HEAD_WIDTH**-0.5
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self, query_norm):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.attn = Attention(query_norm)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = MLP()

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    """A decoder. A pipeline stage sets to None the ends that it does not hold."""

    def __init__(self, depth=2, tied=False, query_norm=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(query_norm) for _ in range(depth))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.embed.weight = self.head.weight

    def forward(self, x):
        if self.embed is not None:
            x = self.embed(x)
        for block in self.blocks.children():
            x = block(x)
        return x if self.head is None else self.head(self.norm(x))


def make(kind, dtype, device, *, seed=0, **options):
    """Build a model whose weights depend only on `seed`, leaving the random state alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return kind(**options).to(device, dtype)


def make_pair(kind, dtype, device, **options):
    """Build a model to make parallel, and its reference."""
    model = make(kind, dtype, device, **options)
    return model, copy.deepcopy(model)


def examples(dtype, device, shape=(ROWS,)):
    """Features and classes, the same on every rank."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(*shape, FEATURES, generator=generator)
    y = torch.randint(CLASSES, shape, generator=generator)
    return x.to(device, dtype), y.to(device)


def text(device, padded=False):
    """Tokens and their successors, the same on every rank. Padded rows get ever shorter."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH + 1), generator=generator)
    x, y = tokens[:, :-1].clone(), tokens[:, 1:].clone()
    if padded:
        for row in range(ROWS):
            y[row, LENGTH - 2 * row :] = PADDING
    return x.to(device), y.to(device)


def micro_batches(batch, count):
    return list(zip(*(tensor.chunk(count) for tensor in batch), strict=True))


def widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def cross_entropy(logits, y, **options):
    return F.cross_entropy(widen(logits).flatten(0, -2), y.flatten(), **options)


def plain_step(model, batch):
    x, y = batch
    loss = cross_entropy(model(x), y)
    loss.backward()
    return loss


def averaged_step(model, batch):
    loss = plain_step(model, batch)
    average_gradients(model.parameters())
    return loss


def against(reference, step, model, batch, reference_step=plain_step, **more):
    """The arguments of a check in which the reference has a step of its own."""
    return {
        "step": step,
        "model": model,
        "batch": batch,
        "reference": reference,
        "reference_step": reference_step,
        **more,
    }
