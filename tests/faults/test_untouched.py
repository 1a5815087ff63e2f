"""A fault changes only what it broke, and what it drops is named and cannot be used."""

import pytest

from nbdist import MismatchError, RankError
from tests.faults.conftest import NOT_ON_IPC
from tests.faults.healthy import fails

pytestmark = pytest.mark.slow

FORWARD = "loss = model(batch(0, rank)).square().mean()"
NO_SYNC = {
    "ddp": "model.require_backward_grad_sync = {}",
    "unused": "model.require_backward_grad_sync = {}",
    "fsdp": "model.set_requires_gradient_sync({})",
}
HALF = "(model(batch(0, rank)).square().mean() / 2).backward()"
SLIPS = [
    pytest.param(RankError, "dist.barrier(); 1/0", id="typo"),
    pytest.param(MismatchError, "if rank: dist.all_reduce(x)", id="skip"),
]


@pytest.fixture(scope="module", params=NOT_ON_IPC)
def transport(request):
    return request.param


def accumulate(wrapper):
    return f"{NO_SYNC[wrapper].format(False)}\n{HALF}\n{NO_SYNC[wrapper].format(True)}"


@pytest.mark.parametrize(("kind", "slip"), SLIPS)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_forward_pass_keeps_its_backward(cluster, build, wrapper, kind, slip):
    build(wrapper)
    cluster.run(FORWARD)
    assert "dropped" not in fails(kind, cluster, slip)
    cluster.run("loss.backward(); optimizer.step(); check(1)")


@pytest.mark.parametrize(
    ("kind", "slip"), [*SLIPS, pytest.param(RankError, "model(x[:3])", id="in forward")]
)
@pytest.mark.parametrize("wrapper", ["unused", "fsdp"])
def test_accumulated_gradients_are_kept(cluster, build, wrapper, kind, slip):
    build(wrapper)
    cluster.run(accumulate(wrapper))
    assert "dropped" not in fails(kind, cluster, slip)
    cluster.run(f"{HALF}; optimizer.step(); check(1)")


@pytest.mark.parametrize("frozen", ["model.module[0]", "model"])
def test_frozen_parameters_are_reduced_again_once_thawed(cluster, build, frozen):
    build("unused")
    cluster.run(f"{frozen}.requires_grad_(False);")
    fails(RankError, cluster, "dist.barrier(); 1/0")
    if frozen != "model":  # A real fault, after which the reducer is built again.
        assert "were dropped" in fails(RankError, cluster, "assert rank == 0\ntrain(0)", [1])
    cluster.run("model.requires_grad_(True); train(0); train(1); check(2)")


def test_a_fault_in_one_model_leaves_another_alone(cluster, build):
    build()
    cluster.run(f"{FORWARD}; loss.backward(); layer = DDP(build())")
    message = fails(MismatchError, cluster, "if rank: layer(batch(0, 0)).sum().backward()", [0])
    assert "gradients of `layer` were dropped" in message and "`model`" not in message
    cluster.run("optimizer.step(); check(1)")


def test_calls_on_other_groups_stay_open(cluster, transport):
    cluster.run("other = dist.new_group()\nif rank == 0: work = dist.irecv(x, 1, group=other)")
    message = fails(RankError, cluster, "assert rank == 0\ndist.all_reduce(x.clone())", [1])
    if transport == "nccl":  # An abort there cannot end while another kernel waits.
        assert "An asynchronous recv (cell" in message and "was cancelled on rank 0" in message
    else:
        cluster.run("dist.send(x * 7, 0, group=other) if rank else work.wait()")
        assert cluster.pull("x", rank=0).tolist() == [7] * 4
    cluster.run("dist.destroy_process_group(other)")


def test_a_pending_receive_outlasts_a_cell_whose_calls_all_met(cluster):
    cluster.run("if rank == 0: work = dist.irecv(x, 1)")
    fails(RankError, cluster, "dist.barrier(); 1/0", [0, 1])
    cluster.run("dist.send(x * 7, 0) if rank else work.wait()")
    assert cluster.pull("x", rank=0).tolist() == [7] * 4


def test_ranks_in_a_group_that_the_fault_missed_finish_their_work(healing):
    cluster = healing(4)
    cluster.run("pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]")
    code = """assert rank != 1
store = dist.group.WORLD.get_group_store()
try:
    if rank == 3: store.wait(["released"])
    dist.all_reduce(x, group=pair); total = x.tolist()
finally:
    if rank == 0: store.set("released", "")"""
    fails(RankError, cluster, code, [1])
    assert [cluster.pull("total", rank=rank) for rank in (2, 3)] == [[2] * 4] * 2
    cluster.run("store = dist.group.WORLD.get_group_store(); store.delete_key('released')")
    cluster.run("dist.destroy_process_group(pair)")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_dropped_forward_pass_refuses_its_backward(cluster, build, wrapper):
    build(wrapper)
    message = fails(RankError, cluster, f"{FORWARD}\nassert rank == 0\nloss.backward()", [1])
    assert "gradients of `model` were dropped" in message
    message = fails(RankError, cluster, "loss.backward()", [1], ranks=1)
    assert "forward pass through `model` was dropped" in message
    cluster.run("train(0); check(1)")


@pytest.mark.parametrize("way_out", ["again", "zero_grad"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_step_refuses_what_is_left_of_an_accumulation(cluster, build, wrapper, way_out):
    build(wrapper)
    cluster.run(accumulate(wrapper))
    message = fails(RankError, cluster, f"Trap.armed = 'backward' * rank\n{HALF}", [1])
    assert "were dropped, with those of 1 earlier pass" in message
    message = fails(RankError, cluster, f"Trap.armed = None; {HALF}; optimizer.step()", [0, 1])
    assert "this step lacks 1 backward pass" in message
    rest = f"{HALF}; optimizer.step()" if way_out == "again" else "optimizer.zero_grad(); train(0)"
    cluster.run(f"{rest}; check(1)")


def test_gradients_that_only_some_ranks_have_added_to_are_reported(cluster, build):
    build()
    message = fails(RankError, cluster, f"assert rank == 0\n{accumulate('ddp')}", [1])
    assert "different numbers of backward passes (1 on rank 0, 0 on rank 1)" in message


def test_a_step_that_was_cut_short_is_reported(cluster, build):
    build()
    code = f"{FORWARD}; loss.backward(); optimizer.param_groups[0]['lr'] = 'x'; optimizer.step()"
    assert "A step of `optimizer` was cut short on ranks 0-1" in fails(RankError, cluster, code)


POWER_SGD = """from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)), Trap()).to(device)
model = DDP(model, bucket_cap_mb=0.02)
state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
def batch(step, of):
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(10 * step + of)).to(device)"""


def assert_equal_replicas(cluster):
    cluster.run("flat = torch.cat([p.detach().flatten() for p in model.parameters()])")
    first, second = cluster.pull("flat")
    assert first.equal(second) and first.isfinite().all()


def test_a_hook_whose_callbacks_make_calls_keeps_replicas_equal(cluster, build):
    build(POWER_SGD)
    cluster.run("for step in range(20): train(step)")
    assert_equal_replicas(cluster)
    assert "PowerSGDState of `model` was dropped" in fails(RankError, cluster, "1 / rank; train(0)")
    cluster.run("for step in range(6): train(step)")
    assert_equal_replicas(cluster)


def test_such_a_hook_with_a_rank_that_joins_early(cluster, build):
    build(POWER_SGD)
    cluster.run("with model.join():\n    for step in range(4 + 2 * rank): train(step)")
    assert_equal_replicas(cluster)


def test_callbacks_calls_keep_one_order_outside_a_backward_pass(cluster):
    cluster.run("""def second(value):
    def callback(_):
        time.sleep(0.002 * rank)
        dist.all_reduce(total := torch.full_like(x, value))
        return total
    return callback
futures = [
    dist.all_reduce(torch.zeros_like(x), async_op=True).get_future().then(second(n))
    for n in range(20)
]
sums = [total[0].item() for total in torch.futures.wait_all(futures)]""")
    assert cluster.pull("sums") == [[2 * n for n in range(20)]] * 2
