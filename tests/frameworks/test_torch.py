"""torch's own distributed code, unchanged in a cell, against one process's results."""

import pytest

from tests.faults.conftest import IPC, NCCL

pytestmark = pytest.mark.slow
BACKENDS = pytest.mark.parametrize("backend", ["native", "gloo"])
EVERYWHERE = pytest.mark.parametrize("backend", ["native", "gloo", NCCL, IPC])
HERE_AND_ON_NCCL = pytest.mark.parametrize("backend", ["native", NCCL])


@EVERYWHERE
def test_ddp(run, backend):
    run(
        "assert_trained_as_alone(train(nn.parallel.DistributedDataParallel(build()), mine))",
        2,
        backend,
    )


@HERE_AND_ON_NCCL
def test_ddp_with_a_hook_that_waits_inside_its_callback(run, backend):
    code = """from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
model = nn.parallel.DistributedDataParallel(build())
state = power.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=0.5)
model.register_comm_hook(state, power.powerSGD_hook)
weights = nbdist.all_gather(train(train(model, mine), mine).module[0].weight.detach())
assert weights[0].equal(weights[1]) and state.iter == 6"""
    run(code, 2, backend)


def test_zero_redundancy_optimizer(run):
    run("""from torch.distributed.optim import ZeroRedundancyOptimizer
model = nn.parallel.DistributedDataParallel(build())
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
for batch in data:
    optimizer.zero_grad(); model(mine(batch)).square().mean().backward(); optimizer.step()
assert_trained_as_alone(model)""")


@EVERYWHERE
def test_fsdp2(run, backend):
    code = """from torch.distributed.fsdp import fully_shard
model = build()
for module in (model[0], model[2], model): fully_shard(module)
assert_trained_as_alone(train(model, mine))"""
    run(code, 2, backend)


@HERE_AND_ON_NCCL
def test_tensor_parallelism_and_fsdp2_on_a_two_dimensional_mesh(run, backend):
    code = """from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
dist.init_process_group(device_id=device)
mesh = dist.device_mesh.init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
model = parallelize_module(build(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
fully_shard(model, mesh=mesh["dp"])
assert_trained_as_alone(train(model, lambda batch: batch.chunk(2)[mesh["dp"].get_local_rank()]))"""
    run(code, 4, backend)


@EVERYWHERE
@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipelining(run, schedule, backend):
    code = f"""from torch.distributed import pipelining
alone, part = build(), [build()[:2], build()[2:]][rank]
nn.functional.mse_loss(alone(data[0]), data[1]).backward()
stage = pipelining.PipelineStage(part, rank, 2, device)
schedule = pipelining.{schedule}(stage, 4, loss_fn=nn.functional.mse_loss)
schedule.step(data[0]) if rank == 0 else schedule.step(target=data[1])
for got, expected in zip(part.parameters(), alone[2 * rank].parameters(), strict=True):
    torch.testing.assert_close(got.grad, expected.grad)"""
    run(code, 2, backend)


@HERE_AND_ON_NCCL
@pytest.mark.parametrize("device_id", ["None", "device"])
@pytest.mark.parametrize(
    ("schedule", "stages"),
    [
        ("Schedule1F1B", "[rank]"),
        ("ScheduleInterleaved1F1B", "[rank, rank + 3]"),
        ("ScheduleZBVZeroBubble", "[rank, 5 - rank]"),
    ],
)
def test_pipelines_of_three_ranks(run, schedule, stages, device_id, backend):
    code = f"""from torch.distributed import pipelining
dist.init_process_group(device_id={device_id})
own = {stages}
count = 3 * len(own)
alone = nn.Sequential(*(build() for _ in range(count)))
inputs, targets = data.view(24, 8), data.view(24, 8).flip(0)
parts = [copy.deepcopy(alone[index]) for index in own]
nn.functional.mse_loss(alone(inputs), targets).backward()
stages = [pipelining.PipelineStage(part, index, count, device) for part, index in zip(parts, own)]
schedule = pipelining.{schedule}(stages if count > 3 else stages[0], 6, nn.functional.mse_loss)
schedule.step(*[inputs] * (0 in own), target=targets if count - 1 in own else None)
for part, index in zip(parts, own):
    for got, expected in zip(part.parameters(), alone[index].parameters(), strict=True):
        torch.testing.assert_close(got.grad, expected.grad)
dist.init_process_group()"""
    run(code, 3, backend)


@pytest.mark.parametrize("save", ["dcp.save({})", "dcp.async_save({}).result()"])
def test_distributed_checkpoint(run, save):
    run(f"""import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
{save.format("train(fully_shard(build()), mine).state_dict(), checkpoint_id='saved'")}
model = build(); state = model.state_dict()
dcp.load(state, checkpoint_id="saved"); model.load_state_dict(state)
assert_trained_as_alone(model)""")


@BACKENDS
def test_autograd_collectives(run, backend):
    code = """import torch.distributed.nn.functional as differentiable
import torch.distributed._functional_collectives as functional
x = torch.full((2,), rank + 1.0, requires_grad=True)
for collective, gradient in [
    (differentiable.all_reduce, 3),
    (lambda x: torch.cat(differentiable.all_gather(x)), 3),
    (lambda x: differentiable.broadcast(x, 0), 3 * (rank == 0)),
    (lambda x: functional.all_gather_tensor_autograd(x, 0, dist.group.WORLD), 3),
]:
    x.grad = None
    (collective(x) * (rank + 1)).sum().backward()
    assert x.grad.tolist() == [gradient] * 2, x.grad"""
    run(code, 2, backend)


def test_functional_collectives_that_call_the_group_from_cpp(run):
    run("""ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
x = torch.arange(2.0) + 2 * rank
out = ops.all_gather_into_tensor_out(x, 2, name, out=torch.empty(4))
assert ops.wait_tensor(out).tolist() == [0, 1, 2, 3]
assert ops.wait_tensor(ops.reduce_scatter_tensor(x, "sum", 2, name)).tolist() == [2 + 2 * rank]
if hasattr(ops, "reduce_scatter_tensor_out"):
    out = ops.reduce_scatter_tensor_out(x, "sum", 2, name, out=torch.empty(1))
    assert ops.wait_tensor(out).tolist() == [2 + 2 * rank]""")


@pytest.mark.timeout(400)
def test_torch_compile_over_ddp(run):
    run("""model = torch.compile(nn.parallel.DistributedDataParallel(build()))
assert_trained_as_alone(train(model, mine))""")


def test_torch_compile_over_torchs_own_collectives(run):
    run("""import torch.distributed._functional_collectives as functional
group = dist.new_group()
@torch.compile(fullgraph=True, backend="aot_eager")
def step(x):
    x = x + 1
    dist.all_reduce(x, group=group)
    return functional.all_gather_tensor(x, 0, group) / group.size()
assert step(torch.tensor([float(rank)])).tolist() == [1.5, 1.5]""")


@BACKENDS
def test_what_sync_batch_norm_asks_of_a_group_that_is_not_named_gloo(run, backend):
    """Its kernels need a GPU, so here is only its collective."""
    code = """assert dist.group.WORLD._get_backend_name() != "gloo"
flat = torch.empty(1, 6)
dist.all_gather_into_tensor(flat, torch.full((3,), float(rank)))
assert flat.tolist() == [[0, 0, 0, 1, 1, 1]]"""
    run(code, 2, backend)


@pytest.mark.gpu
@pytest.mark.hardware  # Its operators have no CPU kernels for the simulator to run.
def test_sync_batch_norm(ranks):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU")
    ranks(2, "auto", "cuda").run("""x = torch.arange(8.0, device=device).view(4, 2) ** 2
got = torch.nn.SyncBatchNorm(2).to(device)(x.chunk(2)[rank])
torch.testing.assert_close(got, torch.nn.BatchNorm1d(2).to(device)(x).chunk(2)[rank])""")


def test_odds_and_ends_of_the_group(run):
    run("""import datetime
assert dist.get_backend() == "gloo" == dist.get_backend(dist.new_group(backend="gloo"))
dist.monitored_barrier()
own, _ = dist.new_subgroups(1); assert dist.get_process_group_ranks(own) == [rank]
objects = [rank]; dist.broadcast_object_list(objects, 1); assert objects == [1]
store = dist.distributed_c10d._get_default_store()
store.set(f"from {rank}", "hello"); assert store.get(f"from {1 - rank}") == b"hello"
hasty = dist.new_group(timeout=datetime.timedelta(seconds=60))
assert hasty.spec.timeout == 60 and own.spec.timeout is None""")
