"""Every planted bug is found and placed, and its right twin passes."""

import pytest
import torch

from tests.checking.catalogue import BUGS, outcome
from tests.gpu.support import needs_gpu

pytestmark = pytest.mark.slow
# In 16 bits its effect on the loss is within rounding, so it shows one place later.
PLACED_LATER = {("vocabulary_maximum_not_shared", torch.bfloat16)}
BY_SIZE = sorted(BUGS, key=lambda name: BUGS[name].ranks)
SAID = {
    "gradients_summed": "`head.bias` is 2.00 times the reference, as all are: summed where it sh",
    "divided_by_all_tokens_and_averaged": "0.500 times the reference, as all are: averaged where",
    "forward_goes_round_ddp": "the mean of its copies is the reference's: an all_reduce is missing",
    "final_norm_not_reduced": "the sum of its copies is the reference's: an all_reduce is missing",
    "row_output_not_reduced": "each rank has another value, as when an all_reduce is missing",
    "rotary_positions_restart": "off on rank 1: the other ranks agree",
    "fsdp_shards_clip_alone": "each rank has a divisor or a norm of its own",
    "replicated_weights_counted_twice": "clipped by another norm",
    "untied_by_loading": "tied in the reference, and not added up here",
    "main_gradients_not_cleared": "In a second pass",
    "remainder_layer_dropped": "No rank holds the reference's `blocks.2.norm1.weight`",
    "new_head_not_broadcast": "Before any step, `head.weight`",
    "broadcast_from_wrong_owner": "the update never reaches the model",
}


def assert_found(cluster, name, dtype):
    first, *others = cluster.call(outcome, name, dtype)
    assert all(each == first for each in others)
    assert first.twin_passes and "✕" not in first.right, first.right
    assert first.is_found, first.wrong
    assert first.is_placed or (name, dtype) in PLACED_LATER, first.wrong
    return first.wrong.splitlines()[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", BY_SIZE)
def test_on_the_cpu(ranks, name, dtype):
    sentence = assert_found(ranks(BUGS[name].ranks), name, dtype)
    assert dtype is torch.bfloat16 or SAID.get(name, "") in sentence


def on_gpus():
    """The first bug of each family is quick, and the rest are left to the long runs."""
    firsts = {BUGS[name].family: name for name in reversed(BY_SIZE) if BUGS[name].ranks == 2}
    for name in BY_SIZE:
        for dtype in (torch.float32, torch.bfloat16):
            is_quick = name in firsts.values() and dtype is torch.float32
            marks = [*needs_gpu, *[pytest.mark.long] * (not is_quick)]
            yield pytest.param(name, dtype, marks=marks, id=f"{name}-{dtype}")


@pytest.mark.parametrize("options", ["gpu"], indirect=True)
@pytest.mark.parametrize(("name", "dtype"), list(on_gpus()))
def test_on_gpus(ranks, options, name, dtype):
    count = BUGS[name].ranks
    assert_found(ranks(count, **options(count)), name, dtype)
