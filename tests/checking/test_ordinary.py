"""Right code raises no alarm, and a mistake in the same code is still seen."""

import pytest
import torch

import nbdist
from nbdist.collectives.group_view import own_device
from tests.checking import ordinary
from tests.checking.catalogue import BUGS
from tests.checking.catalogue.communication import own_rows
from tests.checking.catalogue.models import GPT, cross_entropy, make, text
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


def normalised(kind):
    device = own_device()
    batch = ordinary.images(device)
    model = ordinary.built(lambda: ordinary.convolutional(torch.nn.BatchNorm2d), device, batch)
    if kind == "synchronised":
        model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    return nbdist.check(**ordinary.arguments(ordinary.DDP(model), own_rows(batch)))


def test_batch_norm_is_named_as_the_cause(ranks):
    report = ranks(2).call(normalised, "plain")[0]
    assert report.place == "1" and "which SyncBatchNorm would share" in str(report)


@pytest.mark.hardware
@pytest.mark.parametrize("options", [pytest.param("gpu", marks=needs_gpu)], indirect=True)
def test_sync_batch_norm_is_its_remedy(two):
    report = two.cluster.call(normalised, "synchronised")[0]
    assert report, report


def test_a_sequence_that_is_split_asks_for_the_whole_batch(ranks):
    def run():
        given = BUGS["rotary_positions_restart"].build(False, torch.float32, own_device())
        return nbdist.check(**given | {"whole_batch": None})

    assert "If they are split along another, give `whole_batch=`" in str(ranks(2).call(run)[0])


def test_what_accelerate_has_prepared(ranks):
    def run():
        import accelerate

        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = make(GPT, torch.float32, "cpu")
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

        def step(model, batch):
            accelerator.backward(loss := cross_entropy(model(batch[0]), batch[1]))
            return loss

        given = ordinary.arguments(model, own_rows(text("cpu")), step)
        return right_and_wrong(given | {"optimizer": optimizer})

    assert_told_apart(*ranks(2, fresh=True).call(run)[0])
