"""Right code that looks wrong. None of it may get a warning."""

from tests.mistakes.programs import LOOP, WRAPPED

ON_TWO = {
    "DDP": WRAPPED + LOOP,
    "BatchNorm's buffers, and dropout from one seed": f"""
model = DDP(build(nn.BatchNorm1d(16), nn.Dropout()))
optimizer = torch.optim.AdamW(model.parameters())
{LOOP}""",
    "accumulation": f"""{WRAPPED}for x in mine:
    optimizer.zero_grad()
    with model.no_sync():
        model(x[:2]).sum().backward()
    model(x[2:]).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()""",
    "an evaluation through the inner module": f"""{WRAPPED}for x in mine:
    step(optimizer, model(x))
    if rank == 0:
        model.module(shared[0])
    with torch.no_grad():
        model(shared[0])""",
    "the best weights are loaded on one rank, to be saved": f"""{WRAPPED}{LOOP}
best = build().state_dict()
if rank == 0:
    model.module.load_state_dict(best)""",
    "gradients averaged by hand": """model = build()
optimizer = sgd(model)
for x in mine:
    optimizer.zero_grad()
    model(x).sum().backward()
    average(p.grad for p in model.parameters())
    optimizer.step()""",
    "gradients averaged by hand, round DDP and outside it": """
model, head = DDP(build()), nn.Linear(8, 2).to(device)
optimizer = sgd(model, head)
for x in mine:
    optimizer.zero_grad()
    head(model.module(x)).sum().backward()
    average(p.grad for p in optimizer.param_groups[0]["params"])
    optimizer.step()""",
    "gradients averaged in hooks, with one wait for all": """model, handles = build(), []
optimizer = sgd(model)
for p in model.parameters():
    p.register_post_accumulate_grad_hook(
        lambda p: handles.append(dist.all_reduce(p.grad, async_op=True)))
for x in mine:
    optimizer.zero_grad()
    model(x).square().mean().backward()
    handles[-1].wait()
    optimizer.step()""",
    "futures, polls and helpers that wait": """total = torch.ones(4, device=device)
def finish():
    work.wait()
work = dist.all_reduce(total, async_op=True)
print(total.shape, len(total))
finish()
total = total / 2
work = dist.all_reduce(total, async_op=True)
while not work.is_completed():
    pass
total = total / 2
dist.all_reduce(total, async_op=True).get_future().wait()
total = total / 2
if rank == 0:
    work = dist.broadcast(total, 0, async_op=True)
    twice = total * 2
else:
    work = dist.broadcast(total, 0, async_op=True)
work.wait();""",
    "a model of each rank's own, on one batch": """torch.manual_seed(rank)
model = build()
optimizer = sgd(model)
for x in shared:
    step(optimizer, loss := model(x).mean())
    dist.all_reduce(loss.detach())""",
    "a head of each rank's own, with its own optimiser": f"""{WRAPPED}head = build()
own = sgd(head)
for x in mine:
    own.zero_grad()
    step(optimizer, head(model(x)))
    own.step()""",
    "local SGD, under no_sync": f"""{WRAPPED}for number in range(70):
    with model.no_sync():
        step(optimizer, model(mine[number % 8]))
    if number == 66:
        average(p.data for p in model.parameters())""",
    "local SGD, flat, through the inner module": f"""{WRAPPED}for number, x in enumerate(mine):
    step(optimizer, model.module(x))
    if number % 3 == 2:
        average([flat := nn.utils.parameters_to_vector(model.parameters()).detach()])
        nn.utils.vector_to_parameters(flat, model.parameters())
model.requires_grad_(False);""",
    "torch's local SGD": f"""
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
model, alone = DDP(build()), dist.new_subgroups(1)[0]
model.register_comm_hook(local.PostLocalSGDState(None, alone, 2), local.post_localSGD_hook)
optimizer = PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(4, warmup_steps=2))
{LOOP}""",
    "uneven inputs": f"""{WRAPPED}for epoch in range(4):
    with model.join():
        for x in mine[: 2 + 3 * rank]:
            step(optimizer, model(x))""",
    "ZeroRedundancyOptimizer": f"""from torch.distributed.optim import ZeroRedundancyOptimizer
model = DDP(build())
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
{LOOP}""",
    "ZeRO by hand, with master weights": """model = DDP(build())
own = list(model.parameters())[rank::2]
masters = [p.detach().clone().requires_grad_() for p in own]
optimizer = torch.optim.SGD(masters, lr=0.1)
for x in mine:
    model.zero_grad()
    model(x).sum().backward()
    for master, p in zip(masters, own):
        master.grad = p.grad
    optimizer.step()
    for master, p in zip(masters, own):
        p.data.copy_(master.data)
    for number, p in enumerate(model.parameters()):
        dist.broadcast(p.data, number % 2)""",
    "FSDP2, with accumulation and clipping": """model = build()
fully_shard(model[0], mesh=mesh), fully_shard(model, mesh=mesh)
optimizer = sgd(model)
for x in mine:
    optimizer.zero_grad()
    for last, rows in enumerate(x.chunk(2)):
        model.set_requires_gradient_sync(bool(last))
        model(rows).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()""",
    "tensor parallelism": """from torch.distributed.tensor import parallel
plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
model = parallel.parallelize_module(build(), mesh, plan)
optimizer = sgd(model)
for x in shared:
    step(optimizer, model(x + torch.randn_like(x)))""",
    "tensor parallelism by hand": """torch.manual_seed(rank)
model = build()
optimizer = sgd(model)
for x in shared:
    y = model(x)
    dist.all_reduce(y)
    step(optimizer, y)""",
    "a sharded head over DDP": """model = DDP(build())
torch.manual_seed(rank)
head = nn.Linear(8, 5).to(device)
optimizer = sgd(model, head)
for x in mine:
    step(optimizer, head(torch.cat(torch.distributed.nn.all_gather(model(x)))))""",
    "one batch, of which the model takes a share": """class Share(nn.Linear):
    def forward(self, x):
        return super().forward(x.chunk(world_size)[rank])
model = DDP(Share(8, 8).to(device))
optimizer = sgd(model)
for x in shared:
    step(optimizer, model(x))
model = DDP(model.module)
optimizer = sgd(model)
for x in shared:
    step(optimizer, torch.distributed.nn.all_reduce(model(x).sum()))""",
    "one input, and other targets": f"""{WRAPPED}for x, y in zip(shared, mine):
    step(optimizer, model(x) - y)""",
    "shares of one random draw": f"""{WRAPPED}for _ in range(5):
    x = torch.randn(8, 8, device=device)
    x = x + 0.1 * torch.randn_like(x)
    step(optimizer, model(x.chunk(world_size)[rank]))""",
    "positions and a mask that all ranks share": """class Model(nn.Linear):
    def forward(self, x, positions, mask):
        return F.dropout(super().forward(x)) * mask + positions
model, mask = DDP(Model(8, 8).to(device)), torch.rand(4, 8).to(device)
optimizer = sgd(model)
for number in range(5):
    x = mine[torch.randint(8, ())]
    step(optimizer, model(x, torch.arange(8, device=device) + number, mask))""",
    "diffusion noise from each rank's seed": f"""{WRAPPED}torch.manual_seed(rank)
for x in mine:
    noise = torch.randn_like(x)
    step(optimizer, model(x + noise) - noise)""",
    "diffusion noise from each rank's generator": f"""{WRAPPED}
own = torch.Generator().manual_seed(rank)
for x in mine:
    noise = torch.randn(x.shape, generator=own).to(device)
    step(optimizer, model(F.dropout(x) + noise) - noise)""",
    "noise on the weights, which must be the same": """class Noisy(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight + 0.1 * torch.randn_like(self.weight), self.bias)
model = DDP(Noisy(8, 8).to(device))
optimizer = sgd(model)
for x in mine:
    step(optimizer, model(x.clone()))
    for each in model.parameters():
        each.data.add_(torch.randn_like(each), alpha=0.01)""",
    "a pipeline": """stage = build()
optimizer = sgd(stage)
for x in shared:
    optimizer.zero_grad()
    if rank == 0:
        dist.send(y := stage(x), 1)
        dist.recv(gradient := torch.empty_like(y), 1)
        y.backward(gradient)
    else:
        dist.recv(x := torch.empty_like(x), 0)
        stage(x.requires_grad_()).sum().backward()
        dist.send(x.grad, 0)
    optimizer.step()""",
    "torch's pipeline": """from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
stage = build()
schedule = ScheduleGPipe(PipelineStage(stage, rank, 2, device), 2, F.mse_loss)
optimizer = sgd(stage)
for x in shared[:4]:
    optimizer.zero_grad()
    schedule.step(x) if rank == 0 else schedule.step(target=x)
    optimizer.step()""",
    "a GAN": """generator, critic = DDP(build()), DDP(build())
first, second = sgd(critic), sgd(generator)
torch.manual_seed(rank)
for number, x in enumerate(mine):
    fake = generator(torch.randn_like(x))
    dist.all_gather([torch.empty_like(fake) for _ in range(world_size)], fake)
    step(first, critic(torch.cat([x, fake.detach()])))
    step(second, critic(fake))""",
    "an average, a teacher that gets gradients, and an unused layer": """
model, teacher = build(), build()
model.unused = nn.Identity()
model.unused.layer = nn.Linear(8, 16).to(device)
spare = nn.Parameter(torch.ones(2, device=device))
model = DDP(model, find_unused_parameters=True)
optimizer, mean = sgd(model), torch.optim.swa_utils.AveragedModel(model.module)
optimizer.add_param_group({"params": [spare]})
for x in mine:
    step(optimizer, teacher(model(x)))
    mean.update_parameters(model.module)""",
    "gathers with the rank's own part put back, or for a log": f"""{WRAPPED}for rows in mine:
    x = model(rows)
    parts = [torch.empty_like(x) for _ in range(world_size)]
    dist.all_gather(parts, x.softmax(1))
    dist.all_gather(parts, x)
    parts[rank] = x
    step(optimizer, torch.cat(parts) @ torch.cat(parts).T * torch.ones(8, 8, device=device))""",
    "set_epoch, a peek, and a shuffled evaluation in each epoch": f"""{WRAPPED}
def load(rows):
    return DataLoader(rows, batch_size, sampler=DistributedSampler(rows))
loader, held_out = load(dataset[:47]), load(dataset[:20])
next(iter(loader))
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for number, x in enumerate(loader):
        step(optimizer, loss := model(x.to(device)).mean())
        dist.all_reduce(loss.detach())
        if number == 2:
            next(iter(held_out))
    with torch.no_grad():
        dist.all_reduce(sum(model(x.to(device)).sum() for x in held_out))""",
    "two models on one order": """sampler = DistributedSampler(dataset)
for _ in range(2):
    optimizer = sgd(model := DDP(build()))
    for x in DataLoader(dataset, batch_size, sampler=sampler):
        step(optimizer, model(x.to(device)))""",
    "padding that is dropped after a gather": """
rows = torch.cat([*DataLoader(dataset, 4, sampler=DistributedSampler(dataset[:11]))]).to(device)
dist.all_gather(parts := [torch.empty_like(rows) for _ in range(world_size)], rows)
dist.all_reduce(torch.stack(parts, 1).flatten(0, 1)[:11].sum())""",
    "padding that is masked": """total = torch.zeros(2, device=device)
for place, index in enumerate(DistributedSampler(dataset[:11])):
    if place * world_size + rank < 11:
        total += torch.tensor([dataset[index].sum(), 1]).to(device)
dist.all_reduce(total)""",
}

ON_FOUR = {
    "tensor parallelism inside FSDP2": """from torch.distributed.tensor import parallel
grid = dist.device_mesh.init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
model = fully_shard(parallel.parallelize_module(build(), grid["tp"], plan), mesh=grid["dp"])
optimizer = sgd(model)
for x in shared:
    step(optimizer, model(x + rank // 2))""",
    "tensor parallelism by hand inside DDP": """
grid = dist.device_mesh.init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
torch.manual_seed(rank % 2)
model = DDP(build(), process_group=grid.get_group("dp"))
optimizer = sgd(model)
for x in shared:
    y = torch.distributed.nn.all_reduce(model(x + rank // 2), group=grid.get_group("tp"))
    step(optimizer, y)""",
}
