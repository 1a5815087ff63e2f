"""Right code in the shapes that people write, on which a check must raise no alarm.

Each function is called on two ranks with their device, and gives the arguments of a check.
"""

import copy
import random
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.checking.catalogue.communication import average_gradients, line, own_rows, summed
from tests.checking.catalogue.models import (
    CLASSES,
    FEATURES,
    GPT,
    PADDING,
    VOCABULARY,
    WIDTH,
    Classifier,
    against,
    averaged_step,
    cross_entropy,
    examples,
    make,
    make_pair,
    micro_batches,
    plain_step,
    text,
)

CASES = {}
FLOAT = torch.float32


def case(build):
    CASES[build.__name__] = build
    return build


def arguments(model, batch, step=plain_step, optimizer=torch.optim.AdamW):
    optimizer = optimizer and optimizer(model.parameters(), lr=1e-3)
    return {"step": step, "model": model, "batch": batch, "optimizer": optimizer}


def encoder(depth=4):
    """torch's own layers, which have dropout, and all begin as copies of one."""
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, dropout=0.1, batch_first=True)
    layers = [copy.deepcopy(layer) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))


def convolutional(norm=lambda channels: nn.GroupNorm(2, channels)):
    layers = [nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout2d()]
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(CLASSES))


def images(device):
    x, y = examples(FLOAT, device, (8, 3, FEATURES))
    return x, y[:, 0, 0]


def built(kind, device, batch):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = kind()
        model(batch[0].cpu())
    return model.to(device)


@case
def dropout_in_attention_and_between_layers(device):
    return arguments(DDP(make(encoder, FLOAT, device)), own_rows(text(device)))


@case
def convolutions_with_a_relu_in_place(device):
    model = DDP(built(convolutional, device, images(device)), gradient_as_bucket_view=True)
    return arguments(model, own_rows(images(device)), optimizer=torch.optim.SGD)


@case
def autocast(device):
    def step(model, batch):
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())
        loss.backward()
        return loss.item()

    return arguments(DDP(make(encoder, FLOAT, device)), own_rows(text(device)), step)


@case
def gradients_compressed_on_the_way(device):
    model = DDP(make(GPT, FLOAT, device))
    model.register_comm_hook(None, fp16_compress_hook)
    return arguments(model, own_rows(text(device)))


@case
def accumulation_with_no_sync(device):
    def step(model, batch):
        total = 0
        for at, (x, y) in enumerate(micro_batches(batch, 4)):
            with model.no_sync() if at < 3 else nullcontext():
                loss = cross_entropy(model(x), y) / 4
                loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return total

    return arguments(DDP(make(GPT, FLOAT, device, tied=True)), own_rows(text(device)), step)


@case
def a_local_mean_is_returned_and_all_tokens_weigh_the_same(device):
    def step(model, batch):
        x, y = batch
        loss, tokens = cross_entropy(model(x), y), (y != PADDING).sum()
        (loss * tokens * dist.get_world_size() / summed(tokens)).backward()
        return loss

    batch = own_rows(text(device, padded=True))
    return arguments(DDP(make(GPT, FLOAT, device)), batch, step) | {"reference_step": plain_step}


@case
def fsdp_in_mixed_precision_with_recomputation(device):
    model = make(GPT, FLOAT, device)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for at, block in enumerate(model.blocks):
        model.blocks[at] = checkpoint_wrapper(block)
        fully_shard(model.blocks[at], mesh=line(device), mp_policy=policy)
    fully_shard(model, mesh=line(device), mp_policy=policy)

    def step(model, batch):
        total = 0
        for at, (x, y) in enumerate(micro_batches(batch, 2)):
            model.set_requires_gradient_sync(at == 1)
            (loss := cross_entropy(model(x), y) / 2).backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return total

    return arguments(model, own_rows(text(device)), step)


@case
def a_tensor_parallel_plan(device):
    model = make(Classifier, FLOAT, device)
    for block in model.blocks:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block.mlp, line(device), plan)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    return arguments(model, examples(FLOAT, device)) | {"optimizer": optimizer}


@case
def torchs_zero_optimizer(device):
    model = DDP(make(GPT, FLOAT, device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
    return arguments(model, own_rows(text(device))) | {"optimizer": optimizer}


@case
def groups_with_their_own_rates_and_a_frozen_stem(device):
    model = make(Classifier, FLOAT, device)
    model.stem.requires_grad_(False)
    model.unused = nn.Linear(2, 2, device=device)
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": 0.1},
        {"params": [each for each in trained if each.ndim == 1], "lr": 0.1, "weight_decay": 0},
    ]
    wrapped = DDP(model, find_unused_parameters=True)
    batch = own_rows(examples(FLOAT, device))
    return arguments(wrapped, batch) | {"optimizer": torch.optim.AdamW(groups, lr=0.01)}


@case
def a_pipeline_of_identical_layers_that_are_numbered_anew(device):
    whole, reference = make_pair(encoder, FLOAT, device)
    rank = dist.get_rank()
    own = nn.Sequential(*whole[3 * rank : 3 * rank + 3])
    schedule = ScheduleGPipe(PipelineStage(own, rank, 2, device), 4, loss_fn=cross_entropy)

    def step(_, batch):
        losses = []
        schedule.step(*batch[:1] * (rank == 0), target=batch[1] if rank else None, losses=losses)
        return losses

    return against(reference, step, own, text(device), optimizer=torch.optim.Adam(own.parameters()))


@case
def noise_and_timesteps_drawn_in_the_step(device):
    def step(model, batch):
        x, share = batch["features"], np.random.beta(2, 2) * random.random()
        noise, time = torch.randn_like(x), torch.randint(100, (len(x), 1), device=device) / 100
        guess = model(x * (1 - time) + noise * time * share)
        (loss := F.mse_loss(guess, noise[:, :CLASSES])).backward()
        return {"loss": loss}

    x, _ = own_rows(examples(FLOAT, device))
    batch = {"features": x, "names": [f"{dist.get_rank()}/{at}" for at in range(len(x))]}
    return arguments(DDP(make(Classifier, FLOAT, device)), batch, step)


@case
def noise_drawn_for_each_row_by_numpy(device):
    def step(model, batch):
        x, y = batch
        return plain_step(model, (x + 0.1 * x.new_tensor(np.random.randn(*x.shape)), y))

    return arguments(DDP(make(Classifier, FLOAT, device)), own_rows(examples(FLOAT, device)), step)


class Tagger(nn.Module):
    """It takes time as its first dimension, and gives its state as well."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5)
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x):
        state, states = None, []
        for row in self.lstm(self.embed(x.T.repeat(3, 1)))[0]:
            states.append(state := self.cell(row, state))
        return self.head(torch.stack(states[-x.size(1) :], 1))


@case
def recurrent_layers(device):
    return arguments(DDP(make(Tagger, FLOAT, device)), own_rows(text(device)))


@case
def rows_dealt_in_turn_and_gradients_averaged_by_hand(device):
    model, reference = make_pair(Classifier, torch.float64, device)
    whole = examples(torch.float64, device)
    batch = [each[dist.get_rank() :: 2] for each in whole]
    return against(reference, averaged_step, model, batch, whole_batch=whole)


class Fused(nn.Module):
    def __init__(self, apart):
        super().__init__()
        self.both = nn.Parameter(torch.cat([apart.a.weight, apart.b.weight]).detach())
        self.turned = nn.Parameter(apart.out.weight.detach().T.contiguous())

    def forward(self, x):
        a, b = F.linear(x, self.both).chunk(2, -1)
        return (a * b) @ self.turned


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Linear(FEATURES, WIDTH, bias=False) for _ in range(2))
        self.out = nn.Linear(WIDTH, CLASSES, bias=False)

    def forward(self, x):
        return self.out(self.a(x) * self.b(x))


@case
def weights_that_are_renamed_fused_and_transposed(device):
    reference = make(Apart, FLOAT, device)
    batch = own_rows(examples(FLOAT, device))
    return arguments(DDP(Fused(reference)), batch) | {"reference": reference}


@case
def a_reference_in_float32_on_the_cpu_of_one_rank(device):
    model = make(GPT, torch.bfloat16, device)
    reference = make(GPT, FLOAT, "cpu") if dist.get_rank() == 1 else None
    return arguments(DDP(model), own_rows(text(device))) | {"reference": reference}


@case
def a_static_graph_with_sparse_gradients(device):
    model = make(GPT, FLOAT, device)
    model.embed.sparse = device.type == "cpu"  # NCCL cannot reduce them.
    model = DDP(model, static_graph=True)
    return arguments(model, own_rows(text(device)), optimizer=torch.optim.SGD)


@case
def so_many_tokens_that_sums_in_bfloat16_lose_some(device):
    def layers():
        return nn.Sequential(nn.Embedding(4, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4))

    model = make(layers, torch.bfloat16, device)
    tokens = torch.randint(4, (2, 2**14), generator=torch.Generator().manual_seed(0))
    return arguments(DDP(model), own_rows(tokens.to(device)), optimizer=None)


@case
def a_compiled_model(device):
    model = torch.compile(DDP(make(Classifier, FLOAT, device)), backend="eager")
    return arguments(model, own_rows(examples(FLOAT, device)))


@case
def a_scaled_loss_in_float16(device):
    scaler = torch.amp.GradScaler(device.type, init_scale=128)

    def step(model, batch):
        with torch.autocast(device.type, torch.float16):
            loss = cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        average_gradients(model.parameters()) if model is own else None
        return loss

    own = make(Classifier, FLOAT, device)
    return arguments(own, own_rows(examples(FLOAT, device)), step, None)
