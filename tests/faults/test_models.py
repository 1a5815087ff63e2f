"""Models and optimisers built before a fault train correctly after it."""

import re
import textwrap

import pytest

from nbdist import MismatchError, RankDiedError, RankError
from tests.faults.conftest import IPC, NCCL
from tests.faults.healthy import fails, press_stop, when

SETUP = """
import copy
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

class Trap(nn.Module):
    armed = None
    def forward(self, x):
        if Trap.armed == "forward": raise ValueError("in forward")
        if Trap.armed == "backward": x.register_hook(lambda grad: 1 / 0)
        return x

def build():
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), Trap(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)
    return nn.Sequential(*layers).to(device)

def batch(step, of):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + of)).to(device)

def train(step):
    model(batch(step, rank)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

def check(steps):
    alone = build()
    alone_optimizer = torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9)
    for step in range(steps):
        alone(torch.cat([batch(step, r) for r in range(world_size)])).square().mean().backward()
        alone_optimizer.step()
        alone_optimizer.zero_grad()
    for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
        whole = mine.full_tensor() if hasattr(mine, "full_tensor") else mine
        torch.testing.assert_close(whole, expected, atol=tolerance, rtol=0)

model, tolerance, hooked = build(), 1e-6, []
"""
OPTIMIZER = "\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"
WRAPPERS = {
    "ddp": "model = DDP(model, bucket_cap_mb=0.0001)",
    "bucket views": "model = DDP(model, bucket_cap_mb=0.0001, gradient_as_bucket_view=True)",
    "unused": "model = DDP(model, find_unused_parameters=True)",
    "static graph": "model = DDP(model, static_graph=True)",
    "comm hook": """from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
model = DDP(model, bucket_cap_mb=0.0001)
def hook(state, bucket):
    state.append(1)
    return default_hooks.allreduce_hook(None, bucket)
model.register_comm_hook(hooked, hook)""",
    "fsdp": """from torch.distributed.fsdp import fully_shard
mesh = dist.device_mesh.init_device_mesh(device.type, (world_size,))
for layer in (model[0], model[2], model[4], model): fully_shard(layer, mesh=mesh)""",
}


@pytest.fixture(scope="module", params=["native", "gloo", NCCL, IPC])
def transport(request):
    return request.param


@pytest.fixture
def build(cluster):
    yield lambda wrapper="ddp": cluster.run(SETUP + WRAPPERS[wrapper] + OPTIMIZER)
    cluster.run("model = optimizer = None; import gc; gc.collect()")


@pytest.mark.parametrize("steps_before", [0, 1, 3])
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_error_in_the_middle_of_a_step(cluster, build, wrapper, where, steps_before):
    build(wrapper)
    cluster.run(f"for step in range({steps_before}): train(step)")
    code = f"Trap.armed = {where!r} if rank else None\ntrain({steps_before})"
    assert "differ" not in fails(RankError, cluster, code, [1])
    cluster.run(
        f"Trap.armed = None; hooked.clear()\nfor step in range({steps_before}, 6): train(step)"
    )
    cluster.run("check(6)")
    assert all(cluster.pull("hooked")) == (wrapper == "comm hook")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_same_error_on_every_rank(cluster, build, wrapper):
    build(wrapper)
    fails(RankError, cluster, "train(0); Trap.armed = 'backward'; train(1)", [0, 1])
    cluster.run("Trap.armed = None; train(1); train(2); check(3)")


@pytest.mark.parametrize("afterwards", ["", "dist.barrier()"])
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("wrapper", ["ddp", "static graph", "fsdp"])
def test_uneven_inputs(cluster, build, wrapper, steps, afterwards):
    build(wrapper)
    code = f"for step in range({steps} + rank): train(step)\n{afterwards}"
    assert "uneven inputs" in fails(MismatchError, cluster, code, [0, 1] if afterwards else [0])
    cluster.run(f"train({steps}); check({steps + 1})")


def test_join_is_the_remedy_for_uneven_inputs(cluster, build):
    build()
    cluster.run("with model.join():\n    for step in range(2 + 2 * rank): train(step)")
    first, second = cluster.pull("model")
    assert all(a.equal(b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


def test_replicas_that_differ_are_reported_with_a_remedy_that_works(cluster, build):
    build()
    code = """train(0); model(batch(1, rank)).square().mean().backward()
assert rank == 0
optimizer.step()"""
    message = fails(RankError, cluster, code, [1])
    assert "The replicas of `model` now differ (rank 0 against rank 1)" in message
    remedy = re.findall(r"^  (?:for p|optimizer\.load).*", message, re.MULTILINE)
    cluster.run(textwrap.dedent("\n".join(remedy)))
    cluster.run("optimizer.zero_grad(); train(2); check(3)")


def test_a_typo_between_forward_and_backward_disturbs_nothing(cluster, build):
    build()
    cluster.run("loss = model(batch(0, rank)).square().mean()")
    fails(RankError, cluster, "los.backward()", [0, 1])
    cluster.run("loss.backward(); optimizer.step(); check(1)")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_an_interrupted_training_loop(cluster, build, wrapper):
    build(wrapper)
    cluster.run("saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))")
    calls = cluster.status()[0].calls
    with when(lambda: cluster.status()[0].calls > calls + 20, press_stop):
        fails(KeyboardInterrupt, cluster, "while True: train(0)")
    cluster.run("model.load_state_dict(saved[0]); optimizer.load_state_dict(saved[1])")
    cluster.run("optimizer.zero_grad(); train(0); train(1); check(2)")


def test_a_survivor_hands_its_model_to_the_new_rank(cluster, build):
    build()
    fails(RankDiedError, cluster, "train(0); dist.barrier()\nif rank: os._exit(1)\ntrain(1)", [1])
    cluster.run("keep = 41; model = nbdist.broadcast_object(model.module if rank == 0 else None)")
    cluster.run("""model = torch.nn.parallel.DistributedDataParallel(model)
model(torch.full((1, 4), float(rank), device=device)).sum().backward()
gradient = model.module[0].weight.grad""")
    first, second = cluster.pull("gradient")
    assert first.equal(second)
    assert first.any()


def test_a_mesh_and_its_dtensors(healing):
    cluster = healing(4)
    cluster.run("""from torch.distributed.tensor import Shard, distribute_tensor
mesh = dist.device_mesh.init_device_mesh(device.type, (2, 2))
whole = torch.arange(16.0, device=device).view(4, 4)
sharded = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])""")
    fails(MismatchError, cluster, "if rank != 3: sharded.full_tensor()", [3])
    cluster.run("assert (sharded @ sharded).full_tensor().equal(whole @ whole)")


def test_a_built_in_comm_hook_is_kept(cluster, build):
    build()
    cluster.run("model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)")
    fails(RankError, cluster, "Trap.armed = 'backward' if rank else None\ntrain(0)", [1])
    cluster.run("Trap.armed = None; model(batch(0, rank)).square().mean().backward()")
    cluster.run("assert all(p.grad.equal(p.grad.half().float()) for p in model.parameters())")
