"""What cannot be checked gets an error that names the cause, on every rank."""

import pytest
import torch

import nbdist
from tests.checking.catalogue.models import Classifier, examples, make, plain_step
from tests.gpu.support import needs_gpu

SET_UP = """import copy, nbdist, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from tests.checking.catalogue.communication import line, own_rows, shard_fully
from tests.checking.catalogue.layers import split_mlp
from tests.checking.catalogue.models import *
def new(**options):
    return make(Classifier, torch.float32, device, **options)
def changed(change):
    model = new()
    change(model)
    return model
model, batch = DDP(new()), own_rows(examples(torch.float32, device))
def refusal(step=plain_step, model=model, batch=batch, **rest):
    try:
        return nbdist.check(step, model, batch, **rest).text()
    except (TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
def unreduced():
    model = shard_fully(new(), line(device))
    model.set_requires_gradient_sync(False)
    plain_step(model, batch)
    return model
def stepping(model, batch):
    torch.optim.SGD(model.parameters()).step()
def greedy(model, batch):
    torch.empty(2**46, device=device)
"""
REFUSALS = {
    "step=model": "`step` is a DistributedDataParallel. Give first a function",
    "model=[model]": "`model` is a list, and must be a torch.nn.Module",
    "model=model if rank else None": "On rank 0: `model` is a NoneType",
    "model=nn.ReLU()": "`model` has no parameters",
    "model=unreduced()": "FSDP2 is holding gradients",
    "reference=model": "`reference` is itself a parallel model",
    "reference=new().to('meta')": "The reference's `stem.weight` has no values yet",
    "reference=new(seed=1)": "The reference has other weights than the model: `stem.weight`",
    "reference=changed(lambda m: setattr(m, 'head', nn.Linear(32, 5)))": (
        "`head.weight` has the shape [11, 32], which is no part of the reference's [5, 32]"
    ),
    "reference=changed(lambda m: setattr(m, 'head', nn.Identity()))": (
        "`head.weight`, of shape [11, 32], has no counterpart in the reference"
    ),
    "reference=changed(lambda m: m.blocks.append(Residual(MLP)))": (
        "No rank holds the reference's `blocks.2.norm.weight`, nor 5 others"
    ),
    "step=averaged_step": "The reference's step called allreduce, but runs in one process",
    "model=changed(lambda m: split_mlp(m.blocks[0].mlp))": "the whole one as `reference=`",
    "step=lambda _, batch: plain_step(model, batch)": "The step ran the parallel model",
    "step=lambda model, batch: model(batch[0])": "TypeError: The step returned a tensor of shape",
    "step=lambda m, b: m.module(b[0]).sum()": "No gradient reached the reference",
    "step=stepping": "TypeError: The step called SGD.step()",
    "reference_step=lambda m, b: b[2]": "failed with IndexError: tuple index out of range",
    "reference_step=greedy": "The reference does not fit in memory",
    "batch=(batch[0] / 0, batch[1])": "The reference's own loss is not finite",
    "batch=(*batch, rank), step=lambda m, b: plain_step(m, b[:2])": (
        "`batch[2]` differs, and has no rows. Give `whole_batch=`"
    ),
    "optimizer=torch.optim.LBFGS(model.parameters())": "LBFGS makes passes of its own",
    "optimizer=0.1": "`optimizer` is a float, which has no `step()`",
    "optimizer=torch.optim.SGD(model.parameters()) if rank else None": "Only rank 1 gave `optim",
}


@pytest.mark.slow
@pytest.mark.parametrize("arguments", REFUSALS)
def test_the_cause_is_named_and_the_model_goes_on(two, arguments):
    two.run(SET_UP)
    first, second = two.value(f"refusal({arguments})")
    assert first == second and REFUSALS[arguments] in first and "Error: " in first
    assert two.value("refusal()")[0].startswith("✓")


@pytest.mark.parametrize("options", [pytest.param("gpu", marks=needs_gpu)], indirect=True)
def test_a_reference_that_the_gpu_cannot_hold(two):
    two.run(SET_UP)
    assert "The reference does not fit in memory" in two.value("refusal(reference_step=greedy)")[1]


def alone(batch):
    return nbdist.check(plain_step, make(Classifier, torch.float32, "cpu"), batch)


def test_a_reference_is_not_made_where_there_is_no_room_for_it(monkeypatch):
    monkeypatch.setattr("nbdist.cgroups.free_memory", lambda: 2**14)
    with pytest.raises(ValueError, match=r"does not fit in memory. It needs 7\d.* 16.* is free"):
        alone(examples(torch.float32, "cpu"))


def test_its_forward_pass_is_ended_before_the_memory_runs_out(monkeypatch):
    monkeypatch.setattr("nbdist.cgroups.free_memory", lambda: 2**27)
    assert alone(examples(torch.float32, "cpu"))
    with pytest.raises(ValueError, match=r"does not fit in memory \(only 128"):
        alone(examples(torch.float32, "cpu", (2**16,)))
