import re

import pytest
import torch

import nbdist


def on_ranks(body):
    """Make a test that runs `body(rank, size)` on every rank of each kind of world."""

    def test(world):
        world.call(lambda: body(nbdist.get_rank(), nbdist.get_world_size()))

    return test


def refused(kind, text):
    return pytest.raises(kind, match=re.escape(text))


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def awkward(seed):
    """Tensors of every awkward shape, layout and dtype, whose values depend on `seed`."""
    values = torch.arange(24.0) + seed
    return {
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(float(seed)),
        "transposed": values.clone().view(4, 6).T,
        "strided": values.clone()[::2],
        "channels last": values.view(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "bool": values % 3 == 0,
        "bfloat16": values.bfloat16(),
        "int64": values.long(),
        "complex": torch.complex(values, -values),
        "conjugate": torch.complex(values, -values).conj(),
    }
