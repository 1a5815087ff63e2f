"""Training loops with one mistake each, and the place where each one's remedy is pasted.

A remedy takes the place of the line that ends in `# REMEDY`, and of any that end in `# WRONG`.
"""

import re
import textwrap
from typing import NamedTuple

COMMON = """
import contextlib, copy, time, warnings
import torch.distributed.nn
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

torch.manual_seed(0)
mesh = dist.device_mesh.init_device_mesh(device.type, (world_size,))
dataset, batch_size = torch.randn(48, 8), 4
shared = torch.randn(8, 4, 8).to(device)
mine = torch.randn(world_size, 8, 4, 8)[rank].to(device)

def build(*more):
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), *more, nn.Linear(16, 8)).to(device)

def sgd(*models):
    return torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.1)

def step(optimizer, loss):
    optimizer.zero_grad()
    loss.square().mean().backward()
    optimizer.step()

def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor, op=dist.ReduceOp.AVG)
"""
WRAPPED = "model = DDP(build())\noptimizer = sgd(model)\n"
LOOP = "for x in mine:\n    step(optimizer, model(x))\n"


class Mistake(NamedTuple):
    code: str
    says: str  # A pattern.
    line: str  # The start of the one that is blamed.

    def mended(self, warning):
        remedy = [line[4:] for line in warning.splitlines() if line.startswith("    ")]
        assert remedy, warning
        code = re.sub(r"(?m)^.*# WRONG\n", "", self.code)
        indent = re.search(r"(?m)^( *).*# REMEDY$", code)
        return code.replace(indent[0], textwrap.indent("\n".join(remedy), indent[1]))


MISTAKES = {
    "round the wrapper": Mistake(
        f"""{WRAPPED}for x in mine:
    y = model.module(x)  # REMEDY
    step(optimizer, y)""",
        r"replicas of `model` differ after 1 step: `\d\.\w+` differs among ranks 0-1, by .* round",
        "y = model.module(x)",
    ),
    "round the wrapper, by the inner name": Mistake(
        """net = build()
ddp = DDP(net)
optimizer = sgd(ddp)
for x in mine[:1]:
    y = net(x)  # REMEDY
    step(optimizer, y)""",
        r"replicas of `ddp` differ after 1 step.* goes round DDP",
        "y = net(x)",
    ),
    "no_sync never ends": Mistake(
        f"""{WRAPPED}for x in mine:
    optimizer.zero_grad()
    for is_last, rows in enumerate(x.chunk(2)):
        with model.no_sync():  # REMEDY
            model(rows).sum().backward()
    optimizer.step()""",
        "differ after 1 step.* under `no_sync`",
        "with model.no_sync():",
    ),
    "no_sync never ends, in code that could be local SGD": Mistake(
        """def main(is_last=True):
    model = DDP(build())
    optimizer = sgd(model)
    for number in range(12):
        with model.no_sync():  # REMEDY
            step(optimizer, y := model(mine[number % 8]).mean())
        dist.all_reduce(y.detach())
main()
import gc; gc.collect();""",
        "replicas .* after 8 steps.* under `no_sync`",
        "with model.no_sync():",
    ),
    "round the wrapper, with a logged loss": Mistake(
        f"""{WRAPPED}for number in range(12):
    loss = model.module.forward(mine[number % 8]).mean()  # REMEDY
    step(optimizer, loss)
    dist.all_reduce(loss.detach())""",
        "differ after 1 step:",
        "loss = model.module.forward(",
    ),
    "moved after wrapping": Mistake(
        """model = DDP(build()).double()
# REMEDY
optimizer = sgd(model)
for x in mine:
    step(optimizer, model(x.double()))""",
        "differ after 1 step.* moved to another device or dtype",
        "model = DDP(build()).double()",
    ),
    "added after wrapping": Mistake(
        f"""model = DDP(build())
model.module.append(nn.Linear(8, 2).to(device))
# REMEDY
optimizer = sgd(model)
{LOOP}""",
        r"`3\.\w+` differs.* In all, 2.* added or replaced after",
        "optimizer.step()",
    ),
    "unfrozen after wrapping": Mistake(
        f"""net = build()
net[0].requires_grad_(False)
model = DDP(net).requires_grad_(True)
# REMEDY
optimizer = sgd(model)
{LOOP}""",
        r"`0\.\w+` differs.* unfrozen after",
        "optimizer.step()",
    ),
    "outside DDP": Mistake(
        """model, head = DDP(build()), nn.Linear(8, 2).to(device)
scale = nn.Parameter(torch.ones((), device=device))
optimizer = torch.optim.SGD([*model.parameters(), *head.parameters(), scale], lr=0.1)
# REMEDY
for x in mine:
    step(optimizer, head(model(x)) * scale)""",
        r"outside `model`.*\[head.weight, head.bias, scale\]",
        "optimizer.step()",
    ),
    "outside DDP, in a function": Mistake(
        """def main():
    ddp, head = DDP(build()), nn.Linear(8, 2).to(device)
    opt = sgd(ddp, head)
    # REMEDY
    for x in mine:
        head(ddp(x)).mean().backward()
        opt.step()
main()""",
        r"`opt` trains it, but it is outside `ddp`.*\[head.weight, head.bias\]",
        "opt.step()",
    ),
    "outside FSDP2": Mistake(
        f"""model = build()
fully_shard(model[0], mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
# REMEDY
{LOOP}""",
        r"`model\[?\.?2\]?\.\w+` differs.* `fully_shard` on the whole model",
        "optimizer.step()",
    ),
    "one rank's rate": Mistake(
        f"""{WRAPPED}for number, x in enumerate(mine):
    step(optimizer, model(x))
    if (number, rank) == (5, 0):
        optimizer.param_groups[0]["lr"] /= 10
    # REMEDY""",
        "after 8 steps.* rates differ: 0.01 on rank 0, 0.1 on rank 1",
        "optimizer.step()",
    ),
    "one rank steps": Mistake(
        f"""{WRAPPED}for x in mine:
    model(x).square().mean().backward()
    if rank == 0: optimizer.step()  # REMEDY""",
        "numbers of steps: 8 on rank 0, 0 on rank 1",
        "if rank == 0: optimizer.step()",
    ),
    "one rank loads": Mistake(
        f"""{WRAPPED}other = build().state_dict()
if rank == 0:
    model.module.load_state_dict(other)
# REMEDY
{LOOP}""",
        "differ before the first step.* loads a checkpoint",
        "optimizer.step()",
    ),
    "late in a long run": Mistake(
        f"""{WRAPPED}for number in range(80):
    step(optimizer, model(mine[number % 8]))
    if number == 30:
        model.module[0].bias.data.add_(rank)
        # REMEDY""",
        "differ after 64 steps.* agreed after 8 steps",
        "optimizer.step()",
    ),
    **{
        f"the same batch, {how}": Mistake(
            f"""{make}
optimizer = sgd(model)
loader = DataLoader(dataset, batch_size)  # REMEDY
for x in loader:
    optimizer.zero_grad()
    model(x.to(device)).square().mean().backward()
    {"average(p.grad for p in model.parameters())" if how == "by hand" else ""}
    optimizer.step()""",
            "The same batch goes to ranks 0-1",
            "optimizer.step()" if how == "by hand" else "model(x.to(device))",
        )
        for how, make in {
            "under DDP": "model = DDP(build())",
            "under FSDP2": "model = fully_shard(build(), mesh=mesh)",
            "by hand": "model = build()",
            "with dropout": "torch.manual_seed(rank)\nmodel = DDP(build(nn.Dropout()))",
        }.items()
    },
    "the same random batch": Mistake(
        f"""{WRAPPED}# REMEDY
for _ in range(4):
    step(optimizer, model(torch.randn(4, 8, device=device)))""",
        "The same batch .* generators are equal",
        "step(optimizer, model(",
    ),
    "the same noise": Mistake(
        f"""{WRAPPED}# REMEDY
for x in mine:
    noise = torch.randn_like(x)
    step(optimizer, model(x + noise) - noise)""",
        "The same noise is drawn on ranks 0-1",
        "noise = torch.randn_like(x)",
    ),
    "the same noise, in a VAE": Mistake(
        f"""class Sample(nn.Module):
    def forward(self, mean):
        return torch.distributions.Normal(mean, 1.0).rsample()
model = DDP(build(Sample()))
optimizer = sgd(model)
# REMEDY
{LOOP}""",
        "The same noise",
        "return torch.distributions",
    ),
    "the same time steps": Mistake(
        """class Denoiser(nn.Linear):
    def forward(self, x, t):
        return super().forward(x) * t[:, None] / 1000
model = DDP(Denoiser(8, 8).to(device))
optimizer = sgd(model)
# REMEDY
for x in mine:
    step(optimizer, model(x, t=torch.randint(1000, (4,), device=device)))""",
        "The same noise .* So is `t` of `model`",
        "step(optimizer, model(x, t=",
    ),
    "no set_epoch": Mistake(
        f"""{WRAPPED}loader = DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset))
for epoch in range(3):
    # REMEDY
    for x in loader:
        step(optimizer, model(x.to(device)))""",
        "each epoch the same order.* with its epoch at 0",
        "for x in loader:",
    ),
    "a padded evaluation": Mistake(
        """dataset, total = dataset[:11], torch.zeros(2, device=device)
sampler = DistributedSampler(dataset, shuffle=False)  # REMEDY
for x in DataLoader(dataset, batch_size, sampler=sampler):
    total += torch.tensor([x.sum(), len(x)]).to(device)
dist.all_reduce(total)""",
        "counts 1 sample twice.* pads 11 samples to 12",
        "dist.all_reduce(total)",
    ),
    "an optimiser before fully_shard": Mistake(
        f"""model = build()
optimizer = sgd(model)
fully_shard(model, mesh=mesh)
# REMEDY
{LOOP}""",
        r"`optimizer` holds .*All its 4 parameters .* before `fully_shard`",
        "optimizer.step()",
    ),
    "an optimiser of the last model": Mistake(
        f"""{WRAPPED}old, model = model, DDP(build())
# REMEDY
{LOOP}""",
        r"All its 4 parameters get no gradient, and no optimiser has `model",
        "optimizer.step()",
    ),
    "an optimiser of the last head": Mistake(
        f"""model = build()
optimizer = sgd(model)
model[2] = nn.Linear(16, 3).to(device)
# REMEDY
{LOOP}""",
        "2 of its 4 parameters get no gradient",
        "optimizer.step()",
    ),
    "a gather of keys": Mistake(
        f"""{WRAPPED}for rows in mine:
    x = model(rows)
    gathered = [torch.empty_like(x) for _ in range(world_size)]  # WRONG
    dist.all_gather(gathered, x)  # REMEDY
    step(optimizer, x @ torch.cat(gathered).T)""",
        "all_gather cuts the autograd graph.* as a constant",
        "dist.all_gather(gathered, x)",
    ),
    "an exchange of tokens": Mistake(
        """router, expert = build(), build()
optimizer = sgd(router, expert)
for rows in mine:
    x = router(rows)
    output = torch.empty_like(x)
    dist.all_to_all_single(output, x)  # REMEDY
    step(optimizer, expert(output))""",
        "all_to_all_single cuts .*No gradient reaches `router",
        "dist.all_to_all_single(output, x)",
    ),
    "a read before its wait": Mistake(
        """total = torch.ones(4, device=device)
work = dist.all_reduce(total, async_op=True)
other = build()(mine[0])
# REMEDY
mean = total / world_size
work.wait();""",
        r"asynchronous all_reduce is used before its wait.* uses `total`.* line 2 ",
        "mean = total / world_size",
    ),
    "a step before its wait": Mistake(
        """model = build()
optimizer = sgd(model)
for x in mine:
    model.zero_grad()
    model(x).sum().backward()
    handles = [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]
    # REMEDY
    optimizer.step()
    handles[-1].wait()""",
        "This step uses a gradient",
        "optimizer.step()",
    ),
}
