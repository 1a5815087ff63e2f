"""Digests and the places of shards, without starting anything."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard

from nbdist.rank.state import digests, leaves, shards


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8])
def test_a_digest_tells_apart_what_a_sum_of_bits_would_not(dtype):
    values = (torch.arange(600 * 600) % 101 + 1).view(600, 600).to(dtype)
    swapped, signs = values.clone(), values.clone()
    swapped[[0, 599]] = values[[599, 0]]
    signs[0, 1:4:2] *= -1
    others = [values, swapped, signs, -values, values.T, values.view(-1), values[:, :599]]
    assert len({leaves.checksum(each) for each in others}) == len(others)
    assert leaves.checksum(values.T.contiguous().T) == leaves.checksum(values)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("count", [2, 9, 2**18 + 1, 2**18 + 4])
def test_a_gpu_and_the_host_give_one_digest(dtype, count):
    values = (torch.arange(count) * 7919 % 251).to(dtype).neg()
    hasher = digests.Hasher()
    assert hasher.of_tensor(values.cuda()[1:]) == hasher.of_tensor(values[1:])


@pytest.mark.parametrize(
    ("placements", "shapes"),
    [
        ((Shard(0), Shard(1)), [(1, 1), (5, 2), (6, 7)]),
        ((Shard(0), Shard(0)), [(1, 2), (7, 2), (12, 2)]),
        ((Replicate(), Shard(1)), [(2, 2), (2, 4)]),
        ((_StridedShard(0, split_factor=3), Shard(0)), [(3, 2), (7, 2), (12, 2), (13, 2)]),
    ],
)
def test_a_shard_lies_where_torchs_checkpoints_expect_it(placements, shapes):
    for shape, place in itertools.product(shapes, itertools.product(range(2), range(3))):
        mesh = SimpleNamespace(shape=(2, 3), get_coordinate=lambda place=place: place)
        sizes, offsets = _compute_local_shape_and_global_offset(shape, (2, 3), place, placements)
        found = shards.region_in(shape, mesh, placements)
        assert found.sizes == sizes and (found.offsets == offsets or 0 in sizes), (shape, place)
