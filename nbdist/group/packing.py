"""Copy many tensors into one bucket and out again, back to back as bytes."""

from functools import cache

import torch
from torch import Tensor

from nbdist.group import layout

try:
    from nbdist import _native
except ImportError:
    _native = None  # type: ignore[assignment]


def pack(tensors: list[Tensor], bucket: Tensor) -> None:
    """Fill the start of `bucket`. All are contiguous, of any dtypes, and on one device."""
    if (stream := _stream(bucket)) is not None:
        _native.pack(tensors, bucket, stream)
    elif tensors:
        pieces, used = _as_bytes(tensors, bucket)
        torch.cat(pieces, out=used)


def unpack(bucket: Tensor, tensors: list[Tensor]) -> None:
    """The reverse of `pack`."""
    if (stream := _stream(bucket)) is not None:
        _native.unpack(bucket, tensors, stream)
    elif tensors:
        pieces, used = _as_bytes(tensors, bucket)
        torch.split_with_sizes_copy(used, [len(piece) for piece in pieces], out=pieces)


def _stream(bucket: Tensor) -> int | None:
    """The stream for the extension to use, or None where it cannot do the work."""
    if _native is None:
        return None
    if bucket.is_cpu:
        return 0
    if bucket.is_cuda and _kernels_run_on(bucket.get_device()):
        return torch.cuda.current_stream(bucket.device).cuda_stream
    return None


@cache
def _kernels_run_on(gpu: int) -> bool:
    return not _native.cuda_problem(gpu)


def _as_bytes(tensors: list[Tensor], bucket: Tensor) -> tuple[list[Tensor], Tensor]:
    def flat(tensor: Tensor) -> Tensor:
        if not tensor.is_contiguous() or tensor.device != bucket.device:
            raise ValueError("Packing needs contiguous tensors, all on the bucket's device.")
        return layout.as_bytes(tensor)

    pieces = [flat(tensor) for tensor in tensors]
    total = sum(len(piece) for piece in pieces)
    if total > bucket.nbytes:
        raise ValueError(f"The tensors take {total} bytes, but the bucket has {bucket.nbytes}.")
    return pieces, flat(bucket)[:total]
