from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from nbdist.group import packing

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
PIECES = st.lists(
    st.tuples(
        st.sampled_from(DTYPES), st.integers(0, 40) | st.integers(0, 5000), st.integers(0, 5)
    ),
    max_size=8,
)


@pytest.fixture(
    params=["extension", "torch", "emulated-gpu", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def packer(request, monkeypatch):
    """Gives `pack`, `unpack` and their device."""
    if request.param == "emulated-gpu":
        from nbdist import _native

        options = {"stream": 0, "emulated": _native.emulated_runtime()}
        return partial(_native.pack, **options), partial(_native.unpack, **options), "cpu"
    if request.param == "torch":
        monkeypatch.setattr(packing, "_native", None)
    if request.param == "gpu":
        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        assert packing._native.cuda_problem(0) == ""
    return packing.pack, packing.unpack, "cuda" if request.param == "gpu" else "cpu"


@settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(pieces=PIECES)
@example(pieces=[(DTYPES[n % 5], n % 7, n % 3) for n in range(2500)])  # More than one launch takes.
def test_bytes_go_back_to_back_and_nothing_else_is_touched(packer, pieces):
    pack, unpack, device = packer
    generator = torch.Generator().manual_seed(0)

    def inside(room, piece):
        dtype, count, margin = piece
        return room.view(dtype)[margin : margin + count]

    rooms = [
        torch.randint(1, 256, [(n + 2 * margin + 1) * dtype.itemsize], generator=generator).to(
            device, torch.uint8
        )
        for dtype, n, margin in pieces
    ]
    tensors = list(map(inside, rooms, pieces))
    margin = torch.zeros(3, dtype=torch.uint8, device=device)
    expected = torch.cat([margin, *(tensor.view(torch.uint8) for tensor in tensors), margin])
    bucket = torch.zeros_like(expected)
    pack(tensors, bucket[3:])
    assert torch.equal(bucket, expected)

    blanks = [torch.zeros_like(room) for room in rooms]
    unpack(bucket[3:], list(map(inside, blanks, pieces)))
    for blank, piece, tensor in zip(blanks, pieces, tensors, strict=True):
        assert torch.equal(inside(blank, piece).view(torch.uint8), tensor.view(torch.uint8))
        assert blank.count_nonzero() == tensor.nbytes


def test_scalars_and_parameters_pack_into_a_bucket_of_any_dtype(packer):
    pack, unpack, device = packer
    bucket = torch.zeros(2, 2, device=device)
    pack([torch.tensor(1.0, device=device), torch.full((1, 3), 2.0, device=device)], bucket)
    parameter = torch.nn.Parameter(torch.zeros(4, device=device))
    unpack(bucket, [parameter])
    assert parameter.tolist() == [1, 2, 2, 2]


def test_what_does_not_fit_is_refused(packer):
    pack, unpack, device = packer
    bucket = torch.zeros(4, device=device)
    with pytest.raises(ValueError, match="take 20 bytes, but the bucket has 16"):
        pack([torch.ones(5, device=device)], bucket)
    with pytest.raises(ValueError, match="contiguous"):
        unpack(bucket, [torch.ones(2, 2, device=device).T])
    assert not bucket.any()
