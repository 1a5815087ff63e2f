"""What `pull` makes of state that is spread over the ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from nbdist.serialization.payload import gather_only, is_sharded, pack, unpack


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))


def wrap(kind):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    model = make_model()
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if kind == "fsdp":
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


def train(model):
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    model(torch.ones(2, 4)).square().sum().backward()
    optimizer.step()
    return [model, optimizer.state_dict()["state"], getattr(model, "module", model).state_dict()]


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tensor parallel"])
def test_a_parallel_model_arrives_as_an_ordinary_one(ranks, kind):
    def run():
        trained = train(wrap(kind))
        assert is_sharded(trained) == (kind != "ddp")
        if dist.get_rank() == 0:
            return gather_only(trained)
        packed = pack(trained, whole=True)
        return packed.payload, [bytes(frame) for frame in packed.frames]

    model, moments, state = unpack(*ranks().call(run)[1])
    expected_model, *expected = train(make_model())
    assert type(model) is nn.Sequential and type(model[0]) is nn.Linear
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert {type(t) for t in state.values()} == {torch.Tensor}
    torch.testing.assert_close([moments, state], expected)
    expected_model.zero_grad()
    torch.testing.assert_close(train(model)[2], train(expected_model)[2])
