"""DeepSpeed's ZeRO in cells, against one process's weights."""

import pytest

from nbdist import MismatchError, RankDiedError, RankError
from nbdist.client import jobs
from nbdist.client.observer import Observer
from nbdist.ranksets import BadOption
from tests.faults.healthy import fails
from tests.faults.test_safe_points import stop_soon
from tests.frameworks.conftest import COMMON
from tests.frameworks.test_stopping import steps_in

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(600)]

IMPORT = """import deepspeed
# On a CPU it would spend a minute compiling an all_reduce that only its inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
"""
# Two groups of parameters, as with weight decay, and two passes to a step.
SETUP = """
def optimizer_for(model):
    weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": weights, "weight_decay": 0.01}, {"params": biases}]
    return torch.optim.SGD(groups, lr=0.02, momentum=0.9)

def initialize():
    model = build()
    zero = {"stage": stage, "reduce_bucket_size": 130, "allgather_bucket_size": 1000}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 150}
    config = {
        "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2,
        "gradient_clipping": 0, "zero_optimization": zero, "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=config)[0]

def loss_of(half=0):
    return engine(mine(data[engine.global_steps % 3]).chunk(2)[half]).square().mean()

def train_to(step):
    while engine.global_steps < step:
        for half in (0, 1):
            engine.backward(loss_of(half))
            engine.step()

def assert_as_alone(steps):
    assert (engine.global_steps, engine.micro_steps % 2) == (steps, 0), engine.global_steps
    alone = build()
    optimizer = optimizer_for(alone)
    for step in range(steps):
        optimizer.zero_grad(); alone(data[step % 3]).square().mean().backward(); optimizer.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        got = [parameter.detach().clone() for parameter in engine.parameters()]
    torch.testing.assert_close(got, [parameter.detach() for parameter in alone.parameters()])

def fail_on_rank_1(*_):
    assert rank != 1, "injected"

engine = initialize()
train_to(2)
"""
CUT_SHORT = "The DeepSpeed engine `engine` was caught in the middle of a step, and cannot train on."
READY = "The ranks are ready again and keep their variables."


@pytest.fixture(params=[1, 2, 3], ids="stage{}".format)
def stage(request):
    return request.param


@pytest.fixture
def cluster(ranks, stage, tmp_path):
    """With an engine that has taken two steps."""
    cluster = ranks()
    cluster.push({"stage": stage, "folder": str(tmp_path)})
    cluster.run(COMMON + IMPORT + SETUP)
    return cluster


def assert_refuses_to_train(cluster):
    message = fails(RankError, cluster, "train_to(4)", [0, 1])
    assert "A fault caught this DeepSpeed engine in the middle of a step" in message
    assert CUT_SHORT not in message


def test_it_trains_as_one_process_does(cluster):
    cluster.run("train_to(5); assert_as_alone(5)")


def test_a_stop_comes_between_the_engines_steps(cluster):
    message = stop_soon(cluster, "train_to(10**6)", calls=40)
    steps = 2 + steps_in(message)
    assert message.endswith(READY) and "DeepSpeed" not in message
    cluster.run(f"assert_as_alone({steps}); train_to({steps + 2}); assert_as_alone({steps + 2})")


def test_a_fault_between_passes_costs_nothing(cluster):
    code = "engine.backward(loss_of(0)); engine.step()\nif rank == 0: dist.barrier()"
    assert "DeepSpeed" not in fails(MismatchError, cluster, code, [1])
    cluster.run("engine.backward(loss_of(1)); engine.step(); train_to(5); assert_as_alone(5)")


FAULTS = {
    "before the passes": "fail_on_rank_1(); train_to(3)",
    "in the forward pass": """with engine.module[2].register_forward_pre_hook(fail_on_rank_1):
    train_to(3)""",
    "in the backward pass": """with engine.module[0].bias.register_hook(fail_on_rank_1):
    train_to(3)""",
    "in a plain backward()": """with engine.module[0].bias.register_hook(fail_on_rank_1):
    loss_of().backward()""",
}


@pytest.mark.parametrize("where", FAULTS)
def test_after_a_fault_in_a_pass_a_new_engine_goes_on_from_the_last_step(cluster, where):
    message = fails(RankError, cluster, FAULTS[where], [1])
    assert f"{CUT_SHORT} Its weights and its optimiser are still those of step 2." in message
    assert_refuses_to_train(cluster)
    cluster.run("""engine.save_checkpoint(folder)
engine = initialize()
engine.load_checkpoint(folder)
train_to(5); assert_as_alone(5)""")


def test_a_fault_in_the_optimisers_step_needs_an_earlier_checkpoint(cluster):
    code = """engine.save_checkpoint(folder)
with engine.basic_optimizer.register_step_post_hook(fail_on_rank_1):
    train_to(3)"""
    assert f"{CUT_SHORT} Its weights may be half updated." in fails(RankError, cluster, code, [1])
    assert_refuses_to_train(cluster)
    cluster.run("""engine = initialize()
engine.load_checkpoint(folder)
train_to(5); assert_as_alone(5)""")


@pytest.mark.parametrize("name", ["engine", "model"])
def test_a_snapshot_is_refused_since_it_would_lack_the_engines_shards(cluster, name):
    cluster.run("model = engine.module")
    with pytest.raises(BadOption, match=f"`{name}` cannot be kept: DeepSpeed holds"):
        jobs.snapshot(cluster._session, [name], None, None, False, Observer())


@pytest.mark.parametrize("stage", [2])
def test_after_a_death_fresh_ranks_load_a_checkpoint(ranks, cluster, tmp_path):
    code = "engine.save_checkpoint(folder)\nif rank == 1: os._exit(1)\ntrain_to(3)"
    message = fails(RankDiedError, cluster, code, [1])
    assert "The DeepSpeed shards of rank 1 are lost." in message
    assert "broadcast_object" not in message
    cluster = ranks(fresh=True)
    cluster.push({"stage": 2, "folder": str(tmp_path)})
    cluster.run(COMMON + IMPORT + SETUP.removesuffix("train_to(2)\n"))
    cluster.run("engine.load_checkpoint(folder); train_to(5); assert_as_alone(5)")
