"""The CPU loops and the kernels' bodies, bit for bit against torch."""

import functools

import pytest
import torch

from tests.transports.table import OPS
from tests.transports.threads import OPENERS, members, run, together

pytestmark = pytest.mark.parametrize("kind", ["native", "emulated-gpu"])


def assert_reduces_to(kind, tensors, op, expected):
    results = [tensor.clone() for tensor in tensors]
    with members(len(tensors), OPENERS[kind]) as transports:
        assert not transports[0].note
        failures = together(
            len(tensors), lambda r: run(transports[r], "all_reduce", [results[r]], op=op)
        )
    assert not any(failures)
    torch.testing.assert_close(results[0], expected, rtol=0, atol=0, equal_nan=True)
    for result in results:
        assert torch.equal(result.view(torch.uint8), results[0].view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", ["sum", "product", "min", "max", "avg"])
@pytest.mark.parametrize("size", [2, 3])
def test_every_half_value_accumulates_in_float32(kind, dtype, op, size):
    generator = torch.Generator().manual_seed(0)
    every = (torch.arange(2**16) - 2**15).to(torch.int16).view(dtype)
    shuffled = [every[torch.randperm(2**16, generator=generator)] for _ in range(size)]
    tensors = [torch.cat([every.roll(rank), shuffled[rank]]) for rank in range(size)]
    total = functools.reduce(OPS[op], [tensor.float() for tensor in tensors])
    assert_reduces_to(kind, tensors, op, (total / size if op == "avg" else total).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("count", [1001, 100_001])
def test_floats_add_up_in_rank_order(kind, dtype, size, count):
    generator = torch.Generator().manual_seed(0)
    tensors = list(torch.randn(size, count, dtype=dtype, generator=generator))
    assert_reduces_to(kind, tensors, "sum", functools.reduce(torch.add, tensors))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32], ids=str)
def test_integers_wrap_around_but_their_average_does_not(kind, dtype):
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    wide = torch.randint(limits.min, limits.max + 1, (3, 999), generator=generator)
    for op, combine in OPS.items():
        total = functools.reduce(combine, wide)
        total = total.div(3, rounding_mode="trunc") if op == "avg" else total
        assert_reduces_to(kind, list(wide.to(dtype)), op, total.to(dtype))
