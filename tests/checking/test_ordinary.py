"""Right code raises no alarm, and a mistake in the same code is still seen."""

import pytest
import torch

import nbdist
from nbdist.collectives.group_view import own_device
from tests.checking.ordinary import CASES
from tests.gpu.support import needs_gpu

pytestmark = pytest.mark.slow
# The simulator has neither cuDNN nor fused attention.
WITH_VENDORS_KERNELS = "dropout", "convolutions", "autocast", "a_pipeline", "recurrent"


def right_and_wrong(given):
    """Check a step, and then one that leaves the last trained weight's gradient too large."""
    model, step = given["model"], given["step"]
    name = [name for name, each in model.named_parameters() if "unused" not in name][-1]

    def spoiled(own, batch):
        loss = step(own, batch)
        own.get_parameter(name).grad.mul_(1.5)
        return loss

    given.setdefault("reference_step", step)
    return nbdist.check(**given), nbdist.check(**given | {"step": spoiled})


def assert_told_apart(right, wrong):
    assert right and right.ok and right.place is None, right
    assert not wrong and not wrong.ok and "gradient" in wrong.findings[0].words, wrong


def everywhere():
    for name in CASES:
        yield "cpu", name
    for name in CASES:
        marks = [pytest.mark.hardware] * name.startswith(WITH_VENDORS_KERNELS)
        yield pytest.param("gpu", name, marks=needs_gpu + marks)


@pytest.mark.parametrize(("options", "name"), list(everywhere()), indirect=["options"])
def test_code_as_people_write_it(two, name):
    right, wrong = two.cluster.call(lambda: right_and_wrong(CASES[name](own_device())))[0]
    assert ("draws random numbers" in str(right)) == name.endswith("by_numpy")
    if name.endswith("by_numpy"):
        assert right, right
    else:
        assert_told_apart(right, wrong)
        assert "≠" not in str(right)


@pytest.mark.parametrize(
    ("name", "split", "dtype"),
    [
        ("gpt2", "ddp", torch.float32),
        ("llama", "tensor", torch.bfloat16),
        ("bert", "fsdp", torch.float32),
        ("mixtral", "fsdp", torch.float32),
        ("t5", "ddp", torch.float32),
        ("vit", "fsdp", torch.bfloat16),
    ],
)
def test_hugging_faces_models(ranks, name, split, dtype):
    def run():
        from tests.checking import hub_models

        return right_and_wrong(hub_models.build(name, split, dtype, own_device()))

    assert_told_apart(*ranks(2).call(run)[0])
