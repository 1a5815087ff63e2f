"""A sketch keeps distances, whatever the tensor's size and pattern."""

import pytest
import torch

from nbdist.checking import sketches

SIZES = [1, 7, 251, 252, 66_013, 66_014, 1_000_003]


def sketch(tensor):
    return sketches.fetch([sketches.queue(tensor)])[0]


@pytest.mark.parametrize("size", SIZES)
def test_it_keeps_the_norm_of_noise_of_a_constant_and_of_any_one_element(size):
    draw = torch.Generator().manual_seed(size)
    places = {0, size - 1, *torch.randint(size, (8,), generator=draw).tolist()}
    singles = (torch.zeros(size).index_fill_(0, torch.tensor(at), 1) for at in places)
    for tensor in (torch.randn(size, generator=draw), torch.ones(size), *singles):
        assert 0.2 < sketches.norm(sketch(tensor)) / tensor.norm() < 2.5


@pytest.mark.parametrize("size", SIZES)
def test_it_is_linear_and_ignores_type_and_padding(size):
    a, b = torch.randn(2, size, generator=torch.Generator().manual_seed(size)).bfloat16()
    together = torch.nn.functional.pad(a.double() + b.double(), (0, 70_000))
    assert sketches.norm(sketch(together) - sketch(a) - sketch(b)) < 1e-5 * (a.norm() + b.norm())
