"""What a message says to do is pasted, and works. What differs is reported until it is mended."""

import re

import pytest

from nbdist import MismatchError, RankDiedError, RankError
from tests.faults.conftest import NOT_ON_IPC
from tests.faults.healthy import fails, remedy
from tests.faults.training import FORGET, OPTIMIZER, SETUP

SCHEDULER = "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)"
BACKWARD = "model(batch(1, rank)).square().mean().backward()"
STEP = "optimizer.step(); scheduler.step(); optimizer.zero_grad()"
BATCH_NORM = "model = DDP(nn.Sequential(model, nn.BatchNorm1d(2).to(device)))"


@pytest.fixture(scope="module", params=NOT_ON_IPC)
def transport(request):
    return request.param


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize(
    ("wrapper", "report"),
    [
        ("ddp", "The replicas of `model` now differ (rank 0 against rank 1)"),
        ("fsdp", "so the shards of `model` are not one model"),
    ],
)
def test_a_step_on_some_ranks_is_reported_until_mended(
    cluster, build, capsys, wrapper, report, late
):
    build(wrapper)
    cluster.run(f"{SCHEDULER}; train(0); {BACKWARD}")
    message = fails(RankError, cluster, f"assert rank != {late}\n{STEP}", [late])
    assert report in message and report in fails(RankError, cluster, "typo")
    capsys.readouterr()
    cluster.run("pass")
    assert report in "".join(capsys.readouterr())
    cluster.run(remedy(message))
    cluster.run("train(2); check(3); assert scheduler.last_epoch == 1")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_scheduler_that_was_left_behind(cluster, build, wrapper):
    build(wrapper)
    cluster.run(f"{SCHEDULER}; train(0)")
    cluster.run(remedy(fails(RankError, cluster, "assert rank == 0\nscheduler.step()", [1])))
    cluster.run("assert scheduler.last_epoch == 1")
    assert "scheduler" not in fails(RankError, cluster, "typo")


def test_shards_too_far_apart_are_mended_by_a_checkpoint(cluster, build, capsys):
    build("fsdp")
    cluster.run("train(0); saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))")
    code = f"{BACKWARD}; assert rank == 0; optimizer.step(); optimizer.step()"
    message = fails(RankError, cluster, code, [1])
    assert "(3 on rank 0, 1 on rank 1)" in message and "Load a checkpoint" in message
    capsys.readouterr()
    cluster.run("model.load_state_dict(saved[0]); optimizer.load_state_dict(saved[1])")
    cluster.run("optimizer.zero_grad(); train(1); check(2); del saved")
    assert capsys.readouterr() == ("", "")


def test_the_remedy_has_the_users_names_and_keeps_to_the_models_group(healing):
    cluster = healing(3)
    cluster.run(f"""{SETUP}
pair = dist.new_group([1, 2])
if rank:
    run = {{"net": DDP(model, process_group=pair)}}
    run["adam"] = torch.optim.Adam(model.parameters())
    run["net"](batch(0, rank)).sum().backward()""")
    cluster.run(remedy(fails(RankError, cluster, "assert rank != 1\nif rank: run['adam'].step()")))
    cluster.run("state = rank and (model[0].weight.tolist(), len(run['adam'].state))")
    _, first, second = cluster.pull("state")
    assert first == second and first[1] == 6
    cluster.run(f"run = None; dist.destroy_process_group(pair)\n{FORGET}")


def test_a_model_with_no_name_gets_no_code(cluster, build):
    build()
    cluster.run(f"{BACKWARD}; _hidden, model = model, None")
    message = fails(RankError, cluster, "assert rank == 0\noptimizer.step()", [1])
    assert "replicas of a DDP model now differ" in message and "broadcast" not in message
    cluster.run("del _hidden")


@pytest.mark.parametrize(("code", "some"), [("{}", 0), ("if rank == 0: model.eval(); {}", None)])
def test_a_replica_that_only_one_rank_runs(cluster, build, code, some):
    build(BATCH_NORM)
    message = fails(MismatchError, cluster, code.format("model(batch(0, 0)).tolist()"), ranks=some)
    (name,) = re.findall(r"only some ranks, call `(.*)`", message)
    assert "join" not in message
    cluster.run(code.format(f"{name}(batch(0, 0))"), ranks=some)


def test_shards_that_only_one_rank_runs(cluster, build):
    build("fsdp")
    message = fails(MismatchError, cluster, "model(batch(0, 0)).tolist()", [1], ranks=0)
    assert "needs all its ranks for every pass" in message and "join" not in message
    cluster.run("train(0); check(1)")


def test_a_parameter_that_only_one_rank_uses(cluster, build):
    define = """class Branching(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x)) if rank else self[0](x)
layer = Branching(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
model = DDP(layer{})"""
    build(define.format(""))
    message = fails(MismatchError, cluster, BACKWARD, [0])
    (argument,) = re.findall(r"Build DDP with `(.*)`", message)
    assert "join" not in message
    build(define.format(f", {argument}"))
    cluster.run("train(0); train(1)")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_join_is_offered_only_where_it_works(cluster, build, wrapper):
    build(wrapper)
    loop = "for step in range(2 + 2 * rank): train(step)"
    blocks = re.findall(r"`(with .*)`", fails(MismatchError, cluster, loop, [0]))
    assert len(blocks) == (wrapper == "ddp")
    for block in blocks:
        cluster.run(f"{block}\n    {loop}")
        first, second = cluster.pull("model")
        assert all(a.equal(b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


@pytest.mark.parametrize("victim", [0, 1])
def test_the_survivors_hand_over_replicas(cluster, build, victim):
    build("unused")
    code = f"{SCHEDULER}; train(0); dist.barrier()\nif rank == {victim}: os._exit(1)\ntrain(1)"
    cluster.run(remedy(fails(RankDiedError, cluster, code, [victim])))
    cluster.run(f"keep, handed = 41, model\n{SETUP}\nmodel = handed; del handed")
    cluster.run("assert model.find_unused_parameters and scheduler.optimizer is optimizer")
    cluster.run("train(1); train(2); check(3)")


def test_lost_shards_are_said_to_be_lost(cluster, build):
    build("fsdp")
    code = "train(0); dist.barrier()\nif rank: os._exit(1)\ntrain(1)"
    message = fails(RankDiedError, cluster, code, [1])
    assert "The FSDP2 shards of rank 1 are lost" in message and "broadcast_object" not in message
    cluster.run("keep = 41")
    build("fsdp")
    cluster.run(f"{OPTIMIZER}; train(0); check(1)")
