"""Summaries and their pictures against plain numpy, without starting anything."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nbdist.client.views.show import value
from nbdist.diagnostics.comparison import Comparison
from nbdist.rank.inspect import scanning, summarising

VALUES = arrays.arrays(np.float32, arrays.array_shapes(max_dims=3, max_side=7))


def summary(tensor):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "CHUNK", 8)
        return summarising.summarise(tensor, {})[0].parts[()].value


@given(VALUES)
def test_statistics_in_chunks_are_those_of_the_whole(values):
    found, flat = summary(torch.from_numpy(values)), values.ravel().astype(float)
    finite, (nans,), (infinities,) = (
        flat[np.isfinite(flat)],
        *map(np.nonzero, (np.isnan(flat), np.isinf(flat))),
    )
    statistics = found.statistics
    assert statistics[:2] == (min(finite, default=None), max(finite, default=None))
    assert statistics.norm == pytest.approx(math.hypot(*finite), rel=1e-5, abs=0)
    assert statistics[3:] == (
        len(nans),
        len(infinities),
        min(nans, default=None),
        min(infinities, default=None),
    )
    if found.sketch.histogram:
        assert sum(found.sketch.histogram) == len(finite)


@given(VALUES, st.data())
def test_digests_follow_the_bits_and_not_the_strides(values, data):
    digests = summary(torch.from_numpy(values)).digests
    assert summary(torch.from_numpy(np.asfortranarray(values))).digests == digests
    bit = np.uint32(1 << data.draw(st.integers(0, 31)))
    values.reshape(-1).view(np.uint32)[data.draw(st.integers(0, values.size - 1))] ^= bit
    assert summary(torch.from_numpy(values)).digests != digests


@pytest.mark.parametrize("shape", [(48, 72), (4, 12, 72), (48, 24)])
def test_a_heat_map_has_every_blocks_mean(shape):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = tensor.reshape(24, 2, 24, -1).mean((1, 3))
    np.testing.assert_allclose(summary(tensor).sketch.means, expected, atol=1e-6)


def test_a_deep_models_layers_share_rows_except_the_odd_one():
    def model(rank):
        layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(500)))
        for parameter in layers.parameters():
            parameter.data.fill_(1)
        layers[321].bias.data[1] += rank
        return summarising.summarise(layers, {})[0]

    page = value.document(Comparison("model", {rank: model(rank) for rank in range(2)}))
    assert page.findings[0].words.startswith("[321].bias: rank 1 differs")
    assert "[0-320,322-499].bias" in page.text()
    assert len(page.html()) < 10_000
