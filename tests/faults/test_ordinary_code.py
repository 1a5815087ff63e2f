"""Calls as other libraries make them, on every transport."""

import pytest

from nbdist import RankError
from tests.faults.healthy import fails

MESH = "mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device.type)\n"


def firsts(cluster, name):
    return [tensor.flatten()[0].item() for tensor in cluster.pull(name)]


@pytest.mark.parametrize("with_device", ["device=device, ", ""])
def test_a_coalescing_block_is_complete_after_its_wait(cluster, with_device):
    cluster.run(f"""a, b = (torch.ones(2**16, device=device) for _ in "ab")
time.sleep(0.2 * rank)
with dist._coalescing_manager({with_device}async_ops=True) as manager:
    dist.all_reduce(a); dist.all_reduce(b)
manager.wait(); total = a + b""")
    assert firsts(cluster, "total") == [4, 4]


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        ("torch.distributed.tensor.DTensor.from_local(x, mesh)", "Pass its to_local()"),
        ("y; y.untyped_storage().resize_(0)", "whose memory has been freed"),
    ],
)
def test_a_tensor_with_no_memory_is_refused(cluster, tensor, words):
    start = "import torch.distributed.tensor; y = x.clone(); dist.all_reduce(y)\n"
    assert words in fails(
        RankError, cluster, f"{start}{MESH}y = {tensor}\ndist.all_reduce(y)", [0, 1]
    )
    cluster.run("del y")


def test_a_functional_collectives_result_can_be_reduced(cluster):
    cluster.run("""import torch.distributed._functional_collectives as functional
y = functional.all_reduce(x, "sum", dist.group.WORLD); dist.all_reduce(y); y = y + 0""")
    assert firsts(cluster, "y") == [4, 4]


def test_a_functional_batch_of_transfers(cluster):
    cluster.run("""import gc, torch.distributed._functional_collectives as functional
y = x * (2 - rank)
if hasattr(functional, "batch_p2p_ops_inplace"):
    ops = ["isend", "irecv"], [1 - rank] * 2, [0, 0], [x * (rank + 1), torch.zeros_like(x)]
    sent, y = functional.batch_p2p_ops_inplace(*ops, dist.group.WORLD); gc.collect(0)
    y = y + 0""")
    assert firsts(cluster, "y") == [2, 1]


def test_a_script_with_a_fake_dimension_runs_any_number_of_times(cluster):
    script = """import torch.testing._internal.distributed.fake_pg
dist.init_process_group()
mesh = dist.device_mesh.init_device_mesh(
    device.type, (2, 1), mesh_dim_names=("dp", "tp"), backend_override={"tp": "fake"}
)
dist.all_reduce(x, group=mesh.get_group("dp")); dist.all_reduce(x, group=mesh.get_group("tp"))
"""
    for end in ("dist.destroy_process_group()",) * 3:
        cluster.run(script + end)
    fails(RankError, cluster, f"{script}assert rank == 0; dist.barrier()", [1])
    cluster.run(f"{script}dist.destroy_process_group()")
    assert firsts(cluster, "x") == [32, 32]


LISTS = """class Lists(torch.optim.Optimizer):
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p] = [self.param_groups[0]["lr"] * p.grad, {extra}]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
optimizer = Lists(model.parameters(), {{"lr": 0.1}})
model(x).sum().backward(); optimizer.step()
if rank == 0: optimizer.param_groups[0]["lr"] = 0.5
assert rank == 0"""


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("3", "those of `optimizer` differ"),
        (
            "__import__('threading').Lock()",
            "`optimizer` could not be checked on ranks 0-1 (TypeError: it holds a lock)",
        ),
    ],
)
def test_an_optimiser_with_a_state_of_its_own_kind(cluster, extra, words):
    assert words in fails(RankError, cluster, LISTS.format(extra=extra), [1])
    cluster.run("del model, optimizer; import gc; gc.collect();")


@pytest.mark.parametrize(
    ("harm", "words"),
    [("del model._comm_hooks", "could not be checked"), ("model._ddp_init_helper = 0", "repaired")],
)
def test_a_model_that_cannot_be_mended_refuses_to_train(cluster, harm, words):
    cluster.run(
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))"
    )
    code = f"{harm}\nassert rank == 0\nmodel(x).sum().backward()"
    message = fails(RankError, cluster, code, [1])
    assert words in message and "refuses to train on" in message
    assert "Build it again" in fails(RankError, cluster, "model(x)", [0, 1])
    cluster.run("del model; import gc; gc.collect();")
